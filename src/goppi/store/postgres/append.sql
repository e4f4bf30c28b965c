-- Writes a whole batch in one statement, so that a client that freezes keeps no lock.
-- `batch` describes the appends, and refers to parts of `bytes` by start and length. `again` says that this call is a
-- retry, so an earlier one may have been committed.
-- For each append, it gives 'ok', 'cancel' if a cancel is in the run's inbox, or a key of `_REFUSALS` in sql.py.
CREATE OR REPLACE FUNCTION goppi.append(batch jsonb, bytes bytea, again boolean)
RETURNS SETOF text LANGUAGE plpgsql AS $$
DECLARE
    a record;
    run_number bigint;
    run_holder text;
    first bigint;
    size integer;
BEGIN
    -- Every batch locks its runs in the same order, so that two batches cannot deadlock.
    PERFORM FROM runs WHERE id = ANY (ARRAY(SELECT jsonb_array_elements(batch) ->> 'id'))
        ORDER BY number FOR NO KEY UPDATE;
    FOR a IN SELECT * FROM jsonb_to_recordset(batch) AS appends (
        id text COLLATE "C", token text, seq integer, at float8, entries integer[], blobs jsonb, taken text[],
        totals jsonb, creates jsonb, charges jsonb, announces boolean
    ) LOOP
        run_number := NULL;
        size := array_length(a.entries, 1);
        IF a.creates IS NOT NULL THEN
            IF a.creates ->> 'base' IS NOT NULL AND NOT EXISTS (SELECT FROM runs WHERE id = a.creates ->> 'base') THEN
                RETURN NEXT 'no base';
                CONTINUE;
            END IF;
            INSERT INTO runs (
                id, agent, model, status, turns, cost, started_at, updated_at, prompt, kind, parent, is_root, owner,
                base, holder, unindexed, due_at
            ) SELECT a.id, agent, model, 'running', 0, 0, started_at, started_at, prompt, kind, parent,
                (parent IS NULL)::integer, owner, base, a.token, a.token, 0
            FROM jsonb_populate_record(NULL::runs, a.creates)
            ON CONFLICT (id) DO NOTHING RETURNING number, holder INTO run_number, run_holder;
        END IF;
        IF run_number IS NULL THEN
            SELECT number, holder INTO run_number, run_holder FROM runs WHERE id = a.id FOR NO KEY UPDATE;
        END IF;
        first := (run_number << 24) + a.seq;
        IF run_holder IS DISTINCT FROM a.token
            OR (SELECT coalesce(max(position) + 1, run_number << 24) FROM entries
                WHERE position >= run_number << 24 AND position < (run_number + 1) << 24) != first
        THEN
            -- This is not a refusal if an earlier try has stored these very entries.
            IF NOT (again AND (run_holder IS NULL OR run_holder = a.token OR a.charges IS NOT NULL) AND EXISTS (
                SELECT FROM entries WHERE position = first + size - 1
                    AND data = substring(bytes, a.entries[size][1], a.entries[size][2])
            )) THEN
                RETURN NEXT CASE WHEN a.creates IS NULL THEN 'lost' ELSE 'exists' END;
                CONTINUE;
            END IF;
        ELSIF a.seq + size >= 1 << 24 THEN
            RETURN NEXT 'full';
            CONTINUE;
        ELSE
            INSERT INTO entries SELECT first + i - 1, substring(bytes, a.entries[i][1], a.entries[i][2])
                FROM generate_series(1, size) AS i;
            IF a.blobs IS NOT NULL THEN
                INSERT INTO blobs SELECT key, substring(bytes, (value ->> 0)::integer, (value ->> 1)::integer)
                    FROM jsonb_each(a.blobs) ON CONFLICT DO NOTHING;
                INSERT INTO blob_uses SELECT run_number, jsonb_object_keys(a.blobs) ON CONFLICT DO NOTHING;
            END IF;
            IF a.taken IS NOT NULL THEN
                UPDATE inbox SET data = NULL WHERE run = run_number AND key = ANY (a.taken);
            END IF;
            IF a.totals IS NOT NULL THEN
                UPDATE runs SET status = a.totals ->> 'status', reason = a.totals ->> 'reason',
                    turns = (a.totals ->> 'turns')::integer, cost = (a.totals ->> 'cost')::float8,
                    due_at = (a.totals ->> 'due_at')::float8, updated_at = a.at
                WHERE number = run_number;
            END IF;
            IF a.charges IS NOT NULL THEN  -- Only an append that releases the run has charges.
                UPDATE runs SET holder = NULL, spent = CASE WHEN is_root = 1 THEN cost END WHERE number = run_number;
                DELETE FROM charges WHERE run = run_number;
                INSERT INTO charges SELECT run_number, day, model, item, input, output, cache_read, cache_write,
                    cache_write_1h, web_searches, cost, saved FROM jsonb_populate_recordset(NULL::charges, a.charges);
                IF a.announces THEN
                    INSERT INTO outbox SELECT first + size - 1, a.at, 0 FROM runs
                        WHERE number = run_number AND is_root = 1;
                END IF;
            END IF;
        END IF;
        RETURN NEXT CASE WHEN EXISTS (
            SELECT FROM inbox WHERE run = run_number AND data IS NOT NULL AND key LIKE 'cancel%'
        ) THEN 'cancel' ELSE 'ok' END;
    END LOOP;
END $$;
