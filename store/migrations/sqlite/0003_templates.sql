CREATE TABLE templates (
    id TEXT PRIMARY KEY,
    team_id TEXT NOT NULL,
    name TEXT,
    record TEXT NOT NULL,
    UNIQUE (team_id, name)
);

CREATE TABLE builds (
    id TEXT PRIMARY KEY,
    team_id TEXT NOT NULL,
    name TEXT,
    record TEXT NOT NULL,
    UNIQUE (team_id, name)
);
