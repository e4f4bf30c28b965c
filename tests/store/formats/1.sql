PRAGMA application_id = 1735422057;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE blob_uses (run INTEGER, digest TEXT, PRIMARY KEY (run, digest)) WITHOUT ROWID;
INSERT INTO "blob_uses" VALUES(1,'5bbff926bd80b747b2eee182a95a429a');
INSERT INTO "blob_uses" VALUES(1,'d1b276775cbf457e6985e837c6dec9df');
INSERT INTO "blob_uses" VALUES(2,'5bbff926bd80b747b2eee182a95a429a');
INSERT INTO "blob_uses" VALUES(3,'5bbff926bd80b747b2eee182a95a429a');
CREATE TABLE blobs (digest TEXT PRIMARY KEY, data BLOB NOT NULL);
INSERT INTO "blobs" VALUES('5bbff926bd80b747b2eee182a95a429a',CAST('{"model":"claude-sonnet-5-6","max_tokens":32000,"system":[{"type":"text","text":"Help."},{"type":"text","text":"In tool arguments, write Korean and other non-ASCII text literally, never as \\u escapes.","cache_control":{"type":"ephemeral"}}],"tools":[{"name":"add_note","description":"Add a note.","input_schema":{"additionalProperties":false,"properties":{"text":{"type":"string"}},"required":["text"],"type":"object"},"strict":true},{"name":"get_ticket","description":"Look up a ticket.","input_schema":{"additionalProperties":false,"properties":{"ticket_id":{"type":"string"}},"required":["ticket_id"],"type":"object"},"strict":true},{"name":"refund","description":"Pay money back.","input_schema":{"additionalProperties":false,"properties":{"amount":{"type":"integer"}},"required":["amount"],"type":"object"},"strict":true}],"marker":{"type":"ephemeral"},"markers":2,"schemas":{"add_note":"b82f8aab7c9657f3b181821aec964751","get_ticket":"1b50be22ab8eeacf14cfd2b21f5540b7","refund":"6433ac0bcd4677ba2353294f4abd9302"}}' AS BLOB));
INSERT INTO "blobs" VALUES('d1b276775cbf457e6985e837c6dec9df',CAST('{"model":"claude-sonnet-5-6","max_tokens":32000,"system":[{"type":"text","text":"Help."},{"type":"text","text":"In tool arguments, write Korean and other non-ASCII text literally, never as \\u escapes.","cache_control":{"type":"ephemeral"}}],"tools":[{"name":"add_note","description":"Add a note.","input_schema":{"additionalProperties":false,"properties":{"text":{"type":"string"}},"required":["text"],"type":"object"}},{"name":"get_ticket","description":"Look up a ticket.","input_schema":{"additionalProperties":false,"properties":{"ticket_id":{"type":"string"}},"required":["ticket_id"],"type":"object"}},{"name":"refund","description":"Pay money back.","input_schema":{"additionalProperties":false,"properties":{"amount":{"type":"integer"}},"required":["amount"],"type":"object"}}],"marker":{"type":"ephemeral"},"markers":2,"schemas":{"add_note":"b82f8aab7c9657f3b181821aec964751","get_ticket":"1b50be22ab8eeacf14cfd2b21f5540b7","refund":"6433ac0bcd4677ba2353294f4abd9302"}}' AS BLOB));
CREATE TABLE entries (position INTEGER PRIMARY KEY, data BLOB NOT NULL);
INSERT INTO "entries" VALUES(16777216,CAST('{"type":"started","at":1799043288.4132528,"run_id":"waiting","agent":"support","model":"claude-sonnet-5-6","setup":"5bbff926bd80b747b2eee182a95a429a","limits":{"turns":25,"usd":5.0,"seconds":null,"tokens":null},"prompt":[{"type":"text","text":"환불해 주세요"}],"context":"It is Monday.","owner":"customer-1"}' AS BLOB));
INSERT INTO "entries" VALUES(16777217,CAST('{"type":"asked","at":1799043288.5098312,"max_tokens":32000,"reserved":0.3248075}' AS BLOB));
INSERT INTO "entries" VALUES(16777218,CAST('{"type":"broke","at":1799043288.510433,"error":"HTTP 400 invalid_request_error: The compiled grammar is too large","usage":{},"cost":0.0,"seconds":0.0004,"request_id":"req_e853b2000001"}' AS BLOB));
INSERT INTO "entries" VALUES(16777219,CAST('{"type":"rebased","at":1799043288.51053,"setup":"d1b276775cbf457e6985e837c6dec9df","why":"the API could not compile the strict schemas"}' AS BLOB));
INSERT INTO "entries" VALUES(16777220,CAST('{"type":"asked","at":1799043288.5105822,"max_tokens":32000,"reserved":0.3247725}' AS BLOB));
INSERT INTO "entries" VALUES(16777221,CAST('{"type":"replied","at":1799043288.511062,"verdict":"calls","stop_reason":"tool_use","content":[{"type":"thinking","thinking":"","signature":"b9fa88c7ef7195e133918f69.753402a6af6852e9dbcb7a17."},{"type":"text","text":"Looking."},{"type":"tool_use","name":"get_ticket","input":{"ticket_id":"T-1"},"id":"toolu_e853b2000003"},{"type":"tool_use","name":"add_note","input":{"text":"메모"},"id":"toolu_e853b2000004"}],"usage":{"input":169,"output":27},"cost":0.000608,"seconds":0.0004,"context_tokens":196,"model":"claude-sonnet-5-6","message_id":"msg_e853b2000005","request_id":"req_e853b2000002"}' AS BLOB));
INSERT INTO "entries" VALUES(16777222,CAST('{"type":"answered","at":1799043288.5170174,"call":"toolu_e853b2000003","outcome":"ok","content":"T-1: 결제 오류","effect":"read","repeatable":true,"seconds":0.0056}' AS BLOB));
INSERT INTO "entries" VALUES(16777223,CAST('{"type":"intended","at":1799043288.5171273,"call":"toolu_e853b2000004","effect":"write","input":{"text":"메모"},"idempotency_key":"0f1000ae0ee7a6c56ba38fc9846c8970"}' AS BLOB));
INSERT INTO "entries" VALUES(16777224,CAST('{"type":"answered","at":1799043288.5253344,"call":"toolu_e853b2000004","outcome":"ok","content":"noted","effect":"write","seconds":0.0002}' AS BLOB));
INSERT INTO "entries" VALUES(16777225,CAST('{"type":"asked","at":1799043288.5254579,"max_tokens":32000,"reserved":0.3242125}' AS BLOB));
INSERT INTO "entries" VALUES(16777226,CAST('{"type":"broke","at":1799043288.5258396,"error":"broken_stream: the stream ended before message_stop","usage":{"input":214,"output":56},"cost":0.000988,"held":0.0016899999999999999,"seconds":0.0003,"request_id":"req_e853b2000006"}' AS BLOB));
INSERT INTO "entries" VALUES(16777227,CAST('{"type":"asked","at":1799043288.5270426,"max_tokens":32000,"reserved":0.324285}' AS BLOB));
INSERT INTO "entries" VALUES(16777228,CAST('{"type":"replied","at":1799043288.527432,"verdict":"calls","stop_reason":"tool_use","content":[{"type":"thinking","thinking":"","signature":"4a74adda6a93fc8f0bfc5f8c.90607ec78fcc3994fcab7787.753402a6af6852e9dbcb7a17"},{"type":"tool_use","name":"refund","input":{"amount":1},"id":"toolu_e853b2000009"}],"usage":{"input":214,"output":10},"cost":0.000528,"seconds":0.0003,"context_tokens":224,"model":"claude-sonnet-5-6","message_id":"msg_e853b2000010","request_id":"req_e853b2000008"}' AS BLOB));
INSERT INTO "entries" VALUES(16777229,CAST('{"type":"parked","at":1799043288.5275376,"call":"toolu_e853b2000009","needs":"approval","effect":"irreversible","input":{"amount":1}}' AS BLOB));
INSERT INTO "entries" VALUES(16777230,CAST('{"type":"ended","at":1799043288.5278296,"status":"waiting"}' AS BLOB));
INSERT INTO "entries" VALUES(16777231,CAST('{"type":"decided","at":1799043288.5283282,"call":"toolu_e853b2000009","parking":"a846be23a1c7dff7d285aa2ad3ca7db9","verdict":"approved","by":"operator","reason":"small"}' AS BLOB));
INSERT INTO "entries" VALUES(16777232,CAST('{"type":"resumed","at":1799043288.5421731,"limits":{"usd":3}}' AS BLOB));
INSERT INTO "entries" VALUES(16777233,CAST('{"type":"intended","at":1799043288.5423899,"call":"toolu_e853b2000009","effect":"irreversible","input":{"amount":1},"idempotency_key":"f1014680c05b5fc05c23b45ca152ba49"}' AS BLOB));
INSERT INTO "entries" VALUES(16777234,CAST('{"type":"answered","at":1799043288.5450716,"call":"toolu_e853b2000009","outcome":"ok","content":"refunded 1","effect":"irreversible","seconds":0.0001}' AS BLOB));
INSERT INTO "entries" VALUES(16777235,CAST('{"type":"asked","at":1799043288.5452392,"max_tokens":32000,"reserved":0.3238375}' AS BLOB));
INSERT INTO "entries" VALUES(16777236,CAST('{"type":"replied","at":1799043288.5458055,"verdict":"calls","stop_reason":"tool_use","content":[{"type":"thinking","thinking":"","signature":"5a89f1e1bf0a3c787a304ff1.783185317add97e0da01e018.90607ec78fcc3994fcab7787"},{"type":"tool_use","name":"refund","input":{"amount":2},"id":"toolu_e853b2000012"},{"type":"tool_use","name":"refund","input":{"amount":3},"id":"toolu_e853b2000013"}],"usage":{"input":232,"output":20},"cost":0.000664,"seconds":0.0004,"context_tokens":252,"model":"claude-sonnet-5-6","message_id":"msg_e853b2000014","request_id":"req_e853b2000011"}' AS BLOB));
INSERT INTO "entries" VALUES(16777237,CAST('{"type":"parked","at":1799043288.5459938,"call":"toolu_e853b2000012","needs":"approval","effect":"irreversible","input":{"amount":2}}' AS BLOB));
INSERT INTO "entries" VALUES(16777238,CAST('{"type":"parked","at":1799043288.546012,"call":"toolu_e853b2000013","needs":"approval","effect":"irreversible","input":{"amount":3}}' AS BLOB));
INSERT INTO "entries" VALUES(16777239,CAST('{"type":"ended","at":1799043288.5460918,"status":"waiting"}' AS BLOB));
INSERT INTO "entries" VALUES(33554432,CAST('{"type":"started","at":1799043288.5531092,"run_id":"done","agent":"support","model":"claude-sonnet-5-6","setup":"5bbff926bd80b747b2eee182a95a429a","limits":{"turns":25,"usd":5.0,"seconds":null,"tokens":null},"prompt":[{"type":"text","text":"Hi"}]}' AS BLOB));
INSERT INTO "entries" VALUES(33554433,CAST('{"type":"asked","at":1799043288.55328,"max_tokens":32000,"reserved":0.3246675}' AS BLOB));
INSERT INTO "entries" VALUES(33554434,CAST('{"type":"replied","at":1799043288.5536385,"verdict":"answer","stop_reason":"end_turn","content":[{"type":"thinking","thinking":"","signature":"c64c374466d03cdae7cb6d14.9d5ec60ab338c98cdd561644."},{"type":"text","text":"Hello."}],"usage":{"input":170,"output":2},"cost":0.00036,"seconds":0.0003,"context_tokens":172,"model":"claude-sonnet-5-6","message_id":"msg_e853b2000016","request_id":"req_e853b2000015"}' AS BLOB));
INSERT INTO "entries" VALUES(33554435,CAST('{"type":"ended","at":1799043288.5537236,"status":"done"}' AS BLOB));
INSERT INTO "entries" VALUES(50331648,CAST('{"type":"started","at":1799043288.554177,"run_id":"cancelled","agent":"support","model":"claude-sonnet-5-6","setup":"5bbff926bd80b747b2eee182a95a429a","limits":{"turns":25,"usd":5.0,"seconds":null,"tokens":null},"prompt":[{"type":"text","text":"Refund me"}],"base":{"run_id":"done","length":4}}' AS BLOB));
INSERT INTO "entries" VALUES(50331649,CAST('{"type":"asked","at":1799043288.5543077,"max_tokens":32000,"reserved":0.323425}' AS BLOB));
INSERT INTO "entries" VALUES(50331650,CAST('{"type":"replied","at":1799043288.5545788,"verdict":"calls","stop_reason":"tool_use","content":[{"type":"thinking","thinking":"","signature":"671b3356580191efabec9bb9.77705b8a3997330b40a1acbb.9d5ec60ab338c98cdd561644"},{"type":"tool_use","name":"refund","input":{"amount":4},"id":"toolu_e853b2000018"}],"usage":{"input":175,"output":10},"cost":0.00045,"seconds":0.0002,"context_tokens":185,"model":"claude-sonnet-5-6","message_id":"msg_e853b2000019","request_id":"req_e853b2000017"}' AS BLOB));
INSERT INTO "entries" VALUES(50331651,CAST('{"type":"parked","at":1799043288.5546684,"call":"toolu_e853b2000018","needs":"approval","effect":"irreversible","input":{"amount":4}}' AS BLOB));
INSERT INTO "entries" VALUES(50331652,CAST('{"type":"ended","at":1799043288.55476,"status":"waiting"}' AS BLOB));
INSERT INTO "entries" VALUES(50331653,CAST('{"type":"cancelled","at":1799043288.5550065,"by":"operator"}' AS BLOB));
INSERT INTO "entries" VALUES(50331654,CAST('{"type":"ended","at":1799043288.5572553,"status":"stopped","reason":"cancelled","detail":"it was cancelled by operator."}' AS BLOB));
CREATE TABLE inbox (run INTEGER NOT NULL, key TEXT NOT NULL, data BLOB, UNIQUE (run, key));
INSERT INTO "inbox" VALUES(1,'a846be23a1c7dff7d285aa2ad3ca7db9',NULL);
INSERT INTO "inbox" VALUES(1,'e2b8800f42caa9dd788048c5db67f2cb',CAST('{"type":"decided","at":1799043288.5464249,"call":"toolu_e853b2000012","parking":"e2b8800f42caa9dd788048c5db67f2cb","verdict":"denied","by":"operator","reason":"too much"}' AS BLOB));
INSERT INTO "inbox" VALUES(3,'cancel-018bdf3c95ecda57',NULL);
CREATE TABLE runs (
            number INTEGER PRIMARY KEY,
            id TEXT NOT NULL UNIQUE,
            agent TEXT NOT NULL,
            model TEXT NOT NULL,
            status TEXT NOT NULL,
            reason TEXT,
            turns INTEGER NOT NULL,
            cost REAL NOT NULL,
            started_at REAL NOT NULL,
            updated_at REAL NOT NULL,
            prompt TEXT NOT NULL,
            base TEXT,
            holder TEXT
        );
INSERT INTO "runs" VALUES(1,'waiting','support','claude-sonnet-5-6','waiting',NULL,3,0.002788,1.79904328841325283046e+09,1.79904328854609179494e+09,'환불해 주세요',NULL,NULL);
INSERT INTO "runs" VALUES(2,'done','support','claude-sonnet-5-6','done',NULL,1,0.00036,1.79904328855310916904e+09,1.7990432885537235737e+09,'Hi',NULL,NULL);
INSERT INTO "runs" VALUES(3,'cancelled','support','claude-sonnet-5-6','stopped','cancelled',1,0.00045,1.79904328855417704581e+09,1.79904328855725526804e+09,'Refund me','done',NULL);
CREATE TABLE unerased (prune BLOB NOT NULL);
CREATE INDEX runs_by_base ON runs (base) WHERE base IS NOT NULL;
CREATE INDEX inbox_waiting ON inbox (run, key) WHERE data IS NOT NULL;
COMMIT;
