import type { ComponentChildren, VNode } from "preact";
import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { count } from "../lib/format";
import { Button } from "./button";

export const PAGE = 50;

/** A heading, what a row shows under it, and how that is set. */
export type Column<T> = [ComponentChildren, (row: T) => ComponentChildren, ("number" | "actions" | "wide")?];

interface Props<T> {
  rows: T[];
  id: (row: T) => string | number;
  columns: (Column<T> | false)[];
  empty: ComponentChildren;
}

/** The arrow keys move between the rows' first links. */
function step(event: KeyboardEvent): void {
  const row = (event.target as Element).closest("tr");
  const next = { ArrowDown: row?.nextElementSibling, ArrowUp: row?.previousElementSibling }[event.key];
  next?.querySelector<HTMLElement>("a, button")?.focus();
  if (next) event.preventDefault();
}

/** Takes the roomiest layout in which no column is cut off. */
function fit(holder: HTMLElement | null): void {
  for (const layout of ["roomy", "tight", "stacked"]) {
    holder?.setAttribute("data-layout", layout);
    if (!holder || holder.scrollWidth <= holder.clientWidth) return;
  }
}

export function Table<T>({ rows, id, columns, empty }: Props<T>): VNode {
  const holder = useRef<HTMLDivElement>(null);
  useLayoutEffect(() => {
    const refit = (): void => fit(holder.current);
    refit();
    addEventListener("resize", refit);
    return () => removeEventListener("resize", refit);
  });
  if (!rows.length) return <>{empty}</>;
  const shown = columns.filter((column) => column !== false);
  return (
    <div class="table" ref={holder}>
      <table>
        <thead>
          <tr>
            {shown.map(([heading, , kind]) => (
              <th class={kind} aria-label={heading ? undefined : kind}>
                {heading}
              </th>
            ))}
          </tr>
        </thead>
        <tbody onKeyDown={step}>
          {rows.map((row) => (
            <tr key={id(row)}>
              {shown.map(([heading, cell, kind], at) => (
                <td class={kind} data-label={(at > 0 && typeof heading === "string" && heading) || undefined}>
                  {cell(row)}
                </td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
    </div>
  );
}

function Steps({
  text,
  isPastEnd,
  back,
  on,
}: {
  text: string;
  /** The page has no rows, as when its last was deleted. */
  isPastEnd?: boolean;
  back: (() => void) | false;
  on: (() => void) | false;
}): VNode | null {
  useEffect(() => void (isPastEnd && back && back()), [isPastEnd]);
  if (!back && !on) return null;
  return (
    <footer class="pager">
      <span class="muted">{text}</span>
      <Button
        label="Previous page"
        icon="left"
        look="bare"
        repeats
        disabled={!back}
        onClick={() => back && back()}
      />
      <Button label="Next page" icon="right" look="bare" repeats disabled={!on} onClick={() => on && on()} />
    </footer>
  );
}

export function Pager({
  offset,
  total,
  size = PAGE,
  onChange,
}: {
  offset: number;
  total: number;
  size?: number;
  onChange: (offset: number) => void;
}): VNode {
  const end = Math.min(offset + size, total);
  return (
    <Steps
      text={`${count(Math.min(offset + 1, end))}–${count(end)} of ${count(total)}`}
      isPastEnd={offset > 0 && offset >= total}
      back={
        offset > 0 && (() => onChange(Math.max(0, Math.min(offset, Math.ceil(total / size) * size) - size)))
      }
      on={end < total && (() => onChange(end))}
    />
  );
}

/** Pages through a log, newest first. Gives the `before` to ask for, and the pager for what came. */
export function useLogPages(filter: string): [number | undefined, (rows: { id: number }[]) => VNode] {
  const [state, setState] = useState({ filter, trail: [] as number[] });
  const trail = state.filter === filter ? state.trail : [];
  const pager = (rows: { id: number }[]): VNode => {
    const last = rows[PAGE - 1];
    return (
      <Steps
        text={`Page ${trail.length + 1}`}
        back={trail.length > 0 && (() => setState({ filter, trail: trail.slice(0, -1) }))}
        on={last !== undefined && (() => setState({ filter, trail: [...trail, last.id] }))}
      />
    );
  };
  return [trail.at(-1), pager];
}

/** Pages through a list whose length is not known. Gives the `offset` to ask for, and the pager. */
export function useOffsetPages(filter: string): [number, (rows: unknown[]) => VNode] {
  const [state, setState] = useState({ filter, page: 0 });
  const page = state.filter === filter ? state.page : 0;
  const pager = (rows: unknown[]): VNode => (
    <Steps
      text={`Page ${page + 1}`}
      isPastEnd={page > 0 && !rows.length}
      back={page > 0 && (() => setState({ filter, page: page - 1 }))}
      on={rows.length === PAGE && (() => setState({ filter, page: page + 1 }))}
    />
  );
  return [page * PAGE, pager];
}
