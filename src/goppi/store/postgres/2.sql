-- Journals in format 2 also have entries that format 1 cannot read.
ALTER TABLE goppi.runs ADD COLUMN due_at float8;
UPDATE goppi.runs SET due_at = 0 WHERE status = 'running' OR reason = 'interrupted';
CREATE INDEX runs_by_due_at ON runs (due_at) WHERE due_at IS NOT NULL;
DROP INDEX runs_interrupted;
