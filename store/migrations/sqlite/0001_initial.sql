-- Each record is a JSON document. `name` is whatever must be unique within its team.

CREATE TABLE teams (
    id TEXT PRIMARY KEY,
    team_id TEXT NOT NULL,
    name TEXT,
    record TEXT NOT NULL,
    UNIQUE (team_id, name)
);

CREATE TABLE api_keys (
    id TEXT PRIMARY KEY,
    team_id TEXT NOT NULL,
    name TEXT,
    record TEXT NOT NULL,
    UNIQUE (team_id, name)
);

CREATE TABLE sandboxes (
    id TEXT PRIMARY KEY,
    team_id TEXT NOT NULL,
    name TEXT,
    record TEXT NOT NULL,
    UNIQUE (team_id, name)
);

CREATE TABLE snapshots (
    id TEXT PRIMARY KEY,
    team_id TEXT NOT NULL,
    name TEXT,
    record TEXT NOT NULL,
    UNIQUE (team_id, name)
);

CREATE TABLE workspaces (
    id TEXT PRIMARY KEY,
    team_id TEXT NOT NULL,
    name TEXT,
    record TEXT NOT NULL,
    UNIQUE (team_id, name)
);

CREATE TABLE settings (
    name TEXT PRIMARY KEY,
    value TEXT NOT NULL
);

CREATE TABLE audit (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    at_ms BIGINT NOT NULL,
    team_id TEXT NOT NULL,
    actor TEXT NOT NULL,
    action TEXT NOT NULL,
    target TEXT,
    status INTEGER NOT NULL,
    request_id TEXT
);

CREATE INDEX audit_by_team ON audit (team_id, id);
CREATE INDEX audit_by_target ON audit (team_id, target, id);
CREATE INDEX audit_by_age ON audit (at_ms);

CREATE TRIGGER audit_is_append_only BEFORE UPDATE ON audit
BEGIN
    SELECT RAISE(ABORT, 'the audit log is append-only');
END;
