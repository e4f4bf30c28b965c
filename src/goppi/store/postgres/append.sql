-- A whole batch in one statement: a client that freezes holds no lock. `batch` describes the appends, and points into
-- `bytes` by start and length. `again` says that an earlier call may have been committed. Gives a word for each append.
CREATE OR REPLACE FUNCTION goppi.append(batch jsonb, bytes bytea, again boolean)
RETURNS SETOF text LANGUAGE plpgsql AS $$
DECLARE
    a record;
    n bigint;
    held_by text;
    first bigint;
    size integer;
BEGIN
    -- In one order, so that batches cannot deadlock.
    PERFORM FROM runs WHERE id = ANY (ARRAY(SELECT jsonb_array_elements(batch) ->> 'id'))
        ORDER BY number FOR NO KEY UPDATE;
    FOR a IN SELECT * FROM jsonb_to_recordset(batch) AS appends (
        id text COLLATE "C", token text, seq integer, at float8, entries integer[], blobs jsonb, taken text[],
        totals jsonb, creates jsonb, charges jsonb, announces boolean
    ) LOOP
        n := NULL;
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
            ON CONFLICT (id) DO NOTHING RETURNING number, holder INTO n, held_by;
        END IF;
        IF n IS NULL THEN
            SELECT number, holder INTO n, held_by FROM runs WHERE id = a.id FOR NO KEY UPDATE;
        END IF;
        first := (n << 24) + a.seq;
        IF held_by IS DISTINCT FROM a.token
            OR (SELECT coalesce(max(position) + 1, n << 24) FROM entries
                WHERE position >= n << 24 AND position < (n + 1) << 24) != first
        THEN
            IF NOT (again AND (held_by IS NULL OR held_by = a.token OR a.charges IS NOT NULL) AND EXISTS (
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
                INSERT INTO blob_uses SELECT n, jsonb_object_keys(a.blobs) ON CONFLICT DO NOTHING;
            END IF;
            IF a.taken IS NOT NULL THEN
                UPDATE inbox SET data = NULL WHERE run = n AND key = ANY (a.taken);
            END IF;
            IF a.totals IS NOT NULL THEN
                UPDATE runs SET status = a.totals ->> 0, reason = a.totals ->> 1, turns = (a.totals ->> 2)::integer,
                    cost = (a.totals ->> 3)::float8, due_at = (a.totals ->> 4)::float8, updated_at = a.at
                WHERE number = n;
            END IF;
            IF a.charges IS NOT NULL THEN  -- It lets the run go.
                UPDATE runs SET holder = NULL, spent = CASE WHEN is_root = 1 THEN cost END WHERE number = n;
                DELETE FROM charges WHERE run = n;
                INSERT INTO charges SELECT n, day, model, item, input, output, cache_read, cache_write, cache_write_1h,
                    web_searches, cost, saved FROM jsonb_populate_recordset(NULL::charges, a.charges);
                IF a.announces THEN
                    INSERT INTO outbox SELECT first + size - 1, a.at, 0 FROM runs WHERE number = n AND is_root = 1;
                END IF;
            END IF;
        END IF;
        RETURN NEXT CASE WHEN EXISTS (SELECT FROM inbox WHERE run = n AND data IS NOT NULL AND key LIKE 'cancel%')
            THEN 'cancel' ELSE 'ok' END;
    END LOOP;
END $$;
