-- `owner` is the host that runs a job. `size` is what the job counts as against its team's bounds.
CREATE TABLE jobs (
    id TEXT PRIMARY KEY,
    team_id TEXT NOT NULL,
    kind TEXT NOT NULL,
    status TEXT NOT NULL,
    attempts INTEGER NOT NULL DEFAULT 0,
    owner TEXT,
    created_us INTEGER NOT NULL,
    finished_ms INTEGER,
    size INTEGER NOT NULL,
    callback_url TEXT,
    callback_due_ms INTEGER,
    callback_tries INTEGER NOT NULL DEFAULT 0,
    request TEXT NOT NULL,
    result TEXT
);

CREATE INDEX jobs_queued ON jobs (team_id, created_us, size) WHERE status = 'queued';
CREATE INDEX jobs_running ON jobs (owner) WHERE status = 'running';
CREATE INDEX jobs_listed ON jobs (team_id, kind, created_us);
CREATE INDEX jobs_finished ON jobs (team_id, finished_ms, size) WHERE finished_ms IS NOT NULL;
CREATE INDEX jobs_to_report ON jobs (callback_due_ms) WHERE callback_due_ms IS NOT NULL;
