import type { VNode } from "preact";
import { call, path } from "../api/client";
import type { Host } from "../api/types";
import { bytes, count, duration, plural } from "../lib/format";
import { useLoad } from "../lib/load";
import { Button } from "../ui/button";
import { FormDialog, confirmFirst, openDialog } from "../ui/dialog";
import { Badge, Card, Page } from "../ui/layout";
import { Await, Notice, type Tone } from "../ui/states";
import { Table } from "../ui/table";
import { HIGH_MEMORY } from "./overview/verdict";

const TONES: Record<Host["status"], Tone> = {
  up: "good",
  draining: "warn",
  drained: "plain",
  stopped: "plain",
  down: "bad",
};

const apiOf = ({ name }: Host): string => path`/hosts/${name}`;

const isRunning = ({ status }: Host): boolean => status !== "stopped" && status !== "down";

function Drain({ host, isLast }: { host: Host; isLast: boolean }): VNode {
  return (
    <FormDialog title={`Drain ${host.name}?`} verb="Drain" act={() => call("POST", `${apiOf(host)}/drain`)}>
      <p class="muted">
        It takes no new sandboxes, and its own move to other hosts with their{" "}
        {host.backend === "namespace" ? "files but not their processes" : "files and processes"}. Running
        calls get time to finish.
      </p>
      {isLast && <Notice tone="warn">No other host is up, so its sandboxes have nowhere to wake.</Notice>}
    </FormDialog>
  );
}

function Action({ host, hosts }: { host: Host; hosts: Host[] }): VNode | null {
  switch (host.status) {
    case "up": {
      const isLast = hosts.every((other) => other === host || other.status !== "up");
      return <Button label="Drain" onClick={() => openDialog(<Drain host={host} isLast={isLast} />)} />;
    }
    case "draining":
    case "drained":
      return <Button label="Undrain" onClick={() => call("DELETE", `${apiOf(host)}/drain`)} />;
    case "down": {
      const loss = "Its sandboxes start on other hosts from their last upload, without later changes.";
      const remove = (): void => confirmFirst("Remove", host.name, loss, () => call("DELETE", apiOf(host)));
      return <Button label="Remove" look="danger" onClick={remove} />;
    }
    case "stopped":
      return null;
  }
}

function Name({ host: { name, address, is_lead: isLead, is_self: isSelf } }: { host: Host }): VNode {
  return (
    <span class="chips">
      <b class="clip" title={name}>
        {name}
      </b>
      {isLead && <code title="It changes keys, secrets and templates for all">lead</code>}
      {isSelf && <code title="It answered this page">this host</code>}
      <small class="clip mono">{address}</small>
    </span>
  );
}

function Load({ host }: { host: Host }): VNode {
  const { memory_used: used, memory_budget: budget } = host;
  if (!isRunning(host)) return <span class="muted">last seen {duration(host.seen_ms_ago)} ago</span>;
  const share = budget ? Math.min(1, used / budget) : 0;
  return (
    <div class="load">
      <div class="bar">
        <i
          style={{ width: `${100 * share}%`, background: `var(--${share > HIGH_MEMORY ? "bad" : "warm"})` }}
        />
      </div>
      {bytes(used)} of {bytes(budget)}
    </div>
  );
}

function summary(hosts: Host[]): string {
  if (hosts.length === 1) return "One host. Any other that has the same database and bucket joins it.";
  const up = hosts.filter((host) => host.status === "up").length;
  const sandboxes = hosts.reduce((sum, host) => sum + host.sandboxes, 0);
  return `${count(up)} of ${count(hosts.length)} up, with ${plural(sandboxes, "sandbox", "sandboxes")} in all.`;
}

export function Hosts(): VNode {
  const loaded = useLoad<Host[]>("/hosts", 2000);
  return (
    <Page title="Hosts" about={loaded.data && summary(loaded.data)}>
      <Card>
        <Await loaded={loaded}>
          {(hosts) => (
            <Table
              rows={[...hosts].sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }))}
              id={(host) => host.id}
              empty={null}
              columns={[
                ["Host", (host) => <Name host={host} />, "wide"],
                ["Status", (host) => <Badge text={host.status} tone={TONES[host.status]} />],
                ["Runs", (host) => <span class="muted">{`${host.version}, ${host.backend}`}</span>],
                ["Sandboxes", (host) => count(host.sandboxes), "number"],
                ["Warm", (host) => count(isRunning(host) ? host.warm : 0), "number"],
                ["Memory", (host) => <Load host={host} />],
                // A single host refuses a drain, but the last of a cluster may have one to undo.
                hosts.some((host) => hosts.length > 1 || host.status !== "up") && [
                  "",
                  (host) => <Action host={host} hosts={hosts} />,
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
