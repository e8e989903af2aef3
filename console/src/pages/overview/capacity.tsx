import type { VNode } from "preact";
import type { Census, Found, Overview } from "../../api/types";
import { bytes, count, percent } from "../../lib/format";
import { useLoad } from "../../lib/load";
import { Chart, type Share, Shares } from "../../ui/chart";
import { Card } from "../../ui/layout";
import { Table } from "../../ui/table";
import { Depth, ResizeButton } from "../templates/pool";
import { HIGH_MEMORY, hitRate, isBehind } from "./verdict";

const MOST_POOLS = 8;

export function Pools({ data: { pools, points, seconds } }: { data: Overview }): VNode {
  const urgency = (pool: Overview["pools"][number]): number =>
    pool.error ? 1e9 : pool.warm + pool.cold + pool.target;
  const shown = pools
    .filter(urgency)
    .sort((a, b) => urgency(b) - urgency(a))
    .slice(0, MOST_POOLS);
  return (
    <Card title="Pools" aside={<a href="#/templates">All templates</a>}>
      <Chart
        label="Pool depth over time"
        times={points.map((point) => point.at_ms)}
        spanMs={seconds * 1000}
        format={count}
        lines={[
          { label: "ready", colour: "warm", look: "filled", values: points.map((point) => point.ready) },
          { label: "target", colour: "muted", look: "dashed", values: points.map((point) => point.target) },
          { label: "cold starts", colour: "cold", values: points.map((point) => point.cold) },
        ]}
      />
      <Table
        rows={shown.sort((a, b) => a.template.localeCompare(b.template))}
        id={(pool) => pool.template}
        empty={<p class="muted pad">No template keeps sandboxes waiting.</p>}
        columns={[
          ["Template", (pool) => <b class="clip">{pool.template}</b>],
          ["Ready", (pool) => <Depth pool={pool} />, "wide"],
          ["Claims", (pool) => count(pool.warm + pool.cold), "number"],
          [
            "Hit rate",
            (pool) => <span class={isBehind(pool) ? "warn" : ""}>{percent(hitRate(pool))}</span>,
            "number",
          ],
          ["", (pool) => <ResizeButton pool={pool} />, "actions"],
        ]}
      />
    </Card>
  );
}

function Split({ title, shares }: { title: VNode; shares: Share[] }): VNode {
  return (
    <div class="measure">
      {title}
      <b>{count(shares.reduce((sum, { value }) => sum + value, 0))}</b>
      <Shares shares={shares.filter(({ value }) => value)} format={count} />
    </div>
  );
}

const lasting = ({ active, pausing, resuming, paused }: Census): Share[] => [
  { label: "active", colour: "active", value: active },
  { label: "pausing or waking", colour: "resume", value: pausing + resuming },
  { label: "paused", colour: "paused", value: paused },
];

/** It asks what the list that it leads to asks, so that the two agree. */
function Listed({ title, tenants }: { title: string; tenants: boolean }): VNode | null {
  const found = useLoad<Found>(`/console/sandboxes?limit=1&tenants=${tenants}`, 5000).data;
  const link = <a href={tenants ? "#/tenants" : "#/sandboxes"}>{title}</a>;
  return found ? <Split title={link} shares={lasting(found.states)} /> : null;
}

/** `onHost` is what only an admin may see. */
export function States({ onHost }: { onHost?: Overview["sandboxes"] }): VNode {
  const all = onHost && [
    { label: "warm", colour: "warm", value: onHost.warm },
    { label: "one-shot", colour: "cold", value: onHost.ephemeral },
    ...lasting(onHost),
  ];
  return (
    <Card>
      <Listed title="Your tenants" tenants />
      <Listed title="Your sandboxes" tenants={false} />
      {all && <Split title={<h2>All on this host</h2>} shares={all} />}
    </Card>
  );
}

export function Memory({ memory }: { memory: Overview["memory"] }): VNode {
  const { used, budget, promised, host_total: total, host_available: available } = memory;
  const shares = [
    { label: "sandboxes", colour: used > budget * HIGH_MEMORY ? "bad" : "warm", value: used },
    { label: "the rest", colour: "paused", value: Math.max(0, total - available - used) },
  ];
  return (
    <Card>
      <div class="measure">
        <h2>Host memory</h2>
        <b>
          {bytes(available)} <small>free of {bytes(total)}</small>
        </b>
        <Shares shares={shares} whole={total} format={bytes} />
        <small>
          Of the {bytes(budget)} budget, {percent(used / budget)} is used and {percent(promised / budget)}{" "}
          promised.
        </small>
      </div>
    </Card>
  );
}
