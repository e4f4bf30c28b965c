"""What maps and workflows have in common: one cap, one trace, and knowing the work that is already done."""
