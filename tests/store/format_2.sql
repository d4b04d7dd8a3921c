-- A store of format 2. Once that is released, never change this file: add a format, and migrate this one.
CREATE TABLE agentfsm_format (version INTEGER NOT NULL);
CREATE TABLE agentfsm_runs (
    id TEXT PRIMARY KEY, conversation TEXT, state TEXT NOT NULL, stop_reason TEXT, phase TEXT,
    final BOOLEAN NOT NULL, pause_asked BOOLEAN NOT NULL, superseded BOOLEAN NOT NULL, arguments TEXT,
    spending TEXT NOT NULL,
    attempt BIGINT NOT NULL, owner TEXT, lease_until FLOAT NOT NULL, journalled BIGINT NOT NULL,
    created_at FLOAT NOT NULL, began BIGINT NOT NULL, learned TEXT NOT NULL, updated_at FLOAT NOT NULL
);
CREATE INDEX agentfsm_runs_by_age ON agentfsm_runs (created_at);
CREATE INDEX agentfsm_runs_unfinished ON agentfsm_runs (conversation) WHERE conversation IS NOT NULL AND state <> 'completed';
CREATE TABLE agentfsm_checkpoints (run_id TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE agentfsm_journal (batch INTEGER PRIMARY KEY, run_id TEXT NOT NULL, records TEXT NOT NULL);
CREATE INDEX agentfsm_journal_by_run ON agentfsm_journal (run_id);
CREATE TABLE agentfsm_effects (
    idempotency_key TEXT PRIMARY KEY, tool_name TEXT NOT NULL, subject TEXT NOT NULL, details TEXT NOT NULL,
    status TEXT NOT NULL, error TEXT, run_id TEXT NOT NULL, step_id TEXT NOT NULL, call_id TEXT, call_mark TEXT,
    conversation TEXT, scope TEXT NOT NULL, function TEXT NOT NULL, digest TEXT NOT NULL, digest_after TEXT,
    target TEXT NOT NULL, once FLOAT NOT NULL, holder TEXT, version BIGINT NOT NULL, key_reused BOOLEAN NOT NULL,
    sequence BIGINT NOT NULL, cleared BIGINT NOT NULL, given_to TEXT NOT NULL, kept_by TEXT NOT NULL,
    lookups TEXT NOT NULL, lookup_function TEXT NOT NULL, sent_at FLOAT NOT NULL, updated_at FLOAT NOT NULL, result TEXT
);
CREATE INDEX agentfsm_effects_by_scope ON agentfsm_effects (scope, cleared, sequence);
CREATE INDEX agentfsm_effects_by_run ON agentfsm_effects (run_id);
CREATE INDEX agentfsm_effects_by_holder ON agentfsm_effects (holder) WHERE holder <> run_id;
CREATE INDEX agentfsm_effects_unresolved ON agentfsm_effects (sent_at) WHERE status IN ('in_flight', 'uncertain');
CREATE TABLE agentfsm_timelines (id TEXT PRIMARY KEY, sequence BIGINT NOT NULL, sends TEXT NOT NULL);
CREATE TABLE agentfsm_positions (
    timeline_id TEXT, machine TEXT, finished BOOLEAN NOT NULL, value TEXT NOT NULL,
    PRIMARY KEY (timeline_id, machine)
);
CREATE TABLE agentfsm_questions (
    id TEXT PRIMARY KEY, step_id TEXT NOT NULL, name TEXT NOT NULL, approval BOOLEAN NOT NULL,
    content TEXT NOT NULL, run_id TEXT NOT NULL, conversation TEXT, subject TEXT NOT NULL, details TEXT NOT NULL,
    call_id TEXT, digest TEXT NOT NULL, status TEXT NOT NULL, asked_at FLOAT NOT NULL, answer TEXT, reason TEXT
);
CREATE INDEX agentfsm_questions_by_run ON agentfsm_questions (run_id);
CREATE INDEX agentfsm_questions_open ON agentfsm_questions (conversation) WHERE status = 'open';
CREATE TABLE agentfsm_tickets (
    run_id TEXT PRIMARY KEY, conversation TEXT NOT NULL, number BIGINT NOT NULL, lease_until FLOAT NOT NULL
);
CREATE INDEX agentfsm_tickets_by_conversation ON agentfsm_tickets (conversation);
CREATE TABLE agentfsm_cancels (run_id TEXT PRIMARY KEY, resumable BOOLEAN NOT NULL, asked_at FLOAT NOT NULL);

INSERT INTO agentfsm_format VALUES (2);
INSERT INTO agentfsm_runs VALUES ('run-1', 'chat-7', 'effect_uncertain', 'cancel', 'refunding', TRUE, FALSE, TRUE, 'arguments-1', '[1,2,3,4.5,6,0.07,8,null,0.09]', 2, 'token-2', 1800000005.123456, 3, 1800000000.1, 4, ',"key-1","key-2"', 1800000002.3);
INSERT INTO agentfsm_checkpoints VALUES ('run-1', '{"messages":[]}');
INSERT INTO agentfsm_journal (run_id, records) VALUES ('run-1', '[["run-1",1800000001.25,"run","start_tool","a","b","row-1",null,null,null,null,null,null,null],["child-1",1800000001.5,"step","resolve","effect_uncertain","succeeded","row-2","cancel","step-2","refund","write","confirmed","reviewer","OSError"]]');
INSERT INTO agentfsm_effects VALUES ('key-1', 'refund', '{"order":"42","lines":[1,2.5,null,true]}', '{"balance":5}', 'uncertain', 'TimeoutError', 'run-1', 'step-2', 'call-1', 'mark-1', 'chat-7', 'scope-1', 'function-1', 'digest-1', 'digest-2', 'target-1', 60.5, 'run-2', 3, TRUE, 6, 7, ',"run-3","run \"4\""', ',"run-5"', '[[1800000001.6,"could not tell"]]', 'function-2', 1800000001.5, 1800000001.654321, '{"id":"re_1"}');
INSERT INTO agentfsm_timelines VALUES ('conversation:chat-7', 7, '[[5,"refund",{"order":"42"}],[6,"mail",null]]');
INSERT INTO agentfsm_cancels VALUES ('run-1', FALSE, 1800000002.0);
