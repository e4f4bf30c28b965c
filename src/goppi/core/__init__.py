"""What a run is and what it does next. Nothing here does I/O or reads a clock."""
