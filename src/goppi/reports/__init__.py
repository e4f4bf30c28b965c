"""Read-only views of journals."""
