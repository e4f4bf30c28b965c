"""Keeping the bill low with the prompt cache: warming it once, renewing it, and explaining a miss."""
