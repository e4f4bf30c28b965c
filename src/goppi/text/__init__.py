"""Plain text: how it is shown to people, split for search, and read from and written to files."""
