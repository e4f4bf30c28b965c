"""Tools: their definitions, the validation of their arguments, and the conversion of their results."""
