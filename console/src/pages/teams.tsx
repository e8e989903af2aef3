import type { VNode } from "preact";
import { call, path } from "../api/client";
import type { Identity, Team } from "../api/types";
import { count, mebibytes, rate } from "../lib/format";
import type { Loaded } from "../lib/load";
import { Button } from "../ui/button";
import { type Fields, FormDialog, confirmFirst, openDialog } from "../ui/dialog";
import { Field, numberOrNull } from "../ui/fields";
import { Card } from "../ui/layout";
import { Await } from "../ui/states";
import { type Column, Table } from "../ui/table";

/** Each has its field, its column's heading, its input's label, and how it is shown. */
const QUOTAS = [
  ["max_sandboxes", "Sandboxes", "Sandboxes", count],
  ["requests_per_second", "Requests", "Requests a second", rate],
  ["max_memory_mib", "Memory", "Memory (MiB)", mebibytes],
  ["max_disk_mib", "Disk", "Disk (MiB)", mebibytes],
] as const;

function EditTeam({ team }: { team?: Team }): VNode {
  const act = (fields: Fields): Promise<void> => {
    const quotas = Object.fromEntries(QUOTAS.map(([name]) => [name, numberOrNull(fields(name))]));
    const body = { name: fields("name"), ...quotas };
    return team ? call("PATCH", path`/teams/${team.id}`, body) : call("POST", "/teams", body);
  };
  return (
    <FormDialog title={team ? `The ${team.name} team` : "New team"} verb="Save" act={act}>
      <Field label="Name">
        <input name="name" maxLength={64} defaultValue={team?.name} required />
      </Field>
      <div class="pair">
        {QUOTAS.map(([name, , label]) => (
          <Field label={label}>
            <input
              name={name}
              type="number"
              step="any"
              placeholder="No limit"
              defaultValue={String(team?.[name] ?? "")}
            />
          </Field>
        ))}
      </div>
    </FormDialog>
  );
}

export function Teams({ me, loaded }: { me: Identity; loaded: Loaded<Team[]> }): VNode {
  const remove = ({ id, name }: Team): void =>
    confirmFirst(
      "Delete",
      name,
      "Its keys are revoked, and its secrets and webhooks go. It must have no sandbox, workspace, snapshot or template.",
      () => call("DELETE", path`/teams/${id}`),
    );
  const actions = (team: Team): VNode => (
    <>
      <Button
        label="Change the name or quotas"
        icon="edit"
        look="bare"
        onClick={() => openDialog(<EditTeam team={team} />)}
      />
      <Button
        label="Delete"
        icon="trash"
        look="bare"
        disabled={["default", me.team_id].includes(team.id)}
        onClick={() => remove(team)}
      />
    </>
  );
  const quotas = QUOTAS.map(([name, heading, , show]): Column<Team> => [
    heading,
    ({ [name]: most }) => (most === null ? <span class="muted">no limit</span> : show(most)),
    "number",
  ]);
  return (
    <Card
      title="Teams"
      aside={<Button label="New team" icon="plus" onClick={() => openDialog(<EditTeam />)} />}
    >
      <Await loaded={loaded}>
        {(rows) => (
          <Table
            rows={rows}
            id={({ id }) => id}
            empty={null}
            columns={[
              ["Name", ({ name }) => <b class="clip">{name}</b>, "wide"],
              ...quotas,
              ["", actions, "actions"],
            ]}
          />
        )}
      </Await>
    </Card>
  );
}
