import type { VNode } from "preact";
import type { AuditEntry, Found, Identity } from "../../api/types";
import { useLoad } from "../../lib/load";
import { go } from "../../lib/router";
import { Button } from "../../ui/button";
import { Card, Page, When } from "../../ui/layout";
import { Await, Empty } from "../../ui/states";
import { Table } from "../../ui/table";
import { ACTION, OUTCOME } from "../audit";
import { SandboxLink, State } from "../sandboxes/actions";
import { openTerminal } from "../sandboxes/create";
import { States } from "./capacity";

/** For an ordinary key, which may see nothing of the host or of other teams. */
export function TeamOverview({ me }: { me: Identity }): VNode {
  const sandboxes = useLoad<Found>("/console/sandboxes?limit=10", 3000);
  const calls = useLoad<AuditEntry[]>("/audit?limit=6", 5000);
  const actions = (
    <>
      <Button label="Run some code" icon="play" onClick={() => go("#/playground")} />
      <Button label="Open a terminal" icon="terminal" look="primary" onClick={openTerminal} />
    </>
  );
  return (
    <Page
      title="Overview"
      about={`The ${me.team_name} team. An admin key also shows the pools and the host.`}
      actions={actions}
    >
      <Await loaded={sandboxes}>
        {(found) => (
          <div class="columns top">
            <Card title="Newest sandboxes" aside={<a href="#/sandboxes">All sandboxes</a>}>
              <Table
                rows={found.sandboxes}
                id={(sandbox) => sandbox.id}
                empty={
                  <Empty icon="box" title="No sandboxes yet">
                    Open a terminal, and you are inside one.
                  </Empty>
                }
                columns={[
                  ["Name", (sandbox) => <SandboxLink sandbox={sandbox} />, "wide"],
                  ["State", (sandbox) => <State sandbox={sandbox} />],
                  ["Created", (sandbox) => <When time={sandbox.created_at} />, "number"],
                ]}
              />
            </Card>
            <div class="stack">
              <States />
              <Card title="Latest calls" aside={<a href="#/audit">Audit log</a>}>
                <Await loaded={calls}>
                  {(rows) => (
                    <Table
                      rows={rows}
                      id={(row) => row.id}
                      empty={null}
                      columns={[ACTION, OUTCOME, ["When", (row) => <When time={row.at} />, "number"]]}
                    />
                  )}
                </Await>
              </Card>
            </div>
          </div>
        )}
      </Await>
    </Page>
  );
}
