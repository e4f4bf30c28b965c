-- The tables stay as they are. Journals now have entries that format 1 cannot read, so only the number changes.
SELECT;
