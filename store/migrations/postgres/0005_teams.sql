-- One host may delete a team while another makes something for it, and one of the two must fail.
-- Rows that are there need no check, since no team could be deleted before.
ALTER TABLE sandboxes ADD FOREIGN KEY (team_id) REFERENCES teams NOT VALID;
ALTER TABLE workspaces ADD FOREIGN KEY (team_id) REFERENCES teams NOT VALID;
ALTER TABLE snapshots ADD FOREIGN KEY (team_id) REFERENCES teams NOT VALID;
