"""Where journals are kept. `base` has the interface, and `sql` has what SQLite and PostgreSQL do in the same way."""
