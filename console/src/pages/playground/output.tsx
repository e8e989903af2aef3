import type { VNode } from "preact";
import type { Activation, Finished } from "../../api/types";
import { bytes, duration, ending } from "../../lib/format";
import { Shares } from "../../ui/chart";
import { Badge, Card } from "../../ui/layout";
import { Log } from "../../ui/log";
import { Empty, Notice } from "../../ui/states";
import type { Run } from "./run";

function story({ source, woken_from: place, prestarted }: Activation): string {
  const sandbox = {
    warm: "A sandbox was waiting in the pool",
    cold: "The pool was empty, so a sandbox was started",
    resume: `The sandbox was woken from ${place}`,
    active: "The sandbox was already running",
  }[source];
  return `${sandbox}${prestarted ? ", and its interpreter had already started" : ""}.`;
}

function cost({ usage, compile }: Finished): string {
  const used =
    usage &&
    `It used ${duration(usage.cpu_ms)} of CPU, and ${bytes(usage.peak_memory_kib * 1024)} of memory at its peak.`;
  const built =
    compile &&
    (compile.cached ? "Its build was cached." : `Its build took ${duration(compile.usage?.wall_ms)}.`);
  return [used, built].filter(Boolean).join(" ");
}

function outcome({ compile, timed_out, limit_hit, signal, exit_code }: Finished): string {
  if (compile?.exit_code) return "did not compile";
  if (timed_out) return "timed out";
  if (limit_hit === "memory_mib") return "out of memory";
  return ending(exit_code, signal);
}

function Timing({
  run: { firstOutputMs, totalMs = 0, end },
  activation,
}: {
  run: Run;
  activation: Activation;
}): VNode {
  const first = Math.max(activation.ms, firstOutputMs ?? 0);
  const shares = [
    { label: `sandbox (${activation.source})`, colour: activation.source, value: activation.ms },
    ...(firstOutputMs ? [{ label: "to first output", colour: "p50", value: first - activation.ms }] : []),
    { label: "to exit", colour: "paused", value: Math.max(0, totalMs - first) },
  ];
  return (
    <footer class="measure">
      <h2>Where the time went</h2>
      <b>{duration(totalMs)}</b>
      <Shares shares={shares} format={duration} />
      <small>{story(activation)} The gateway timed that; the rest is timed here, network included.</small>
      {end && <small>{cost(end)}</small>}
    </footer>
  );
}

function Outcome({ run: { end, isRunning } }: { run: Run }): VNode | null {
  if (!end) return isRunning ? <Badge text="running" tone="warn" /> : null;
  return <Badge text={outcome(end)} tone={end.exit_code ? "bad" : "good"} />;
}

export function Output({ run }: { run?: Run }): VNode {
  return (
    <Card title="Output" aside={run && <Outcome run={run} />}>
      {run?.error && <Notice tone="bad">{run.error}</Notice>}
      {run ? (
        <Log label="Output" pieces={run.pieces} />
      ) : (
        <Empty icon="play" title="Nothing has run yet">
          Press Run, or Ctrl-Enter.
        </Empty>
      )}
      {run?.end?.activation && <Timing run={run} activation={run.end.activation} />}
    </Card>
  );
}
