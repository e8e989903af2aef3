import type { VNode } from "preact";
import { useEffect, useState } from "preact/hooks";
import { events, explain, send } from "../../api/client";
import { refresh } from "../../lib/load";
import { Log, type Piece, append } from "../../ui/log";

type Event = Partial<Piece> & { finished?: boolean };

async function follow(url: string, signal: AbortSignal, add: (pieces: Piece[]) => void): Promise<void> {
  for await (const batch of events<Event>(await send("GET", url, undefined, signal))) {
    add(
      batch.flatMap(({ stream = "system", text }) =>
        text ? [{ stream, text: text.replace(/\n?$/, "\n") }] : [],
      ),
    );
    if (batch.some((event) => event.finished)) return refresh();
  }
  throw new Error("the log was cut off: reload the page to follow it again");
}

/** From its start, and live until the build ends. */
export function BuildLog({ url }: { url: string }): VNode {
  const [pieces, setPieces] = useState<Piece[]>([]);
  useEffect(() => {
    const stop = new AbortController();
    const add = (more: Piece[]): void => setPieces((pieces) => append(pieces, more));
    follow(url, stop.signal, add).catch(
      (error: unknown) => stop.signal.aborted || add([{ stream: "stderr", text: explain(error) }]),
    );
    return () => stop.abort();
  }, [url]);
  return <Log label="Build log" pieces={pieces} />;
}
