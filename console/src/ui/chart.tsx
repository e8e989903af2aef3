import type { VNode } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import uPlot from "uplot";
import { useCell } from "../lib/cell";
import { NONE, clock } from "../lib/format";
import { theme, token } from "../lib/theme";

export interface Line {
  label: string;
  /** A variable of the style sheet. */
  colour: string;
  values: (number | null)[];
  look?: "filled" | "dashed";
}

interface Props {
  label: string;
  /** Unix milliseconds. */
  times: number[];
  spanMs: number;
  lines: Line[];
  format: (value: number) => string;
  isLog?: boolean;
  /** The default is the time of day. */
  formatTime?: (time: number) => string;
}

function options(
  { spanMs, lines, format, isLog, formatTime = clock }: Props,
  onHover: (at: number | null) => void,
): Omit<uPlot.Options, "width" | "height"> {
  const axis = { stroke: token("muted"), font: `11px ${token("sans")}`, ticks: { show: false } };
  const series = ({ colour, look }: Line): uPlot.Series => ({
    stroke: token(colour),
    width: look === "dashed" ? 1 : 1.75,
    dash: look === "dashed" ? [4, 4] : undefined,
    fill: look === "filled" ? `${token(colour)}22` : undefined,
    // A value between two gaps has no line to show it.
    points: {
      show: false,
      size: 5,
      fill: token(colour),
      filter: (plot, line) => alone(plot.data[line] ?? []),
    },
  });
  const y: uPlot.Scale = isLog
    ? {
        distr: 3,
        range: (_, min, max) => [
          10 ** Math.floor(Math.log10(min || 0.1)),
          10 ** Math.floor(Math.log10(max || 1) + 1),
        ],
      }
    : { range: (_, __, max) => [0, Math.max(2, max * 1.15)] };
  return {
    ms: 1,
    legend: { show: false },
    padding: [8, 24, 0, 0],
    cursor: { y: false, drag: { x: false }, points: { size: 6 } },
    scales: {
      x: { range: (_, first, last) => [last - Math.min(spanMs, Math.max(60_000, last - first)), last] },
      y,
    },
    axes: [
      {
        ...axis,
        size: 30,
        gap: 10,
        space: 90,
        grid: { show: false },
        values: (_, times) => times.map((time) => formatTime(time)),
      },
      {
        ...axis,
        size: 58,
        space: 28,
        grid: { stroke: token("line"), width: 1 },
        ...(isLog
          ? { splits: (_, __, min, max) => decades(min, max), filter: (_, all) => all }
          : { incrs: WHOLE }),
        values: (_, values) => values.map(format),
      },
    ],
    series: [{}, ...lines.map(series)],
    hooks: { setCursor: [(plot) => onHover(plot.cursor.idx ?? null)] },
  };
}

const WHOLE = Array.from({ length: 15 }, (_, power) => [1, 2, 5].map((step) => step * 10 ** power)).flat();

const decades = (min: number, max: number): number[] =>
  Array.from({ length: Math.round(Math.log10(max / min)) + 1 }, (_, power) => min * 10 ** power);

const alone = (values: ArrayLike<number | null | undefined>): number[] =>
  Array.from(values).flatMap((value, at) =>
    value != null && values[at - 1] == null && values[at + 1] == null ? [at] : [],
  );

export function Chart(props: Props): VNode {
  const { label, times, spanMs, lines, format, formatTime = clock } = props;
  const [holder, plot] = [useRef<HTMLDivElement>(null), useRef<uPlot | null>(null)];
  const [hovered, setHovered] = useState<number | null>(null);
  const data: uPlot.AlignedData = [times, ...lines.map((line) => line.values)];
  useEffect(() => {
    const element = holder.current;
    if (!element) return;
    const size = (): { width: number; height: number } => ({
      width: element.clientWidth,
      height: element.clientHeight,
    });
    const made = (plot.current = new uPlot({ ...options(props, setHovered), ...size() }, data, element));
    const observer = new ResizeObserver(() => made.setSize(size()));
    observer.observe(element);
    return () => {
      observer.disconnect();
      made.destroy();
    };
  }, [useCell(theme), spanMs]);
  useEffect(() => plot.current?.setData(data), [times]);
  const at = hovered ?? lines[0]?.values.findLastIndex((value) => value !== null) ?? -1;
  return (
    <figure class="chart">
      <figcaption class="legend">
        {lines.map(({ label, colour, values }) => (
          <span>
            <Dot colour={colour} />
            {label} <b>{values[at] == null ? NONE : format(values[at])}</b>
          </span>
        ))}
        {hovered !== null && <span>at {formatTime(times[at] ?? 0)}</span>}
      </figcaption>
      <div ref={holder} role="img" aria-label={label} />
    </figure>
  );
}

export function Dot({ colour }: { colour: string }): VNode {
  return <i class="dot" style={{ background: `var(--${colour})` }} />;
}

export interface Share {
  label: string;
  colour: string;
  value: number;
}

/** One bar, split among `shares`, which fill it unless `whole` is more than their sum. */
export function Shares({
  shares,
  whole,
  format,
}: {
  shares: Share[];
  whole?: number;
  format: (value: number) => string;
}): VNode {
  const total = Math.max(
    whole ?? 0,
    shares.reduce((sum, { value }) => sum + value, 0),
  );
  return (
    <div class="shares">
      <div class="bar">
        {shares.map(
          ({ colour, value }) =>
            value > 0 && <i style={{ width: `${(100 * value) / total}%`, background: `var(--${colour})` }} />,
        )}
      </div>
      <div class="legend">
        {shares.map(({ label, colour, value }) => (
          <span>
            <Dot colour={colour} />
            {label} <b>{format(value)}</b>
          </span>
        ))}
      </div>
    </div>
  );
}
