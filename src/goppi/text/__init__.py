"""Plain text: how it is shown to people, and how it is split for search."""
