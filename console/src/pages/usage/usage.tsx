import type { VNode } from "preact";
import { query } from "../../api/client";
import { download } from "../../api/transfer";
import type { UsageRow } from "../../api/types";
import { useCell } from "../../lib/cell";
import { useLoad } from "../../lib/load";
import { route, setSearch } from "../../lib/router";
import { Button } from "../../ui/button";
import { Choice } from "../../ui/fields";
import { Card, Page } from "../../ui/layout";
import { Await, Empty } from "../../ui/states";
import { type Column, PAGE, Table, useOffsetPages } from "../../ui/table";
import { Daily } from "./daily";
import { MEASURES } from "./measures";

const GROUPS = [
  ["tenant", "Tenants"],
  ["sandbox", "Sandboxes"],
  ["template", "Templates"],
] as const;

const nameOf = (row: UsageRow): string => row.template ?? row.sandbox_id ?? row.tenant ?? "All others";

export function Usage(): VNode {
  const { search } = useCell(route);
  const filter = { group_by: search.get("by") ?? "tenant", from: search.get("from"), to: search.get("to") };
  const [offset, pager] = useOffsetPages(query(filter));
  const loaded = useLoad<UsageRow[]>(`/usage${query({ ...filter, offset, limit: PAGE })}`, 30_000);
  const save = (): Promise<void> => download(`/usage${query({ ...filter, format: "csv" })}`, "usage.csv");
  const date = (name: "from" | "to", label: string): VNode => (
    <label class="row muted">
      {label}
      <input
        type="date"
        value={filter[name] ?? ""}
        onChange={(event) => setSearch({ [name]: event.currentTarget.value })}
      />
    </label>
  );
  const sums = Object.entries(MEASURES).map(([name, { of, format }]): Column<UsageRow> => [
    name,
    (row) => format(of(row)),
    "number",
  ]);
  return (
    <Page
      title="Usage"
      about="What your team’s sandboxes used, deleted ones too. The default is the last 31 days."
      actions={<Button label="Download CSV" icon="download" onClick={save} />}
    >
      <Daily filter={{}} />
      <Card
        title={
          <Choice
            label="Group"
            options={GROUPS}
            value={filter.group_by}
            onChange={(by) => setSearch({ by })}
          />
        }
        aside={[date("from", "From"), date("to", "Before")]}
      >
        <Await loaded={loaded}>
          {(rows) => [
            <Table
              rows={rows}
              id={nameOf}
              empty={<Empty icon="bars" title="Nothing was used in this time" />}
              columns={[["Name", (row) => <b class="clip">{nameOf(row)}</b>, "wide"], ...sums]}
            />,
            pager(rows),
          ]}
        </Await>
      </Card>
    </Page>
  );
}
