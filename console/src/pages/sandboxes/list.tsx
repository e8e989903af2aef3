import type { VNode } from "preact";
import { query } from "../../api/client";
import type { Found } from "../../api/types";
import { useCell } from "../../lib/cell";
import { count, shortId } from "../../lib/format";
import { useLoad, useSettled } from "../../lib/load";
import { route, setSearch } from "../../lib/router";
import { Button } from "../../ui/button";
import { openDialog } from "../../ui/dialog";
import { Choice, Search } from "../../ui/fields";
import { Card, Chips, Page, When } from "../../ui/layout";
import { Await, Empty } from "../../ui/states";
import { PAGE, Pager, Table } from "../../ui/table";
import { Actions, SandboxLink, State } from "./actions";
import { NewSandbox, NewTenant, openTerminal } from "./create";

export const metadataOf = (metadata: Record<string, string>): string[] =>
  Object.entries(metadata).map((pair) => pair.join("="));

function List({ tenants, empty }: { tenants: boolean; empty: VNode }): VNode {
  const { search } = useCell(route);
  const [q, status, offset] = [
    search.get("q") ?? "",
    search.get("status") ?? "",
    Number(search.get("offset")),
  ];
  const loaded = useLoad<Found>(
    `/console/sandboxes${query({ q: useSettled(q), status, offset, tenants, limit: PAGE })}`,
    3000,
  );
  const states = loaded.data?.states;
  const caption = (text: string, found?: number): VNode => (
    <>
      {text} <small>{found !== undefined && count(found)}</small>
    </>
  );
  const options = [
    ["", caption("All", states && Object.values(states).reduce((sum, found) => sum + found))],
    ["active", caption("Active", states?.active)],
    ["paused", caption("Paused", states?.paused)],
  ] as const;
  const unmatched = (
    <Empty
      icon="search"
      title="Nothing matches"
      action={<Button label="Show all" onClick={() => setSearch({ q: "", status: "", offset: 0 })} />}
    >
      Words match names, keys, ids, templates and metadata values. <code>key=value</code> matches metadata
      exactly.
    </Empty>
  );
  return (
    <Card
      title={
        <Search
          hint="Name, id, or metadata as key=value"
          value={q}
          onChange={(q) => setSearch({ q, offset: 0 })}
        />
      }
      aside={
        <Choice
          label="State"
          options={options}
          value={status}
          onChange={(status) => setSearch({ status, offset: 0 })}
        />
      }
    >
      <Await loaded={loaded}>
        {({ sandboxes, total }) => (
          <>
            <Table
              rows={sandboxes}
              id={(sandbox) => sandbox.id}
              empty={q || status || offset ? unmatched : empty}
              columns={[
                [tenants ? "Key" : "Name", (sandbox) => <SandboxLink sandbox={sandbox} />],
                ["State", (sandbox) => <State sandbox={sandbox} />],
                ["Id", (sandbox) => <span class="mono muted">{shortId(sandbox.id)}</span>],
                ["Template", (sandbox) => sandbox.template],
                ["Metadata", (sandbox) => <Chips texts={metadataOf(sandbox.metadata)} most={3} />, "wide"],
                ["Created", (sandbox) => <When time={sandbox.created_at} />, "number"],
                ["", (sandbox) => <Actions sandbox={sandbox} look="bare" />, "actions"],
              ]}
            />
            <Pager offset={offset} total={total} onChange={(offset) => setSearch({ offset })} />
          </>
        )}
      </Await>
    </Card>
  );
}

export function Sandboxes(): VNode {
  const empty = (
    <Empty
      icon="box"
      title="No sandboxes yet"
      action={<Button label="Open a terminal" icon="terminal" onClick={openTerminal} />}
    >
      A sandbox keeps its files and processes, pauses when it is idle, and wakes on its next call.
    </Empty>
  );
  const add = (
    <Button label="New sandbox" icon="plus" look="primary" onClick={() => openDialog(<NewSandbox />)} />
  );
  return (
    <Page
      title="Sandboxes"
      about="Your team’s lasting sandboxes, tenants included, newest first."
      actions={add}
    >
      <List tenants={false} empty={empty} />
    </Page>
  );
}

export function Tenants(): VNode {
  const empty = (
    <Empty icon="people" title="No tenants yet">
      The first call to <code>POST /tenants/KEY/exec</code> makes one. Later calls find it, and wake it if it
      has paused.
    </Empty>
  );
  const add = (
    <Button label="New tenant" icon="plus" look="primary" onClick={() => openDialog(<NewTenant />)} />
  );
  return (
    <Page title="Tenants" about="One sandbox for each key of your choosing." actions={add}>
      <List tenants empty={empty} />
    </Page>
  );
}
