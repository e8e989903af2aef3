-- What the sandbox of an entry was called, so that it can be found after it is deleted.
ALTER TABLE audit ADD COLUMN sandbox_id TEXT;
ALTER TABLE audit ADD COLUMN tenant TEXT;
ALTER TABLE audit ADD COLUMN name TEXT;

CREATE INDEX audit_by_short_id ON audit (substr(sandbox_id, 1, 8), team_id, id) WHERE sandbox_id IS NOT NULL;
CREATE INDEX audit_by_tenant ON audit (tenant, team_id, id) WHERE tenant IS NOT NULL;
CREATE INDEX audit_by_name ON audit (name, team_id, id) WHERE name IS NOT NULL;
