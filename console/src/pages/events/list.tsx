import type { VNode } from "preact";
import { query } from "../../api/client";
import type { SandboxEvent } from "../../api/types";
import { shortId } from "../../lib/format";
import { useLoad } from "../../lib/load";
import { Card, Chips, When } from "../../ui/layout";
import { Await, Empty } from "../../ui/states";
import { PAGE, Table, useOffsetPages } from "../../ui/table";

const details = ({ data }: SandboxEvent): string[] =>
  Object.entries(data).flatMap(([name, value]) => (value === null ? [] : [`${name}=${String(value)}`]));

export function EventList({ filter }: { filter?: Record<string, string> }): VNode {
  const [offset, pager] = useOffsetPages(query({ ...filter }));
  const loaded = useLoad<SandboxEvent[]>(`/events${query({ ...filter, offset, limit: PAGE })}`, 5000);
  return (
    <Card title="Events">
      <Await loaded={loaded}>
        {(events) => [
          <Table
            rows={events}
            id={({ id }) => id}
            empty={<Empty icon="bell" title="Nothing has happened in 30 days" />}
            columns={[
              ["When", ({ at }) => <When time={at} />],
              !filter && ["Sandbox", (it) => <b class="clip">{it.tenant ?? shortId(it.sandbox_id)}</b>],
              ["Type", ({ type }) => <span class="mono">{type}</span>],
              ["Details", (event) => <Chips texts={details(event)} />, "wide"],
            ]}
          />,
          pager(events),
        ]}
      </Await>
    </Card>
  );
}
