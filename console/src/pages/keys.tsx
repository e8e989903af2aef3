import type { VNode } from "preact";
import { call, path } from "../api/client";
import type { Identity, Key, Team } from "../api/types";
import { shortId } from "../lib/format";
import { useLoad } from "../lib/load";
import { Button } from "../ui/button";
import { type Fields, FormDialog, confirmFirst, openDialog } from "../ui/dialog";
import { Field } from "../ui/fields";
import { Issued } from "../ui/issued";
import { Badge, Card, Page, When } from "../ui/layout";
import { Await } from "../ui/states";
import { Table } from "../ui/table";
import { Teams } from "./teams";

export const [KEYS, TEAMS] = ["/keys?limit=1000", "/teams?limit=1000"];

function NewKey({ me, teams }: { me: Identity; teams: Team[] }): VNode {
  const act = async (fields: Fields): Promise<void> => {
    const request = { name: fields("name"), team_id: fields("team"), admin: fields("role") === "admin" };
    const { key } = await call<{ key: string }>("POST", "/keys", request);
    openDialog(<Issued why="Only its hash is kept, so it cannot be shown again." secret={key} />);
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

export function Keys({ me }: { me: Identity }): VNode {
  const [keys, teams] = [useLoad<Key[]>(KEYS), useLoad<Team[]>(TEAMS)];
  const revoke = ({ id, name }: Key): void => {
    const loss =
      id === me.key_id
        ? "You signed in with this key, so you will be signed out."
        : "It stops working at once, and so do its sign-ins.";
    confirmFirst("Revoke", name || shortId(id), loss, () => call("DELETE", path`/keys/${id}`));
  };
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
      <Teams me={me} loaded={teams} />
    </Page>
  );
}
