"""Tools: what the model is told about them, what they may be given and what they may return."""
