CREATE TABLE secrets (
    id TEXT PRIMARY KEY,
    team_id TEXT NOT NULL,
    name TEXT,
    record TEXT NOT NULL,
    UNIQUE (team_id, name)
);

-- `entry` is a JSON document. The other columns repeat what queries select on.
CREATE TABLE network_log (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    at_ms BIGINT NOT NULL,
    sandbox_id TEXT NOT NULL,
    secret_id TEXT,
    verdict TEXT NOT NULL,
    status INTEGER,
    entry TEXT NOT NULL
);

CREATE INDEX network_log_by_sandbox ON network_log (sandbox_id, id);
CREATE INDEX network_log_by_secret ON network_log (secret_id, id) WHERE secret_id IS NOT NULL;
CREATE INDEX network_log_by_age ON network_log (at_ms);
