import type { VNode } from "preact";
import { call, path } from "../api/client";
import type { Identity, Key, Team } from "../api/types";
import { count, rate, shortId } from "../lib/format";
import { useLoad } from "../lib/load";
import { Button, Copy } from "../ui/button";
import { type Fields, FormDialog, closeDialog, confirmFirst, openDialog } from "../ui/dialog";
import { Field, numberOrNull } from "../ui/fields";
import { Badge, Card, Page, When } from "../ui/layout";
import { Await } from "../ui/states";
import { Table } from "../ui/table";

export const [KEYS, TEAMS] = ["/keys?limit=1000", "/teams?limit=1000"];

function Issued({ secret }: { secret: string }): VNode {
  return (
    <div class="form">
      <h2 id="dialog-title">Copy the key now</h2>
      <p class="muted">Only its hash is kept, so it cannot be shown again.</p>
      <code class="issued">{secret}</code>
      <footer>
        <Copy text={secret} look="primary" />
        <Button label="Done" onClick={closeDialog} />
      </footer>
    </div>
  );
}

function NewKey({ me, teams }: { me: Identity; teams: Team[] }): VNode {
  const act = async (fields: Fields): Promise<void> => {
    const request = { name: fields("name"), team_id: fields("team"), admin: fields("role") === "admin" };
    openDialog(<Issued secret={(await call<{ key: string }>("POST", "/keys", request)).key} />);
  };
  return (
    <FormDialog title="New key" verb="Create" act={act}>
      <Field label="Name">
        <input name="name" maxLength={64} placeholder="What will use it" required />
      </Field>
      <Field label="Team">
        <select name="team">
          {teams.map(({ id, name }) => (
            <option value={id} selected={id === me.team_id}>
              {name}
            </option>
          ))}
        </select>
      </Field>
      <Field label="Role">
        <select name="role">
          <option value="ordinary">Ordinary: its team’s sandboxes, templates and secrets</option>
          <option value="admin">Admin: also pools, teams, keys and the host</option>
        </select>
      </Field>
    </FormDialog>
  );
}

function EditTeam({ team }: { team?: Team }): VNode {
  const act = (fields: Fields): Promise<void> => {
    const quotas = {
      max_sandboxes: numberOrNull(fields("sandboxes")),
      requests_per_second: numberOrNull(fields("rate")),
    };
    return team
      ? call("PATCH", path`/teams/${team.id}`, quotas)
      : call("POST", "/teams", { name: fields("name"), ...quotas });
  };
  return (
    <FormDialog title={team ? `Quotas of ${team.name}` : "New team"} verb="Save" act={act}>
      {!team && (
        <Field label="Name">
          <input name="name" maxLength={64} required />
        </Field>
      )}
      <div class="pair">
        <Field label="Sandboxes">
          <input
            name="sandboxes"
            type="number"
            min={0}
            placeholder="No limit"
            defaultValue={String(team?.max_sandboxes ?? "")}
          />
        </Field>
        <Field label="Requests a second">
          <input
            name="rate"
            type="number"
            step="any"
            placeholder="No limit"
            defaultValue={String(team?.requests_per_second ?? "")}
          />
        </Field>
      </div>
    </FormDialog>
  );
}

export function Keys({ me }: { me: Identity }): VNode {
  const [keys, teams] = [useLoad<Key[]>(KEYS), useLoad<Team[]>(TEAMS)];
  const revoke = ({ id, name }: Key): void => {
    const loss =
      id === me.key_id
        ? "You signed in with this key, so you will be signed out."
        : "It stops working at once, and so do its sign-ins.";
    confirmFirst("Revoke", name || shortId(id), loss, () => call("DELETE", path`/keys/${id}`));
  };
  const unlimited = <span class="muted">no limit</span>;
  const add = (
    <Button
      label="New key"
      icon="plus"
      look="primary"
      onClick={() => openDialog(<NewKey me={me} teams={teams.data ?? []} />)}
    />
  );
  return (
    <Page
      title="Keys"
      about="A key opens its team’s sandboxes, templates and secrets, and no other team’s."
      actions={add}
    >
      <Card>
        <Await loaded={keys}>
          {(rows) => (
            <Table
              rows={rows.toSorted((a, b) => Number(a.revoked) - Number(b.revoked))}
              id={({ id }) => id}
              empty={null}
              columns={[
                [
                  "Name",
                  ({ id, name }) => (
                    <span class="entry">
                      <b class="clip">{name || "Unnamed"}</b>
                      {id === me.key_id && <small>yours</small>}
                    </span>
                  ),
                  "wide",
                ],
                ["Id", ({ id }) => <span class="mono muted">{shortId(id)}</span>],
                [
                  "Team",
                  (key) => <span class="clip">{teams.data?.find(({ id }) => id === key.team_id)?.name}</span>,
                ],
                [
                  "Role",
                  (key) => (
                    <Badge
                      text={key.revoked ? "revoked" : key.admin ? "admin" : "ordinary"}
                      tone={key.admin && !key.revoked ? "warn" : undefined}
                    />
                  ),
                ],
                ["Created", (key) => <When time={key.created_at} />, "number"],
                [
                  "",
                  (key) =>
                    !key.revoked && (
                      <Button label="Revoke" icon="trash" look="bare" onClick={() => revoke(key)} />
                    ),
                  "actions",
                ],
              ]}
            />
          )}
        </Await>
      </Card>
      <Card
        title="Teams"
        aside={<Button label="New team" icon="plus" onClick={() => openDialog(<EditTeam />)} />}
      >
        <Await loaded={teams}>
          {(rows) => (
            <Table
              rows={rows}
              id={({ id }) => id}
              empty={null}
              columns={[
                ["Name", ({ name }) => <b class="clip">{name}</b>, "wide"],
                [
                  "Sandboxes",
                  ({ max_sandboxes: most }) => (most === null ? unlimited : count(most)),
                  "number",
                ],
                [
                  "Requests",
                  ({ requests_per_second: most }) => (most === null ? unlimited : rate(most)),
                  "number",
                ],
                [
                  "",
                  (team) => (
                    <Button
                      label="Change the quotas"
                      icon="edit"
                      look="bare"
                      onClick={() => openDialog(<EditTeam team={team} />)}
                    />
                  ),
                  "actions",
                ],
              ]}
            />
          )}
        </Await>
      </Card>
    </Page>
  );
}
