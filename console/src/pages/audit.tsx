import type { VNode } from "preact";
import { query } from "../api/client";
import type { AuditEntry, Identity, Key, Team } from "../api/types";
import { useCell } from "../lib/cell";
import { shortId } from "../lib/format";
import { useLoad, useSettled } from "../lib/load";
import { route, setSearch } from "../lib/router";
import { Search } from "../ui/fields";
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

export function Audit({ me }: { me: Identity }): VNode {
  const { search } = useCell(route);
  const [typed, team] = [search.get("target") ?? "", search.get("team") ?? me.team_id];
  const filter = { target: useSettled(typed.trim()), team_id: team };
  const [before, pager] = useLogPages(query(filter));
  const loaded = useLoad<AuditEntry[]>(`/audit${query({ ...filter, before, limit: PAGE })}`, 5000);
  const keys = useLoad<Key[]>(me.admin ? KEYS : null).data ?? [{ id: me.key_id, name: me.key_name }];
  const teams = useLoad<Team[]>(me.admin ? TEAMS : null).data ?? [];
  const teamSelect = teams.length > 1 && (
    <select
      aria-label="Team"
      value={team}
      onChange={(event) => setSearch({ team: event.currentTarget.value })}
    >
      {teams.map(({ id, name }) => (
        <option value={id}>{name}</option>
      ))}
    </select>
  );
  const empty = (
    <Empty icon="list" title="No calls are recorded">
      {typed && "The search takes a whole id, key or name."}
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
        aside={teamSelect}
      >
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
                  ({ actor }) => (
                    <span class="clip" title={actor}>
                      {keys.find(({ id }) => id === actor)?.name || shortId(actor)}
                    </span>
                  ),
                ],
                ACTION,
                [
                  "Target",
                  ({ target }) =>
                    target && (
                      <a class="name mono clip" href={`#/audit${query({ target, team })}`}>
                        {target}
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
