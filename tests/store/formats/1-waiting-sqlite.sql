PRAGMA application_id = 1735422057;
PRAGMA user_version = 1;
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
            kind TEXT NOT NULL,
            parent TEXT,
            is_root INTEGER NOT NULL,
            owner TEXT,
            base TEXT,
            holder TEXT,
            spent REAL,
            unindexed TEXT
        );
INSERT INTO runs VALUES (1, 'settlement', 'shop', 'claude-sonnet-5-6', 'waiting', NULL, 2, 0.0022546, 1799088610.6108582, 1799088610.9241593, 'ship B-1', 'agent', NULL, 1, 'mina', NULL, NULL, 0.0022546, '26813-3789fe584904/0/');
INSERT INTO runs VALUES (2, 'approval', 'shop', 'claude-sonnet-5-6', 'waiting', NULL, 2, 0.002265, 1799088610.9257295, 1799088610.9323204, 'ship C-1', 'agent', NULL, 1, 'mina', NULL, NULL, 0.002265, '26813-3789fe584904/1/');
INSERT INTO runs VALUES (3, 'subagent', 'shop', 'claude-sonnet-5-6', 'waiting', NULL, 1, 0.0022906, 1799088610.9331894, 1799088610.9427567, 'delegate D-1', 'agent', NULL, 1, 'jun', NULL, NULL, 0.0022906, '26813-3789fe584904/2/');
INSERT INTO runs VALUES (4, 'subagent.431c68b7', 'clerk', 'claude-sonnet-5-6', 'waiting', NULL, 2, 0.0020962, 1799088610.935746, 1799088610.9421725, 'refund D-1', 'agent', 'subagent', 0, 'jun', NULL, NULL, NULL, '26813-3789fe584904/3/');
INSERT INTO runs VALUES (5, 'map', 'shop', '', 'waiting', NULL, 0, 0.0019747999999999996, 1799088610.948602, 1799088610.961592, '', 'map', NULL, 1, NULL, NULL, NULL, 0.0019747999999999996, '26813-3789fe584904/4/');
INSERT INTO runs VALUES (6, 'map.725f04769e9f3e8f', 'shop', 'claude-sonnet-5-6', 'waiting', NULL, 2, 0.0007116, 1799088610.9500625, 1799088610.9591606, 'refund A-1', 'agent', 'map', 0, NULL, NULL, NULL, NULL, '26813-3789fe584904/5/');
INSERT INTO runs VALUES (7, 'map.bc089a7be9cf1061', 'shop', 'claude-sonnet-5-6', 'done', NULL, 2, 0.0005516, 1799088610.9515617, 1799088610.9583354, 'status A-2', 'agent', 'map', 0, NULL, NULL, NULL, NULL, '26813-3789fe584904/6/');
INSERT INTO runs VALUES (8, 'map.313b2491418e0860', 'shop', 'claude-sonnet-5-6', 'waiting', NULL, 2, 0.0007116, 1799088610.9525776, 1799088610.961079, 'refund A-3', 'agent', 'map', 0, NULL, NULL, NULL, NULL, '26813-3789fe584904/7/');
INSERT INTO runs VALUES (9, 'first', 'shop', 'claude-sonnet-5-6', 'done', NULL, 2, 0.0005516, 1799088610.962293, 1799088610.9649987, 'status E-1', 'agent', NULL, 1, 'jun', NULL, NULL, 0.0005516, '26813-3789fe584904/8/');
INSERT INTO runs VALUES (10, 'chain', 'shop', 'claude-sonnet-5-6', 'waiting', NULL, 2, 0.0007714, 1799088610.9664488, 1799088610.9695926, 'refund E-1', 'agent', NULL, 1, 'jun', 'first', NULL, 0.0007714, '26813-3789fe584904/9/');
INSERT INTO runs VALUES (11, 'submitted', 'shop', 'claude-sonnet-5-6', 'running', NULL, 0, 0.0, 1799088610.9704442, 1799088610.9704442, 'status F-1', 'agent', NULL, 1, NULL, NULL, NULL, 0.0, '26813-3789fe584904/10/');
CREATE TABLE entries (position INTEGER PRIMARY KEY, data BLOB NOT NULL);
INSERT INTO entries VALUES (16777216, CAST('{"type":"started","at":1799088610.6108582,"run_id":"settlement","agent":"shop","model":"claude-sonnet-5-6","setup":"4870ced0b5084ac89a1f549dd9f161b4","limits":{"turns":25,"usd":5.0,"seconds":null,"tokens":null},"prompt":[{"type":"text","text":"ship B-1"}],"owner":"mina"}' AS BLOB));
INSERT INTO entries VALUES (16777217, CAST('{"type":"asked","at":1799088610.7263327,"max_tokens":32000,"reserved":0.32975}' AS BLOB));
INSERT INTO entries VALUES (16777218, CAST('{"type":"replied","at":1799088610.7277827,"verdict":"calls","stop_reason":"tool_use","content":[{"type":"thinking","thinking":"","signature":"4e6e838304c1eb0da8b52f45.8e28906c63eb7fbec23f71ca."},{"type":"tool_use","name":"get_order","input":{"order_id":"B-1"},"id":"toolu_3ab2a2000002"}],"usage":{"output":12,"cache_write":671},"cost":0.0017975,"seconds":0.0012,"context_tokens":683,"model":"claude-sonnet-5-6","message_id":"msg_3ab2a2000003","request_id":"req_3ab2a2000001","split":[0.0,0.00012,0.0,-0.0003355000000000001]}' AS BLOB));
INSERT INTO entries VALUES (16777219, CAST('{"type":"answered","at":1799088610.7321386,"call":"toolu_3ab2a2000002","outcome":"ok","content":"{\"id\":\"B-1\",\"customer\":\"김민아\",\"total\":42000,\"status\":\"delivered\"}","effect":"read","repeatable":true,"seconds":0.0005,"began":1799088610.7316}' AS BLOB));
INSERT INTO entries VALUES (16777220, CAST('{"type":"asked","at":1799088610.7322578,"max_tokens":32000,"reserved":0.3251625}' AS BLOB));
INSERT INTO entries VALUES (16777221, CAST('{"type":"replied","at":1799088610.7333868,"verdict":"calls","stop_reason":"tool_use","content":[{"type":"thinking","thinking":"","signature":"426b6f357d046f204dfe0d51.6c79ed5d73e0d1fecc7cff9f.8e28906c63eb7fbec23f71ca"},{"type":"tool_use","name":"ship","input":{"order_id":"B-1","to":{"lines":["세종대로 1"],"postcode":"04524"},"by":"2027-02-01"},"id":"toolu_3ab2a2000005"}],"usage":{"output":30,"cache_read":671,"cache_write":36},"cost":0.0004571,"seconds":0.0009,"context_tokens":737,"model":"claude-sonnet-5-6","message_id":"msg_3ab2a2000006","request_id":"req_3ab2a2000004","split":[0.0000671,0.0003,0.0,0.0012569]}' AS BLOB));
INSERT INTO entries VALUES (16777222, CAST('{"type":"parked","at":1799088610.7337508,"call":"toolu_3ab2a2000005","needs":"approval","effect":"irreversible","input":{"order_id":"B-1","to":{"lines":["세종대로 1"],"postcode":"04524"},"by":"2027-02-01"}}' AS BLOB));
INSERT INTO entries VALUES (16777223, CAST('{"type":"ended","at":1799088610.7341352,"status":"waiting"}' AS BLOB));
INSERT INTO entries VALUES (16777224, CAST('{"type":"decided","at":1799088610.735647,"call":"toolu_3ab2a2000005","parking":"0b34e2b2d96e4d13ace840565c795a4a","verdict":"approved","by":"operator"}' AS BLOB));
INSERT INTO entries VALUES (16777225, CAST('{"type":"resumed","at":1799088610.7385488}' AS BLOB));
INSERT INTO entries VALUES (16777226, CAST('{"type":"intended","at":1799088610.7390773,"call":"toolu_3ab2a2000005","effect":"irreversible","input":{"order_id":"B-1","to":{"lines":["세종대로 1"],"postcode":"04524"},"by":"2027-02-01"},"idempotency_key":"d766fcf5a813b78434d9d12354227a56"}' AS BLOB));
INSERT INTO entries VALUES (16777227, CAST('{"type":"resumed","at":1799088610.7808015}' AS BLOB));
INSERT INTO entries VALUES (16777228, CAST('{"type":"parked","at":1799088610.9236777,"call":"toolu_3ab2a2000005","needs":"settlement","effect":"irreversible","input":{"order_id":"B-1","to":{"lines":["세종대로 1"],"postcode":"04524"},"by":"2027-02-01"}}' AS BLOB));
INSERT INTO entries VALUES (16777229, CAST('{"type":"ended","at":1799088610.9241593,"status":"waiting"}' AS BLOB));
INSERT INTO entries VALUES (33554432, CAST('{"type":"started","at":1799088610.9257295,"run_id":"approval","agent":"shop","model":"claude-sonnet-5-6","setup":"4870ced0b5084ac89a1f549dd9f161b4","limits":{"turns":25,"usd":5.0,"seconds":null,"tokens":null},"prompt":[{"type":"text","text":"ship C-1"}],"context":"It is Monday.","owner":"mina"}' AS BLOB));
INSERT INTO entries VALUES (33554433, CAST('{"type":"asked","at":1799088610.9263358,"max_tokens":32000,"reserved":0.3298475}' AS BLOB));
INSERT INTO entries VALUES (33554434, CAST('{"type":"replied","at":1799088610.9277415,"verdict":"calls","stop_reason":"tool_use","content":[{"type":"thinking","thinking":"","signature":"258298d4cda78033bc062627.777679b7cfbfb65beee33985."},{"type":"tool_use","name":"get_order","input":{"order_id":"C-1"},"id":"toolu_dca382000002"}],"usage":{"output":12,"cache_write":675},"cost":0.0018075,"seconds":0.0012,"context_tokens":687,"model":"claude-sonnet-5-6","message_id":"msg_dca382000003","request_id":"req_dca382000001","split":[0.0,0.00012,0.0,-0.0003375000000000001]}' AS BLOB));
INSERT INTO entries VALUES (33554435, CAST('{"type":"answered","at":1799088610.9306142,"call":"toolu_dca382000002","outcome":"ok","content":"{\"id\":\"C-1\",\"customer\":\"김민아\",\"total\":42000,\"status\":\"delivered\"}","effect":"read","repeatable":true,"seconds":0.0005,"began":1799088610.93}' AS BLOB));
INSERT INTO entries VALUES (33554436, CAST('{"type":"asked","at":1799088610.9307146,"max_tokens":32000,"reserved":0.32517250000000003}' AS BLOB));
INSERT INTO entries VALUES (33554437, CAST('{"type":"replied","at":1799088610.931691,"verdict":"calls","stop_reason":"tool_use","content":[{"type":"thinking","thinking":"","signature":"14c6a37737784f2f801b7c87.799af69d916c394343eb9035.777679b7cfbfb65beee33985"},{"type":"tool_use","name":"ship","input":{"order_id":"C-1","to":{"lines":["세종대로 1"],"postcode":"04524"},"by":"2027-02-01"},"id":"toolu_dca382000005"}],"usage":{"output":30,"cache_read":675,"cache_write":36},"cost":0.0004575,"seconds":0.0008,"context_tokens":741,"model":"claude-sonnet-5-6","message_id":"msg_dca382000006","request_id":"req_dca382000004","split":[0.0000675,0.0003,0.0,0.0012645]}' AS BLOB));
INSERT INTO entries VALUES (33554438, CAST('{"type":"parked","at":1799088610.9320886,"call":"toolu_dca382000005","needs":"approval","effect":"irreversible","input":{"order_id":"C-1","to":{"lines":["세종대로 1"],"postcode":"04524"},"by":"2027-02-01"}}' AS BLOB));
INSERT INTO entries VALUES (33554439, CAST('{"type":"ended","at":1799088610.9323204,"status":"waiting"}' AS BLOB));
INSERT INTO entries VALUES (50331648, CAST('{"type":"started","at":1799088610.9331894,"run_id":"subagent","agent":"shop","model":"claude-sonnet-5-6","setup":"4870ced0b5084ac89a1f549dd9f161b4","limits":{"turns":25,"usd":5.0,"seconds":null,"tokens":null},"prompt":[{"type":"text","text":"delegate D-1"}],"owner":"jun"}' AS BLOB));
INSERT INTO entries VALUES (50331649, CAST('{"type":"asked","at":1799088610.9337819,"max_tokens":32000,"reserved":0.32976}' AS BLOB));
INSERT INTO entries VALUES (50331650, CAST('{"type":"replied","at":1799088610.93471,"verdict":"calls","stop_reason":"tool_use","content":[{"type":"thinking","thinking":"","signature":"7162ce90a4134f123ff9bb5d.be07c419cfa4201ee05a2af5."},{"type":"tool_use","name":"clerk","input":{"task":"refund D-1"},"id":"toolu_dca382000008"}],"usage":{"output":12,"cache_read":669,"cache_write":3},"cost":0.0001944,"seconds":0.0008,"context_tokens":684,"model":"claude-sonnet-5-6","message_id":"msg_dca382000009","request_id":"req_dca382000007","split":[0.0000669,0.00012,0.0,0.0012696]}' AS BLOB));
INSERT INTO entries VALUES (50331651, CAST('{"type":"spawned","at":1799088610.9354453,"child":"subagent.431c68b7","call":"toolu_dca382000008","input":{"task":"refund D-1"}}' AS BLOB));
INSERT INTO entries VALUES (50331652, CAST('{"type":"tallied","at":1799088610.9425654,"child":"subagent.431c68b7","status":"waiting","cost":0.0020962,"held":0.0,"usage":{"output":48,"cache_read":587,"cache_write":623}}' AS BLOB));
INSERT INTO entries VALUES (50331653, CAST('{"type":"ended","at":1799088610.9427567,"status":"waiting"}' AS BLOB));
INSERT INTO entries VALUES (67108864, CAST('{"type":"started","at":1799088610.935746,"run_id":"subagent.431c68b7","agent":"clerk","model":"claude-sonnet-5-6","setup":"d852f3b342490d46a9eac71357c806ae","limits":{"turns":25,"usd":5.0,"seconds":null,"tokens":null},"prompt":[{"type":"text","text":"refund D-1"}],"owner":"jun","parent":"subagent"}' AS BLOB));
INSERT INTO entries VALUES (67108865, CAST('{"type":"asked","at":1799088610.93667,"max_tokens":32000,"reserved":0.3289025}' AS BLOB));
INSERT INTO entries VALUES (67108866, CAST('{"type":"replied","at":1799088610.9374158,"verdict":"calls","stop_reason":"tool_use","content":[{"type":"thinking","thinking":"","signature":"ff765f70ed1d6cd8dda1bd26.b1789d62537f43b691c40a6a."},{"type":"tool_use","name":"get_order","input":{"order_id":"D-1"},"id":"toolu_dca382000011"}],"usage":{"output":12,"cache_write":587},"cost":0.0015875,"seconds":0.0006,"context_tokens":599,"model":"claude-sonnet-5-6","message_id":"msg_dca382000012","request_id":"req_dca382000010","split":[0.0,0.00012,0.0,-0.0002934999999999999]}' AS BLOB));
INSERT INTO entries VALUES (67108867, CAST('{"type":"answered","at":1799088610.9383094,"call":"toolu_dca382000011","outcome":"ok","content":"{\"id\":\"D-1\",\"customer\":\"김민아\",\"total\":42000,\"status\":\"delivered\"}","effect":"read","repeatable":true,"seconds":0.0002,"began":1799088610.9379}' AS BLOB));
INSERT INTO entries VALUES (67108868, CAST('{"type":"asked","at":1799088610.9386463,"max_tokens":32000,"reserved":0.32495250000000003}' AS BLOB));
INSERT INTO entries VALUES (67108869, CAST('{"type":"replied","at":1799088610.941563,"verdict":"calls","stop_reason":"tool_use","content":[{"type":"thinking","thinking":"","signature":"23986e222b550f79c72fcef3.ff8f50547fdaa4dfcc76ee33.b1789d62537f43b691c40a6a"},{"type":"tool_use","name":"refund","input":{"order_id":"D-1","lines":[{"sku":"MUG-7","quantity":2}],"reason":"damaged","amount":9000,"metadata":{"ticket":"T-1"}},"id":"toolu_dca382000014"}],"usage":{"output":36,"cache_read":587,"cache_write":36},"cost":0.0005087,"seconds":0.0028,"context_tokens":659,"model":"claude-sonnet-5-6","message_id":"msg_dca382000015","request_id":"req_dca382000013","split":[0.000058700000000000004,0.00036,0.0,0.0010973]}' AS BLOB));
INSERT INTO entries VALUES (67108870, CAST('{"type":"parked","at":1799088610.941899,"call":"toolu_dca382000014","needs":"approval","effect":"irreversible","input":{"order_id":"D-1","lines":[{"sku":"MUG-7","quantity":2}],"reason":"damaged","amount":9000,"metadata":{"ticket":"T-1"}}}' AS BLOB));
INSERT INTO entries VALUES (67108871, CAST('{"type":"ended","at":1799088610.9421725,"status":"waiting"}' AS BLOB));
INSERT INTO entries VALUES (83886080, CAST('{"type":"started","at":1799088610.948602,"run_id":"map","agent":"shop","model":"","setup":"","limits":{"turns":null,"tokens":null,"usd":null,"seconds":null},"prompt":[],"kind":"map"}' AS BLOB));
INSERT INTO entries VALUES (83886081, CAST('{"type":"spawned","at":1799088610.9501865,"child":"map.725f04769e9f3e8f"}' AS BLOB));
INSERT INTO entries VALUES (83886082, CAST('{"type":"spawned","at":1799088610.9516687,"child":"map.bc089a7be9cf1061"}' AS BLOB));
INSERT INTO entries VALUES (83886083, CAST('{"type":"spawned","at":1799088610.9526834,"child":"map.313b2491418e0860"}' AS BLOB));
INSERT INTO entries VALUES (83886084, CAST('{"type":"tallied","at":1799088610.9589086,"child":"map.bc089a7be9cf1061","status":"done","cost":0.0005516,"held":0.0,"usage":{"output":32,"cache_read":1341,"cache_write":39}}' AS BLOB));
INSERT INTO entries VALUES (83886085, CAST('{"type":"tallied","at":1799088610.959477,"child":"map.725f04769e9f3e8f","status":"waiting","cost":0.0007116,"held":0.0,"usage":{"output":48,"cache_read":1341,"cache_write":39}}' AS BLOB));
INSERT INTO entries VALUES (83886086, CAST('{"type":"tallied","at":1799088610.9613721,"child":"map.313b2491418e0860","status":"waiting","cost":0.0007116,"held":0.0,"usage":{"output":48,"cache_read":1341,"cache_write":39}}' AS BLOB));
INSERT INTO entries VALUES (83886087, CAST('{"type":"ended","at":1799088610.961592,"status":"waiting"}' AS BLOB));
INSERT INTO entries VALUES (100663296, CAST('{"type":"started","at":1799088610.9500625,"run_id":"map.725f04769e9f3e8f","agent":"shop","model":"claude-sonnet-5-6","setup":"4870ced0b5084ac89a1f549dd9f161b4","limits":{"turns":25,"usd":5.0,"seconds":null,"tokens":null},"prompt":[{"type":"text","text":"refund A-1"}],"parent":"map"}' AS BLOB));
INSERT INTO entries VALUES (100663297, CAST('{"type":"asked","at":1799088610.9507287,"max_tokens":32000,"reserved":0.329755}' AS BLOB));
INSERT INTO entries VALUES (100663298, CAST('{"type":"replied","at":1799088610.9538755,"verdict":"calls","stop_reason":"tool_use","content":[{"type":"thinking","thinking":"","signature":"172b645c8cebeec693b33b4f.78aea9d53b6330bb4110e954."},{"type":"tool_use","name":"get_order","input":{"order_id":"A-1"},"id":"toolu_dca382000019"}],"usage":{"output":12,"cache_read":669,"cache_write":3},"cost":0.0001944,"seconds":0.0028,"context_tokens":684,"model":"claude-sonnet-5-6","message_id":"msg_dca382000020","request_id":"req_dca382000016","split":[0.0000669,0.00012,0.0,0.0012696]}' AS BLOB));
INSERT INTO entries VALUES (100663299, CAST('{"type":"answered","at":1799088610.9559658,"call":"toolu_dca382000019","outcome":"ok","content":"{\"id\":\"A-1\",\"customer\":\"김민아\",\"total\":42000,\"status\":\"delivered\"}","effect":"read","repeatable":true,"seconds":0.0006,"began":1799088610.9552}' AS BLOB));
INSERT INTO entries VALUES (100663300, CAST('{"type":"asked","at":1799088610.9560468,"max_tokens":32000,"reserved":0.325165}' AS BLOB));
INSERT INTO entries VALUES (100663301, CAST('{"type":"replied","at":1799088610.9576356,"verdict":"calls","stop_reason":"tool_use","content":[{"type":"thinking","thinking":"","signature":"f912e422a258f54a12d0afd4.79319aa987991f2ba45aa28c.78aea9d53b6330bb4110e954"},{"type":"tool_use","name":"refund","input":{"order_id":"A-1","lines":[{"sku":"MUG-7","quantity":2}],"reason":"damaged","amount":9000,"metadata":{"ticket":"T-1"}},"id":"toolu_dca382000027"}],"usage":{"output":36,"cache_read":672,"cache_write":36},"cost":0.0005172,"seconds":0.0015,"context_tokens":744,"model":"claude-sonnet-5-6","message_id":"msg_dca382000028","request_id":"req_dca382000025","split":[0.00006720000000000001,0.00036,0.0,0.0012588]}' AS BLOB));
INSERT INTO entries VALUES (100663302, CAST('{"type":"parked","at":1799088610.9578805,"call":"toolu_dca382000027","needs":"approval","effect":"irreversible","input":{"order_id":"A-1","lines":[{"sku":"MUG-7","quantity":2}],"reason":"damaged","amount":9000,"metadata":{"ticket":"T-1"}}}' AS BLOB));
INSERT INTO entries VALUES (100663303, CAST('{"type":"ended","at":1799088610.9591606,"status":"waiting"}' AS BLOB));
INSERT INTO entries VALUES (117440512, CAST('{"type":"started","at":1799088610.9515617,"run_id":"map.bc089a7be9cf1061","agent":"shop","model":"claude-sonnet-5-6","setup":"4870ced0b5084ac89a1f549dd9f161b4","limits":{"turns":25,"usd":5.0,"seconds":null,"tokens":null},"prompt":[{"type":"text","text":"status A-2"}],"parent":"map"}' AS BLOB));
INSERT INTO entries VALUES (117440513, CAST('{"type":"asked","at":1799088610.952032,"max_tokens":32000,"reserved":0.329755}' AS BLOB));
INSERT INTO entries VALUES (117440514, CAST('{"type":"replied","at":1799088610.9544044,"verdict":"calls","stop_reason":"tool_use","content":[{"type":"thinking","thinking":"","signature":"8499d9daf656921f8b38fa2e.ccddad0e9e307b4035c4ba91."},{"type":"tool_use","name":"get_order","input":{"order_id":"A-2"},"id":"toolu_dca382000021"}],"usage":{"output":12,"cache_read":669,"cache_write":3},"cost":0.0001944,"seconds":0.0023,"context_tokens":684,"model":"claude-sonnet-5-6","message_id":"msg_dca382000022","request_id":"req_dca382000017","split":[0.0000669,0.00012,0.0,0.0012696]}' AS BLOB));
INSERT INTO entries VALUES (117440515, CAST('{"type":"answered","at":1799088610.9566324,"call":"toolu_dca382000021","outcome":"ok","content":"{\"id\":\"A-2\",\"customer\":\"김민아\",\"total\":42000,\"status\":\"delivered\"}","effect":"read","repeatable":true,"seconds":0.0006,"began":1799088610.9552}' AS BLOB));
INSERT INTO entries VALUES (117440516, CAST('{"type":"asked","at":1799088610.956709,"max_tokens":32000,"reserved":0.325165}' AS BLOB));
INSERT INTO entries VALUES (117440517, CAST('{"type":"replied","at":1799088610.958121,"verdict":"answer","stop_reason":"end_turn","content":[{"type":"thinking","thinking":"","signature":"92518119252f151908f31ed6.cca76971e93a2376752190ac.ccddad0e9e307b4035c4ba91"},{"type":"text","text":"Done: {\"id\":\"A-2\",\"customer\":\"김민아\",\"total\":42000,\"status\":\"delivered\"}"}],"usage":{"output":20,"cache_read":672,"cache_write":36},"cost":0.0003572,"seconds":0.0013,"context_tokens":728,"model":"claude-sonnet-5-6","message_id":"msg_dca382000029","request_id":"req_dca382000026","split":[0.00006720000000000001,0.0002,0.0,0.0012588]}' AS BLOB));
INSERT INTO entries VALUES (117440518, CAST('{"type":"ended","at":1799088610.9583354,"status":"done"}' AS BLOB));
INSERT INTO entries VALUES (134217728, CAST('{"type":"started","at":1799088610.9525776,"run_id":"map.313b2491418e0860","agent":"shop","model":"claude-sonnet-5-6","setup":"4870ced0b5084ac89a1f549dd9f161b4","limits":{"turns":25,"usd":5.0,"seconds":null,"tokens":null},"prompt":[{"type":"text","text":"refund A-3"}],"parent":"map"}' AS BLOB));
INSERT INTO entries VALUES (134217729, CAST('{"type":"asked","at":1799088610.9530492,"max_tokens":32000,"reserved":0.329755}' AS BLOB));
INSERT INTO entries VALUES (134217730, CAST('{"type":"replied","at":1799088610.9548836,"verdict":"calls","stop_reason":"tool_use","content":[{"type":"thinking","thinking":"","signature":"0f3ce194eb5c8ecf0be505bf.9865568e8c58ca9d3846ce9f."},{"type":"tool_use","name":"get_order","input":{"order_id":"A-3"},"id":"toolu_dca382000023"}],"usage":{"output":12,"cache_read":669,"cache_write":3},"cost":0.0001944,"seconds":0.0017,"context_tokens":684,"model":"claude-sonnet-5-6","message_id":"msg_dca382000024","request_id":"req_dca382000018","split":[0.0000669,0.00012,0.0,0.0012696]}' AS BLOB));
INSERT INTO entries VALUES (134217731, CAST('{"type":"answered","at":1799088610.9597642,"call":"toolu_dca382000023","outcome":"ok","content":"{\"id\":\"A-3\",\"customer\":\"김민아\",\"total\":42000,\"status\":\"delivered\"}","effect":"read","repeatable":true,"seconds":0.0044,"began":1799088610.9553}' AS BLOB));
INSERT INTO entries VALUES (134217732, CAST('{"type":"asked","at":1799088610.959836,"max_tokens":32000,"reserved":0.325165}' AS BLOB));
INSERT INTO entries VALUES (134217733, CAST('{"type":"replied","at":1799088610.9605918,"verdict":"calls","stop_reason":"tool_use","content":[{"type":"thinking","thinking":"","signature":"9fade8d4e92b034831c9145e.8d16534660d7367412f5f21d.9865568e8c58ca9d3846ce9f"},{"type":"tool_use","name":"refund","input":{"order_id":"A-3","lines":[{"sku":"MUG-7","quantity":2}],"reason":"damaged","amount":9000,"metadata":{"ticket":"T-1"}},"id":"toolu_dca382000031"}],"usage":{"output":36,"cache_read":672,"cache_write":36},"cost":0.0005172,"seconds":0.0006,"context_tokens":744,"model":"claude-sonnet-5-6","message_id":"msg_dca382000032","request_id":"req_dca382000030","split":[0.00006720000000000001,0.00036,0.0,0.0012588]}' AS BLOB));
INSERT INTO entries VALUES (134217734, CAST('{"type":"parked","at":1799088610.9608169,"call":"toolu_dca382000031","needs":"approval","effect":"irreversible","input":{"order_id":"A-3","lines":[{"sku":"MUG-7","quantity":2}],"reason":"damaged","amount":9000,"metadata":{"ticket":"T-1"}}}' AS BLOB));
INSERT INTO entries VALUES (134217735, CAST('{"type":"ended","at":1799088610.961079,"status":"waiting"}' AS BLOB));
INSERT INTO entries VALUES (150994944, CAST('{"type":"started","at":1799088610.962293,"run_id":"first","agent":"shop","model":"claude-sonnet-5-6","setup":"4870ced0b5084ac89a1f549dd9f161b4","limits":{"turns":25,"usd":5.0,"seconds":null,"tokens":null},"prompt":[{"type":"text","text":"status E-1"}],"owner":"jun"}' AS BLOB));
INSERT INTO entries VALUES (150994945, CAST('{"type":"asked","at":1799088610.9627025,"max_tokens":32000,"reserved":0.329755}' AS BLOB));
INSERT INTO entries VALUES (150994946, CAST('{"type":"replied","at":1799088610.9635103,"verdict":"calls","stop_reason":"tool_use","content":[{"type":"thinking","thinking":"","signature":"eb4293dc0589031d1da4f81c.2045a7d27eaa4c0cb9d9e8a6."},{"type":"tool_use","name":"get_order","input":{"order_id":"E-1"},"id":"toolu_dca382000034"}],"usage":{"output":12,"cache_read":669,"cache_write":3},"cost":0.0001944,"seconds":0.0007,"context_tokens":684,"model":"claude-sonnet-5-6","message_id":"msg_dca382000035","request_id":"req_dca382000033","split":[0.0000669,0.00012,0.0,0.0012696]}' AS BLOB));
INSERT INTO entries VALUES (150994947, CAST('{"type":"answered","at":1799088610.9640124,"call":"toolu_dca382000034","outcome":"ok","content":"{\"id\":\"E-1\",\"customer\":\"김민아\",\"total\":42000,\"status\":\"delivered\"}","effect":"read","repeatable":true,"seconds":0.0002,"began":1799088610.9637}' AS BLOB));
INSERT INTO entries VALUES (150994948, CAST('{"type":"asked","at":1799088610.964079,"max_tokens":32000,"reserved":0.325165}' AS BLOB));
INSERT INTO entries VALUES (150994949, CAST('{"type":"replied","at":1799088610.9648,"verdict":"answer","stop_reason":"end_turn","content":[{"type":"thinking","thinking":"","signature":"4e6b06ffc9a668b22ee02dab.b634341dd0f8e75bc3e62bd1.2045a7d27eaa4c0cb9d9e8a6"},{"type":"text","text":"Done: {\"id\":\"E-1\",\"customer\":\"김민아\",\"total\":42000,\"status\":\"delivered\"}"}],"usage":{"output":20,"cache_read":672,"cache_write":36},"cost":0.0003572,"seconds":0.0006,"context_tokens":728,"model":"claude-sonnet-5-6","message_id":"msg_dca382000037","request_id":"req_dca382000036","split":[0.00006720000000000001,0.0002,0.0,0.0012588]}' AS BLOB));
INSERT INTO entries VALUES (150994950, CAST('{"type":"ended","at":1799088610.9649987,"status":"done"}' AS BLOB));
INSERT INTO entries VALUES (167772160, CAST('{"type":"started","at":1799088610.9664488,"run_id":"chain","agent":"shop","model":"claude-sonnet-5-6","setup":"4870ced0b5084ac89a1f549dd9f161b4","limits":{"turns":25,"usd":5.0,"seconds":null,"tokens":null},"prompt":[{"type":"text","text":"refund E-1"}],"base":{"run_id":"first","length":7},"owner":"jun"}' AS BLOB));
INSERT INTO entries VALUES (167772161, CAST('{"type":"asked","at":1799088610.9668977,"max_tokens":32000,"reserved":0.3250425}' AS BLOB));
INSERT INTO entries VALUES (167772162, CAST('{"type":"replied","at":1799088610.9677236,"verdict":"calls","stop_reason":"tool_use","content":[{"type":"thinking","thinking":"","signature":"1f82809e21e9c07fd71ba214.a58c181b9e7dd14607ce9b05.b634341dd0f8e75bc3e62bd1"},{"type":"tool_use","name":"get_order","input":{"order_id":"E-1"},"id":"toolu_dca382000039"}],"usage":{"output":12,"cache_read":708,"cache_write":23},"cost":0.0002483,"seconds":0.0007,"context_tokens":743,"model":"claude-sonnet-5-6","message_id":"msg_dca382000040","request_id":"req_dca382000038","split":[0.0000708,0.00012,0.0,0.0013337000000000002]}' AS BLOB));
INSERT INTO entries VALUES (167772163, CAST('{"type":"answered","at":1799088610.968232,"call":"toolu_dca382000039","outcome":"ok","content":"{\"id\":\"E-1\",\"customer\":\"김민아\",\"total\":42000,\"status\":\"delivered\"}","effect":"read","repeatable":true,"seconds":0.0002,"began":1799088610.968}' AS BLOB));
INSERT INTO entries VALUES (167772164, CAST('{"type":"asked","at":1799088610.9682996,"max_tokens":32000,"reserved":0.3253725}' AS BLOB));
INSERT INTO entries VALUES (167772165, CAST('{"type":"replied","at":1799088610.9691083,"verdict":"calls","stop_reason":"tool_use","content":[{"type":"thinking","thinking":"","signature":"5c6c8207caac5c573db227e8.3b8fbdffe5c2638c02237787.a58c181b9e7dd14607ce9b05"},{"type":"tool_use","name":"refund","input":{"order_id":"E-1","lines":[{"sku":"MUG-7","quantity":2}],"reason":"damaged","amount":9000,"metadata":{"ticket":"T-1"}},"id":"toolu_dca382000042"}],"usage":{"output":36,"cache_read":731,"cache_write":36},"cost":0.0005231,"seconds":0.0007,"context_tokens":803,"model":"claude-sonnet-5-6","message_id":"msg_dca382000043","request_id":"req_dca382000041","split":[0.00007310000000000002,0.00036,0.0,0.0013709]}' AS BLOB));
INSERT INTO entries VALUES (167772166, CAST('{"type":"parked","at":1799088610.9693458,"call":"toolu_dca382000042","needs":"approval","effect":"irreversible","input":{"order_id":"E-1","lines":[{"sku":"MUG-7","quantity":2}],"reason":"damaged","amount":9000,"metadata":{"ticket":"T-1"}}}' AS BLOB));
INSERT INTO entries VALUES (167772167, CAST('{"type":"ended","at":1799088610.9695926,"status":"waiting"}' AS BLOB));
INSERT INTO entries VALUES (184549376, CAST('{"type":"started","at":1799088610.9704442,"run_id":"submitted","agent":"shop","model":"claude-sonnet-5-6","setup":"4870ced0b5084ac89a1f549dd9f161b4","limits":{"turns":25,"usd":5.0,"seconds":null,"tokens":null},"prompt":[{"type":"text","text":"status F-1"}]}' AS BLOB));
CREATE TABLE blobs (digest TEXT PRIMARY KEY, data BLOB NOT NULL);
INSERT INTO blobs VALUES ('4870ced0b5084ac89a1f549dd9f161b4', CAST('{"model":"claude-sonnet-5-6","max_tokens":32000,"system":[{"type":"text","text":"Help customers."},{"type":"text","text":"In tool arguments, write Korean and other non-ASCII text literally, never as \\u escapes.","cache_control":{"type":"ephemeral"}}],"tools":[{"name":"clerk","description":"Hand a task to the agent clerk, and get its report.","input_schema":{"additionalProperties":false,"properties":{"task":{"type":"string","description":"What to do and what to report, with all that is needed: the subagent sees nothing of this conversation."}},"required":["task"],"type":"object"},"strict":true},{"name":"get_order","description":"Look up an order.","input_schema":{"additionalProperties":false,"properties":{"order_id":{"type":"string"},"fields":{"anyOf":[{"items":{"type":"string"},"type":"array"},{"type":"null"}]}},"required":["order_id"],"type":"object"},"strict":true},{"name":"read_stored_result","description":"Call this when a tool result was cut and you need more of it.","input_schema":{"additionalProperties":false,"properties":{"handle":{"type":"string","description":"From the cut result."},"search":{"type":"string","description":"Literal text to find. Without it you get a page.","default":""},"offset":{"type":"integer","description":"The character to start from.","default":0}},"required":["handle"],"type":"object"}},{"name":"refund","description":"Pay money back.","input_schema":{"$defs":{"Line":{"properties":{"sku":{"pattern":"^[A-Z]+-\\d+$","type":"string"},"quantity":{"default":1,"maximum":99,"minimum":1,"type":"integer"}},"required":["sku"],"type":"object"},"Reason":{"enum":["damaged","late"],"type":"string"}},"additionalProperties":false,"properties":{"order_id":{"type":"string","description":"As on the receipt."},"lines":{"items":{"$ref":"#/$defs/Line"},"type":"array","description":"What is sent back."},"reason":{"$ref":"#/$defs/Reason"},"amount":{"anyOf":[{"description":"In won.","exclusiveMinimum":0,"type":"number"},{"type":"null"}]},"metadata":{"anyOf":[{"additionalProperties":{"type":"string"},"type":"object"},{"type":"null"}]}},"required":["order_id","lines","reason"],"type":"object"}},{"name":"ship","description":"Send a replacement.","input_schema":{"$defs":{"Address":{"description":"Where a parcel goes.","properties":{"lines":{"items":{"type":"string"},"minItems":1,"type":"array"},"postcode":{"anyOf":[{"type":"string"},{"type":"null"}],"default":null},"country":{"default":"KR","enum":["KR","US"],"type":"string"}},"required":["lines"],"type":"object"}},"additionalProperties":false,"properties":{"order_id":{"type":"string"},"to":{"$ref":"#/$defs/Address"},"by":{"format":"date","type":"string"},"size":{"maxItems":2,"minItems":2,"prefixItems":[{"type":"integer"},{"type":"integer"}],"type":"array","default":[30,20]}},"required":["order_id","to","by"],"type":"object"},"cache_control":{"type":"ephemeral"}}],"marker":{"type":"ephemeral"},"markers":2,"schemas":{"clerk":"2d986db4f015f344caae7aeb67af5533","get_order":"10e25a2e9c327b73655e77f8864fb73b","read_stored_result":"8552e5b5cc84538ecafc57b19f68d6a3","refund":"f9ef1bfa62ff2fb32e8c68643c50381c","ship":"388a842ad83e437e92285bd9fa9808f0"}}' AS BLOB));
INSERT INTO blobs VALUES ('d852f3b342490d46a9eac71357c806ae', CAST('{"model":"claude-sonnet-5-6","max_tokens":32000,"system":[{"type":"text","text":"Handle refunds."},{"type":"text","text":"In tool arguments, write Korean and other non-ASCII text literally, never as \\u escapes.","cache_control":{"type":"ephemeral"}}],"tools":[{"name":"get_order","description":"Look up an order.","input_schema":{"additionalProperties":false,"properties":{"order_id":{"type":"string"},"fields":{"anyOf":[{"items":{"type":"string"},"type":"array"},{"type":"null"}]}},"required":["order_id"],"type":"object"},"strict":true},{"name":"read_stored_result","description":"Call this when a tool result was cut and you need more of it.","input_schema":{"additionalProperties":false,"properties":{"handle":{"type":"string","description":"From the cut result."},"search":{"type":"string","description":"Literal text to find. Without it you get a page.","default":""},"offset":{"type":"integer","description":"The character to start from.","default":0}},"required":["handle"],"type":"object"}},{"name":"refund","description":"Pay money back.","input_schema":{"$defs":{"Line":{"properties":{"sku":{"pattern":"^[A-Z]+-\\d+$","type":"string"},"quantity":{"default":1,"maximum":99,"minimum":1,"type":"integer"}},"required":["sku"],"type":"object"},"Reason":{"enum":["damaged","late"],"type":"string"}},"additionalProperties":false,"properties":{"order_id":{"type":"string","description":"As on the receipt."},"lines":{"items":{"$ref":"#/$defs/Line"},"type":"array","description":"What is sent back."},"reason":{"$ref":"#/$defs/Reason"},"amount":{"anyOf":[{"description":"In won.","exclusiveMinimum":0,"type":"number"},{"type":"null"}]},"metadata":{"anyOf":[{"additionalProperties":{"type":"string"},"type":"object"},{"type":"null"}]}},"required":["order_id","lines","reason"],"type":"object"}},{"name":"ship","description":"Send a replacement.","input_schema":{"$defs":{"Address":{"description":"Where a parcel goes.","properties":{"lines":{"items":{"type":"string"},"minItems":1,"type":"array"},"postcode":{"anyOf":[{"type":"string"},{"type":"null"}],"default":null},"country":{"default":"KR","enum":["KR","US"],"type":"string"}},"required":["lines"],"type":"object"}},"additionalProperties":false,"properties":{"order_id":{"type":"string"},"to":{"$ref":"#/$defs/Address"},"by":{"format":"date","type":"string"},"size":{"maxItems":2,"minItems":2,"prefixItems":[{"type":"integer"},{"type":"integer"}],"type":"array","default":[30,20]}},"required":["order_id","to","by"],"type":"object"},"cache_control":{"type":"ephemeral"}}],"marker":{"type":"ephemeral"},"markers":2,"schemas":{"get_order":"10e25a2e9c327b73655e77f8864fb73b","read_stored_result":"8552e5b5cc84538ecafc57b19f68d6a3","refund":"f9ef1bfa62ff2fb32e8c68643c50381c","ship":"388a842ad83e437e92285bd9fa9808f0"}}' AS BLOB));
CREATE TABLE blob_uses (run INTEGER, digest TEXT, PRIMARY KEY (run, digest)) WITHOUT ROWID;
INSERT INTO blob_uses VALUES (1, '4870ced0b5084ac89a1f549dd9f161b4');
INSERT INTO blob_uses VALUES (2, '4870ced0b5084ac89a1f549dd9f161b4');
INSERT INTO blob_uses VALUES (3, '4870ced0b5084ac89a1f549dd9f161b4');
INSERT INTO blob_uses VALUES (4, 'd852f3b342490d46a9eac71357c806ae');
INSERT INTO blob_uses VALUES (6, '4870ced0b5084ac89a1f549dd9f161b4');
INSERT INTO blob_uses VALUES (7, '4870ced0b5084ac89a1f549dd9f161b4');
INSERT INTO blob_uses VALUES (8, '4870ced0b5084ac89a1f549dd9f161b4');
INSERT INTO blob_uses VALUES (9, '4870ced0b5084ac89a1f549dd9f161b4');
INSERT INTO blob_uses VALUES (10, '4870ced0b5084ac89a1f549dd9f161b4');
INSERT INTO blob_uses VALUES (11, '4870ced0b5084ac89a1f549dd9f161b4');
CREATE TABLE inbox (
            arrival INTEGER PRIMARY KEY, run INTEGER NOT NULL, key TEXT NOT NULL, data BLOB, nonce TEXT NOT NULL,
            UNIQUE (run, key)
        );
INSERT INTO inbox VALUES (1, 1, '0b34e2b2d96e4d13ace840565c795a4a', NULL, '4897f083bf5011f6');
CREATE TABLE outbox (position INTEGER PRIMARY KEY, due REAL NOT NULL, tries INTEGER NOT NULL);
CREATE TABLE charges (
            run INTEGER, day INTEGER, model TEXT, item TEXT,
            input INTEGER, output INTEGER, cache_read INTEGER, cache_write INTEGER, cache_write_1h INTEGER,
            web_searches INTEGER, cost INTEGER, saved INTEGER,
            PRIMARY KEY (run, day, model, item)
        ) WITHOUT ROWID;
INSERT INTO charges VALUES (1, 20822, 'claude-sonnet-5-6', '(prompt)', 0, 0, 2, 2, 0, 0, 5200, 2800);
INSERT INTO charges VALUES (1, 20822, 'claude-sonnet-5-6', '(replies)', 0, 42, 0, 12, 0, 0, 450000, -6000);
INSERT INTO charges VALUES (1, 20822, 'claude-sonnet-5-6', '(system and tools)', 0, 0, 669, 669, 0, 0, 1739400, 936600);
INSERT INTO charges VALUES (1, 20822, 'claude-sonnet-5-6', 'get_order', 0, 0, 0, 24, 0, 0, 60000, -12000);
INSERT INTO charges VALUES (2, 20822, 'claude-sonnet-5-6', '(prompt)', 0, 0, 5, 5, 0, 0, 13000, 7000);
INSERT INTO charges VALUES (2, 20822, 'claude-sonnet-5-6', '(replies)', 0, 42, 0, 12, 0, 0, 450000, -6000);
INSERT INTO charges VALUES (2, 20822, 'claude-sonnet-5-6', '(system and tools)', 0, 0, 670, 670, 0, 0, 1742000, 938000);
INSERT INTO charges VALUES (2, 20822, 'claude-sonnet-5-6', 'get_order', 0, 0, 0, 24, 0, 0, 60000, -12000);
INSERT INTO charges VALUES (3, 20822, 'claude-sonnet-5-6', '(prompt)', 0, 0, 0, 3, 0, 0, 7500, -1500);
INSERT INTO charges VALUES (3, 20822, 'claude-sonnet-5-6', '(replies)', 0, 12, 0, 0, 0, 0, 120000, 0);
INSERT INTO charges VALUES (3, 20822, 'claude-sonnet-5-6', '(system and tools)', 0, 0, 669, 0, 0, 0, 66900, 1271100);
INSERT INTO charges VALUES (4, 20822, 'claude-sonnet-5-6', '(prompt)', 0, 0, 2, 2, 0, 0, 5200, 2800);
INSERT INTO charges VALUES (4, 20822, 'claude-sonnet-5-6', '(replies)', 0, 48, 0, 12, 0, 0, 510000, -6000);
INSERT INTO charges VALUES (4, 20822, 'claude-sonnet-5-6', '(system and tools)', 0, 0, 585, 585, 0, 0, 1521000, 819000);
INSERT INTO charges VALUES (4, 20822, 'claude-sonnet-5-6', 'get_order', 0, 0, 0, 24, 0, 0, 60000, -12000);
INSERT INTO charges VALUES (6, 20822, 'claude-sonnet-5-6', '(prompt)', 0, 0, 2, 2, 0, 0, 5200, 2800);
INSERT INTO charges VALUES (6, 20822, 'claude-sonnet-5-6', '(replies)', 0, 48, 0, 12, 0, 0, 510000, -6000);
INSERT INTO charges VALUES (6, 20822, 'claude-sonnet-5-6', '(system and tools)', 0, 0, 1339, 1, 0, 0, 136400, 2543600);
INSERT INTO charges VALUES (6, 20822, 'claude-sonnet-5-6', 'get_order', 0, 0, 0, 24, 0, 0, 60000, -12000);
INSERT INTO charges VALUES (7, 20822, 'claude-sonnet-5-6', '(prompt)', 0, 0, 2, 2, 0, 0, 5200, 2800);
INSERT INTO charges VALUES (7, 20822, 'claude-sonnet-5-6', '(replies)', 0, 32, 0, 12, 0, 0, 350000, -6000);
INSERT INTO charges VALUES (7, 20822, 'claude-sonnet-5-6', '(system and tools)', 0, 0, 1339, 1, 0, 0, 136400, 2543600);
INSERT INTO charges VALUES (7, 20822, 'claude-sonnet-5-6', 'get_order', 0, 0, 0, 24, 0, 0, 60000, -12000);
INSERT INTO charges VALUES (8, 20822, 'claude-sonnet-5-6', '(prompt)', 0, 0, 2, 2, 0, 0, 5200, 2800);
INSERT INTO charges VALUES (8, 20822, 'claude-sonnet-5-6', '(replies)', 0, 48, 0, 12, 0, 0, 510000, -6000);
INSERT INTO charges VALUES (8, 20822, 'claude-sonnet-5-6', '(system and tools)', 0, 0, 1339, 1, 0, 0, 136400, 2543600);
INSERT INTO charges VALUES (8, 20822, 'claude-sonnet-5-6', 'get_order', 0, 0, 0, 24, 0, 0, 60000, -12000);
INSERT INTO charges VALUES (9, 20822, 'claude-sonnet-5-6', '(prompt)', 0, 0, 2, 2, 0, 0, 5200, 2800);
INSERT INTO charges VALUES (9, 20822, 'claude-sonnet-5-6', '(replies)', 0, 32, 0, 12, 0, 0, 350000, -6000);
INSERT INTO charges VALUES (9, 20822, 'claude-sonnet-5-6', '(system and tools)', 0, 0, 1339, 1, 0, 0, 136400, 2543600);
INSERT INTO charges VALUES (9, 20822, 'claude-sonnet-5-6', 'get_order', 0, 0, 0, 24, 0, 0, 60000, -12000);
INSERT INTO charges VALUES (10, 20822, 'claude-sonnet-5-6', '(earlier runs)', 0, 0, 1437, 21, 0, 0, 196200, 2719800);
INSERT INTO charges VALUES (10, 20822, 'claude-sonnet-5-6', '(prompt)', 0, 0, 2, 2, 0, 0, 5200, 2800);
INSERT INTO charges VALUES (10, 20822, 'claude-sonnet-5-6', '(replies)', 0, 48, 0, 12, 0, 0, 510000, -6000);
INSERT INTO charges VALUES (10, 20822, 'claude-sonnet-5-6', 'get_order', 0, 0, 0, 24, 0, 0, 60000, -12000);
CREATE TABLE spending (
            scope TEXT, day INTEGER, agent TEXT, model TEXT, item TEXT, runs INTEGER,
            input INTEGER, output INTEGER, cache_read INTEGER, cache_write INTEGER, cache_write_1h INTEGER,
            web_searches INTEGER, cost INTEGER, saved INTEGER,
            PRIMARY KEY (scope, day, agent, model, item)
        ) WITHOUT ROWID;
INSERT INTO spending VALUES ('', 20822, 'clerk', 'claude-sonnet-5-6', '(prompt)', 1, 0, 0, 2, 2, 0, 0, 5200, 2800);
INSERT INTO spending VALUES ('', 20822, 'clerk', 'claude-sonnet-5-6', '(replies)', 1, 0, 48, 0, 12, 0, 0, 510000, -6000);
INSERT INTO spending VALUES ('', 20822, 'clerk', 'claude-sonnet-5-6', '(system and tools)', 1, 0, 0, 585, 585, 0, 0, 1521000, 819000);
INSERT INTO spending VALUES ('', 20822, 'clerk', 'claude-sonnet-5-6', 'get_order', 1, 0, 0, 0, 24, 0, 0, 60000, -12000);
INSERT INTO spending VALUES ('', 20822, 'shop', 'claude-sonnet-5-6', '(earlier runs)', 1, 0, 0, 1437, 21, 0, 0, 196200, 2719800);
INSERT INTO spending VALUES ('', 20822, 'shop', 'claude-sonnet-5-6', '(prompt)', 8, 0, 0, 17, 20, 0, 0, 51700, 22300);
INSERT INTO spending VALUES ('', 20822, 'shop', 'claude-sonnet-5-6', '(replies)', 8, 0, 304, 0, 84, 0, 0, 3250000, -42000);
INSERT INTO spending VALUES ('', 20822, 'shop', 'claude-sonnet-5-6', '(system and tools)', 7, 0, 0, 7364, 1343, 0, 0, 4093900, 13320100);
INSERT INTO spending VALUES ('', 20822, 'shop', 'claude-sonnet-5-6', 'get_order', 7, 0, 0, 0, 168, 0, 0, 420000, -84000);
INSERT INTO spending VALUES ('=jun', 20822, 'clerk', 'claude-sonnet-5-6', '(prompt)', 1, 0, 0, 2, 2, 0, 0, 5200, 2800);
INSERT INTO spending VALUES ('=jun', 20822, 'clerk', 'claude-sonnet-5-6', '(replies)', 1, 0, 48, 0, 12, 0, 0, 510000, -6000);
INSERT INTO spending VALUES ('=jun', 20822, 'clerk', 'claude-sonnet-5-6', '(system and tools)', 1, 0, 0, 585, 585, 0, 0, 1521000, 819000);
INSERT INTO spending VALUES ('=jun', 20822, 'clerk', 'claude-sonnet-5-6', 'get_order', 1, 0, 0, 0, 24, 0, 0, 60000, -12000);
INSERT INTO spending VALUES ('=jun', 20822, 'shop', 'claude-sonnet-5-6', '(earlier runs)', 1, 0, 0, 1437, 21, 0, 0, 196200, 2719800);
INSERT INTO spending VALUES ('=jun', 20822, 'shop', 'claude-sonnet-5-6', '(prompt)', 3, 0, 0, 4, 7, 0, 0, 17900, 4100);
INSERT INTO spending VALUES ('=jun', 20822, 'shop', 'claude-sonnet-5-6', '(replies)', 3, 0, 92, 0, 24, 0, 0, 980000, -12000);
INSERT INTO spending VALUES ('=jun', 20822, 'shop', 'claude-sonnet-5-6', '(system and tools)', 2, 0, 0, 2008, 1, 0, 0, 203300, 3814700);
INSERT INTO spending VALUES ('=jun', 20822, 'shop', 'claude-sonnet-5-6', 'get_order', 2, 0, 0, 0, 48, 0, 0, 120000, -24000);
INSERT INTO spending VALUES ('=mina', 20822, 'shop', 'claude-sonnet-5-6', '(prompt)', 2, 0, 0, 7, 7, 0, 0, 18200, 9800);
INSERT INTO spending VALUES ('=mina', 20822, 'shop', 'claude-sonnet-5-6', '(replies)', 2, 0, 84, 0, 24, 0, 0, 900000, -12000);
INSERT INTO spending VALUES ('=mina', 20822, 'shop', 'claude-sonnet-5-6', '(system and tools)', 2, 0, 0, 1339, 1339, 0, 0, 3481400, 1874600);
INSERT INTO spending VALUES ('=mina', 20822, 'shop', 'claude-sonnet-5-6', 'get_order', 2, 0, 0, 0, 48, 0, 0, 120000, -24000);
CREATE VIRTUAL TABLE search USING fts5(terms, tokenize = ascii, detail = none, columnsize = 0);
CREATE TABLE store (identity TEXT NOT NULL);
INSERT INTO store VALUES ('062eb6514a2977c22c7fa41417ac34e4');
CREATE TABLE unerased (prune BLOB NOT NULL);
CREATE INDEX runs_by_status ON runs (status, is_root);
CREATE INDEX runs_by_agent ON runs (agent, status, is_root);
CREATE INDEX runs_by_owner ON runs (owner, status, is_root) WHERE owner IS NOT NULL;
CREATE INDEX runs_by_owner_and_agent ON runs (owner, agent, status, is_root) WHERE owner IS NOT NULL;
CREATE INDEX runs_by_spent ON runs (spent) WHERE spent IS NOT NULL;
CREATE INDEX runs_interrupted ON runs (is_root) WHERE reason = 'interrupted';
CREATE INDEX runs_unindexed ON runs (number) WHERE unindexed IS NOT NULL;
CREATE INDEX runs_by_base ON runs (base) WHERE base IS NOT NULL;
CREATE INDEX runs_by_parent ON runs (parent) WHERE parent IS NOT NULL;
CREATE INDEX inbox_waiting ON inbox (run, key) WHERE data IS NOT NULL;
CREATE INDEX outbox_by_due ON outbox (due);
CREATE VIEW scopes AS SELECT number, agent, '' AS scope FROM runs
            UNION ALL SELECT number, agent, '=' || owner FROM runs WHERE owner IS NOT NULL;
CREATE TRIGGER charged AFTER INSERT ON charges BEGIN
            INSERT INTO spending SELECT scope, new.day, agent, new.model, new.item, 1, new.input, new.output,
                new.cache_read, new.cache_write, new.cache_write_1h, new.web_searches, new.cost, new.saved
            FROM scopes WHERE number = new.run
            ON CONFLICT (scope, day, agent, model, item) DO UPDATE SET runs = runs + 1,
                input = input + new.input, output = output + new.output, cache_read = cache_read + new.cache_read,
                cache_write = cache_write + new.cache_write, cache_write_1h = cache_write_1h + new.cache_write_1h,
                web_searches = web_searches + new.web_searches, cost = cost + new.cost, saved = saved + new.saved;
        END;
CREATE TRIGGER uncharged AFTER DELETE ON charges BEGIN
            UPDATE spending SET runs = runs - 1,
                input = input - old.input, output = output - old.output, cache_read = cache_read - old.cache_read,
                cache_write = cache_write - old.cache_write, cache_write_1h = cache_write_1h - old.cache_write_1h,
                web_searches = web_searches - old.web_searches, cost = cost - old.cost, saved = saved - old.saved
            WHERE scope IN (SELECT scope FROM scopes WHERE number = old.run) AND day = old.day
                AND agent = (SELECT agent FROM runs WHERE number = old.run) AND model = old.model AND item = old.item;
        END;
CREATE TRIGGER emptied AFTER UPDATE ON spending WHEN new.runs = 0 BEGIN
            DELETE FROM spending
            WHERE (scope, day, agent, model, item) = (new.scope, new.day, new.agent, new.model, new.item);
        END;
