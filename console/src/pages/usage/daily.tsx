import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { query } from "../../api/client";
import type { UsageRow } from "../../api/types";
import { day } from "../../lib/format";
import { useLoad } from "../../lib/load";
import { Chart } from "../../ui/chart";
import { Choice } from "../../ui/fields";
import { Card } from "../../ui/layout";
import { Await } from "../../ui/states";
import { MEASURES } from "./measures";

const [DAY_MS, DAYS] = [86_400_000, 31];

type Name = keyof typeof MEASURES;

export function Daily({ filter }: { filter: Record<string, string> }): VNode {
  const [name, setName] = useState<Name>("CPU");
  const { of, format } = MEASURES[name];
  const loaded = useLoad<UsageRow[]>(`/usage${query({ ...filter, group_by: "day" })}`, 30_000);
  const today = Date.parse(day(Date.now()));
  const times = Array.from({ length: DAYS }, (_, index) => today - (DAYS - 1 - index) * DAY_MS);
  const options = (Object.keys(MEASURES) as Name[]).map((name) => [name, name] as const);
  return (
    <Card
      title="By day, in UTC"
      aside={<Choice label="Measure" options={options} value={name} onChange={setName} />}
    >
      <Await loaded={loaded}>
        {(rows) => {
          const values = times.map((time) => rows.filter((row) => row.day === day(time)).map(of)[0] ?? 0);
          return (
            <Chart
              key={name}
              label={`${name} by day`}
              times={times}
              spanMs={DAYS * DAY_MS}
              lines={[{ label: name, colour: "warm", values, look: "filled" }]}
              format={format}
              formatTime={(time) => day(time).slice(5)}
            />
          );
        }}
      </Await>
    </Card>
  );
}
