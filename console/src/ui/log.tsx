import type { VNode } from "preact";
import { useLayoutEffect, useRef } from "preact/hooks";

export interface Piece {
  /** `stdout`, `stderr` or `system`. */
  stream: string;
  text: string;
}

/** A program can print faster than a page can be laid out. */
const MAX_TEXT = 200_000;
const MAX_PIECES = 2000;
// eslint-disable-next-line no-control-regex
const COLOURS = /\x1b\[[\d;?]*[a-zA-Z]/g;

/** Adds output, and drops the oldest if there is too much. */
export function append(pieces: Piece[], more: Piece[]): Piece[] {
  const all = [...pieces];
  for (const { stream, text } of more) {
    const before = all.at(-1)?.stream === stream ? all.pop()?.text : "";
    all.push({ stream, text: before + text.replace(COLOURS, "") });
  }
  const kept: Piece[] = [];
  let room = MAX_TEXT;
  for (const { stream, text } of all.reverse()) {
    kept.push({ stream, text: text.slice(-room) });
    room -= text.length;
    if (room <= 0 || kept.length === MAX_PIECES) {
      kept.push({ stream: "system", text: "Earlier output is not shown.\n" });
      break;
    }
  }
  return kept.reverse();
}

/** Follows its end, unless the reader has scrolled away from it. */
export function Log({ label, pieces }: { label: string; pieces: Piece[] }): VNode {
  const [element, follows] = [useRef<HTMLPreElement>(null), useRef(true)];
  useLayoutEffect(() => {
    if (follows.current) element.current?.scrollTo(0, element.current.scrollHeight);
  }, [pieces]);
  const scrolled = (event: Event): void => {
    const { scrollHeight, scrollTop, clientHeight } = event.target as Element;
    follows.current = scrollHeight - scrollTop - clientHeight < 24;
  };
  return (
    <pre ref={element} class="log" role="log" aria-label={label} tabIndex={0} onScroll={scrolled}>
      {pieces.map(({ stream, text }) => (
        <span data-stream={stream}>{text}</span>
      ))}
    </pre>
  );
}
