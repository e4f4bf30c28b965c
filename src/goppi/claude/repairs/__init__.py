"""Repairs: the changes that get a request past a refusal. See docs/refusals.md."""
