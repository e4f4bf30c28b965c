"""The store on PostgreSQL, for processes on any number of hosts. Needs the extra `cluster`."""
