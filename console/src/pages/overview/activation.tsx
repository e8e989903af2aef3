import type { VNode } from "preact";
import { type Overview, SOURCES } from "../../api/types";
import { count, duration } from "../../lib/format";
import { setSearch } from "../../lib/router";
import { Chart, Dot } from "../../ui/chart";
import { Choice } from "../../ui/fields";
import { Card } from "../../ui/layout";
import { Table } from "../../ui/table";

const CHOICES = [["", "all"] as const, ...SOURCES.map((source) => [source, source] as const)];
const LABELLED = [0.1, 1, 10, 250, 5000];
const MEANINGS = {
  warm: "From the pool",
  cold: "Started for the request",
  resume: "Woken",
  active: "Already running",
};

export function Latency({ data: { points, seconds }, source }: { data: Overview; source: string }): VNode {
  const lines = (["p50", "p90", "p99"] as const).map((name) => ({
    label: name,
    colour: name,
    values: points.map((point) => point[`${name}_ms`]),
  }));
  return (
    <Card
      title="Request to ready sandbox"
      aside={
        <Choice
          label="Source"
          options={CHOICES}
          value={source}
          onChange={(source) => setSearch({ source })}
        />
      }
    >
      <Chart
        label="Activation percentiles over time"
        times={points.map((point) => point.at_ms)}
        spanMs={seconds * 1000}
        lines={lines}
        format={duration}
        isLog
      />
    </Card>
  );
}

/** Each source is scaled to its own tallest bar, so that a rare one still shows its shape. */
function Histogram({
  bounds,
  buckets,
  colour,
}: {
  bounds: number[];
  buckets: number[];
  colour: string;
}): VNode {
  const most = Math.max(1, ...buckets);
  const range = (at: number): string =>
    at < bounds.length ? `up to ${duration(bounds[at])}` : `over ${duration(bounds.at(-1))}`;
  return (
    <div class="histogram">
      {buckets.map((found, at) => (
        <span title={`${count(found)} ${range(at)}`}>
          {found > 0 && <i style={{ height: `${(100 * found) / most}%`, background: `var(--${colour})` }} />}
        </span>
      ))}
    </div>
  );
}

export function Sources({ data: { sources, bounds_ms: bounds } }: { data: Overview }): VNode {
  const scale = (
    <div class="scale">
      {[...bounds, 0].map((bound) => (
        <span>{LABELLED.includes(bound) ? <small>{duration(bound)}</small> : null}</span>
      ))}
    </div>
  );
  return (
    <Card title="Activations by source">
      <div class="sources">
        <Table
          rows={sources}
          id={(row) => row.source}
          empty={null}
          columns={[
            [
              "Source",
              ({ source }) => (
                <span title={MEANINGS[source]}>
                  <Dot colour={source} />
                  {source}
                </span>
              ),
            ],
            [
              scale,
              ({ source, buckets }) => <Histogram bounds={bounds} buckets={buckets} colour={source} />,
              "wide",
            ],
            ["Count", (row) => count(row.count), "number"],
            ["p50", (row) => duration(row.p50_ms), "number"],
            ["p99", (row) => duration(row.p99_ms), "number"],
          ]}
        />
      </div>
    </Card>
  );
}
