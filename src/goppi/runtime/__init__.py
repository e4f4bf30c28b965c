"""The loop, and the I/O that carries out what the core decides."""
