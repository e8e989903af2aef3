-- `id` is the event's own, and `number` orders those of one millisecond.
CREATE TABLE events (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    at_ms BIGINT NOT NULL,
    team_id TEXT NOT NULL,
    type TEXT NOT NULL,
    sandbox_id TEXT NOT NULL,
    tenant TEXT,
    data TEXT NOT NULL
);

CREATE INDEX events_by_team ON events (team_id, at_ms, number);
CREATE INDEX events_by_sandbox ON events (sandbox_id, at_ms, number);
CREATE INDEX events_by_age ON events (at_ms);

-- `types` has a space around each, and is empty for all of them.
CREATE TABLE webhooks (
    id TEXT PRIMARY KEY,
    team_id TEXT NOT NULL,
    types TEXT NOT NULL,
    record TEXT NOT NULL,
    last_error TEXT
);

CREATE INDEX webhooks_by_team ON webhooks (team_id);

CREATE TABLE deliveries (
    webhook_id TEXT NOT NULL,
    event_id TEXT NOT NULL,
    at_ms BIGINT NOT NULL,
    due_ms BIGINT NOT NULL,
    tries BIGINT NOT NULL DEFAULT 0,
    PRIMARY KEY (webhook_id, event_id)
);

CREATE INDEX deliveries_by_time ON deliveries (due_ms);
CREATE INDEX deliveries_by_webhook ON deliveries (webhook_id, due_ms);

-- What one gateway has counted of a sandbox in an hour or a day. A write sets the totals so far, so it
-- can be repeated. Sandboxes for one call share the empty id.
CREATE TABLE usage (
    team_id TEXT NOT NULL,
    length_ms BIGINT NOT NULL,
    start_ms BIGINT NOT NULL,
    sandbox_id TEXT NOT NULL,
    writer BIGINT NOT NULL,
    tenant TEXT,
    template TEXT NOT NULL,
    cpu_us BIGINT NOT NULL,
    active_ms BIGINT NOT NULL,
    memory_mib_ms BIGINT NOT NULL,
    egress_bytes BIGINT NOT NULL,
    runs BIGINT NOT NULL,
    PRIMARY KEY (team_id, length_ms, start_ms, sandbox_id, writer)
) WITHOUT ROWID;

-- The spans of time in which a sandbox had a disk of one size. Triggers keep them, so that one which
-- sleeps, or has no host, costs nothing to count.
CREATE TABLE disks (
    sandbox_id TEXT NOT NULL,
    team_id TEXT NOT NULL,
    tenant TEXT,
    template TEXT NOT NULL,
    size_mib BIGINT NOT NULL,
    from_ms BIGINT NOT NULL,
    to_ms BIGINT
);

CREATE UNIQUE INDEX disks_in_use ON disks (sandbox_id) WHERE to_ms IS NULL;
CREATE INDEX disks_by_team ON disks (team_id, from_ms);

-- The logs of a sandbox's services, and the results of its schedules.
CREATE TABLE notes (
    sandbox_id TEXT NOT NULL,
    name TEXT NOT NULL,
    note TEXT NOT NULL,
    PRIMARY KEY (sandbox_id, name)
);

CREATE TRIGGER deliver AFTER INSERT ON events BEGIN
    INSERT INTO deliveries (webhook_id, event_id, at_ms, due_ms)
    SELECT id, NEW.id, NEW.at_ms, NEW.at_ms FROM webhooks
    WHERE team_id = NEW.team_id AND (types = '' OR types LIKE '% ' || NEW.type || ' %');
END;

CREATE VIEW disks_now AS SELECT id, team_id, name, record ->> '$.pin.template' AS template,
    record ->> '$.pin.resources.disk_mib' AS size_mib,
    CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER) AS from_ms, NULL AS to_ms FROM sandboxes;

INSERT INTO disks SELECT * FROM disks_now WHERE size_mib IS NOT NULL;

CREATE TRIGGER open_disk AFTER INSERT ON sandboxes BEGIN
    INSERT INTO disks SELECT * FROM disks_now WHERE id = NEW.id AND size_mib IS NOT NULL;
END;

CREATE TRIGGER change_disk AFTER UPDATE ON sandboxes
WHEN EXISTS (SELECT 1 FROM disks JOIN disks_now AS now ON now.id = NEW.id
    WHERE sandbox_id = NEW.id AND disks.to_ms IS NULL
    AND (disks.template, disks.size_mib) <> (now.template, now.size_mib))
BEGIN
    UPDATE disks SET to_ms = CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER) WHERE sandbox_id = NEW.id AND to_ms IS NULL;
    INSERT INTO disks SELECT * FROM disks_now WHERE id = NEW.id;
END;

CREATE TRIGGER close_disk AFTER DELETE ON sandboxes BEGIN
    UPDATE disks SET to_ms = CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER) WHERE sandbox_id = OLD.id AND to_ms IS NULL;
    DELETE FROM notes WHERE sandbox_id = OLD.id;
END;
