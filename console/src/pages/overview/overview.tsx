import type { VNode } from "preact";
import { query } from "../../api/client";
import type { Identity, Overview as Data } from "../../api/types";
import { useCell } from "../../lib/cell";
import { duration, percent, rate } from "../../lib/format";
import { useLoad } from "../../lib/load";
import { route, setSearch } from "../../lib/router";
import { Choice } from "../../ui/fields";
import { Icon } from "../../ui/icon";
import { Page } from "../../ui/layout";
import { Await } from "../../ui/states";
import { Latency, Sources } from "./activation";
import { Memory, Pools, States } from "./capacity";
import { TeamOverview } from "./team";
import { claimsOf, hitRate, verdict } from "./verdict";

const WINDOWS = [
  ["60", "1 min"],
  ["300", "5 min"],
  ["900", "15 min"],
] as const;

function Summary({ data }: { data: Data }): VNode {
  const { tone, title, detail } = verdict(data);
  const seconds = data.points.reduce((sum, point) => sum + point.seconds, 0);
  const figures = {
    "Pool hit rate": percent(hitRate(claimsOf(data))),
    "Activation p50": duration(data.activations.p50_ms),
    "Activation p99": duration(data.activations.p99_ms),
    Activations: rate(data.activations.count / (seconds || 1)),
  };
  return (
    <section class="card summary">
      <div class={`verdict ${tone}`}>
        <Icon name={tone === "good" ? "check" : tone === "plain" ? "pulse" : "alert"} />
        <div>
          <h2>{title}</h2>
          <p>{detail}</p>
        </div>
      </div>
      {Object.entries(figures).map(([name, value]) => (
        <dl>
          <dt>{name}</dt>
          <dd>{value}</dd>
        </dl>
      ))}
    </section>
  );
}

function HostOverview({ me }: { me: Identity }): VNode {
  const { search } = useCell(route);
  const [seconds, source] = [search.get("seconds") ?? "300", search.get("source") ?? ""];
  const loaded = useLoad<Data>(`/console/overview${query({ seconds, source })}`, 2000);
  return (
    <Page
      title="Overview"
      about={`The whole gateway, live. Simmer ${me.version} on the ${me.backend} backend.`}
      actions={
        <Choice
          label="Period"
          options={WINDOWS}
          value={seconds}
          onChange={(seconds) => setSearch({ seconds })}
        />
      }
    >
      <Await loaded={loaded}>
        {(data) => (
          <>
            <Summary data={data} />
            <div class="columns">
              <Latency data={data} source={source} />
              <Sources data={data} />
              <Pools data={data} />
              <div class="stack">
                <States onHost={data.sandboxes} />
                <Memory memory={data.memory} />
              </div>
            </div>
          </>
        )}
      </Await>
    </Page>
  );
}

export function Overview({ me }: { me: Identity }): VNode {
  return me.admin ? <HostOverview me={me} /> : <TeamOverview me={me} />;
}
