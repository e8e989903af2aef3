import type { VNode } from "preact";
import { query } from "../api/client";
import type { AuditEntry, Identity, Key, Team } from "../api/types";
import { useCell } from "../lib/cell";
import { shortId } from "../lib/format";
import { useLoad, useSettled } from "../lib/load";
import { route, setSearch } from "../lib/router";
import { Field, Search } from "../ui/fields";
import { Badge, Card, Page } from "../ui/layout";
import { Await, Empty } from "../ui/states";
import { type Column, PAGE, Table, useLogPages } from "../ui/table";
import { KEYS, TEAMS } from "./keys";

export const ACTION: Column<AuditEntry> = [
  "Call",
  ({ action }) => <span class="mono clip">{action}</span>,
  "wide",
];

export const OUTCOME: Column<AuditEntry> = [
  "Status",
  ({ status }) => (
    <Badge text={String(status)} tone={status < 400 ? "good" : status < 500 ? "warn" : "bad"} />
  ),
];

const EVERY_TEAM = "*";

/** The browser's input has no zone, and means the user's own. */
const instant = (local: string): string => (Date.parse(local) ? new Date(local).toISOString() : "");

function Select({
  label,
  name,
  options,
}: {
  label: string;
  name: string;
  options: [string, string][];
}): VNode {
  const value = useCell(route).search.get(name) ?? "";
  return (
    <Field label={label}>
      <select value={value} onChange={(event) => setSearch({ [name]: event.currentTarget.value })}>
        {options.map(([value, caption]) => (
          <option value={value}>{caption}</option>
        ))}
      </select>
    </Field>
  );
}

/** Gives the properties of an input whose value is kept in the address. */
const bound = (name: string): { value: string; onInput: (event: Event) => void } => ({
  value: route.value.search.get(name) ?? "",
  onInput: (event) => setSearch({ [name]: (event.target as HTMLInputElement).value }),
});

function Filters({ me, teams }: { me: Identity; teams: Team[] }): VNode {
  const keys = useLoad<Key[]>(me.admin ? KEYS : null).data ?? [{ id: me.key_id, name: me.key_name }];
  const named = (all: { id: string; name: string }[]): [string, string][] =>
    all.map(({ id, name }) => [id, name || shortId(id)]);
  const others = named(teams.filter(({ id }) => id !== me.team_id));
  return (
    <div class="filters">
      <Field label="Call contains">
        <input type="text" {...bound("action")} />
      </Field>
      <Select
        label="By"
        name="actor"
        options={[["", "Anyone"], ["gateway", "The gateway"], ["token", "An access token"], ...named(keys)]}
      />
      <Field label="From">
        <input type="datetime-local" {...bound("since")} />
      </Field>
      <Field label="Until">
        <input type="datetime-local" {...bound("until")} />
      </Field>
      {me.admin && (
        <Select
          label="Team"
          name="team"
          options={[["", me.team_name], [EVERY_TEAM, "All teams"], ...others]}
        />
      )}
    </div>
  );
}

export function Audit({ me }: { me: Identity }): VNode {
  const { search } = useCell(route);
  const given = (name: string): string => search.get(name) ?? "";
  const [typed, team] = [given("target"), given("team")];
  const filter = {
    target: useSettled(typed.trim()),
    action: useSettled(given("action").trim()),
    actor: given("actor"),
    since: instant(given("since")),
    until: instant(given("until")),
    team_id: team,
  };
  const [before, pager] = useLogPages(query(filter));
  const loaded = useLoad<AuditEntry[]>(`/audit${query({ ...filter, before, limit: PAGE })}`, 5000);
  const teams = useLoad<Team[]>(me.admin ? TEAMS : null).data ?? [];
  const teamOf = ({ team_id: id }: AuditEntry): string =>
    teams.find((team) => team.id === id)?.name ?? shortId(id);
  const empty = (
    <Empty icon="list" title="No calls are recorded">
      {typed &&
        "The search takes a whole key or name, or 8 or more characters that a sandbox’s id starts with."}
    </Empty>
  );
  return (
    <Page
      title="Audit log"
      about="Every authenticated call but status reads. It holds no code, paths or contents."
    >
      <Card
        title={
          <Search
            hint="The id, key or name that was acted on"
            value={typed}
            onChange={(target) => setSearch({ target })}
          />
        }
      >
        <Filters me={me} teams={teams} />
        <Await loaded={loaded}>
          {(entries) => [
            <Table
              rows={entries}
              id={({ id }) => id}
              empty={empty}
              columns={[
                [
                  "When",
                  ({ at }) => (
                    <time class="muted" dateTime={at}>
                      {new Date(at).toLocaleString("sv")}
                    </time>
                  ),
                ],
                [
                  "By",
                  ({ actor, actor_name: name }) => (
                    <span class="clip" title={actor}>
                      {name || shortId(actor)}
                    </span>
                  ),
                ],
                team === EVERY_TEAM && ["Team", (entry) => <span class="clip">{teamOf(entry)}</span>],
                ACTION,
                [
                  "Target",
                  ({ target, sandbox_name: name }) =>
                    target && (
                      <a class="name mono clip" href={`#/audit${query({ target, team })}`} title={target}>
                        {name ?? target}
                      </a>
                    ),
                ],
                OUTCOME,
              ]}
            />,
            pager(entries),
          ]}
        </Await>
      </Card>
    </Page>
  );
}
