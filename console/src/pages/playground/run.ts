import { useEffect, useRef, useState } from "preact/hooks";
import { events, explain, send } from "../../api/client";
import type { Finished } from "../../api/types";
import { type Piece, append } from "../../ui/log";
import type { Call } from "./snippets";

export interface Run {
  pieces: Piece[];
  isRunning: boolean;
  /** Since the request was sent. */
  firstOutputMs?: number;
  totalMs?: number;
  end?: Finished;
  error?: string;
}

type Event = Finished | { finished?: never; stdout?: string; stderr?: string };

async function follow({ path, body }: Call, signal: AbortSignal, show: (run: Run) => void): Promise<void> {
  const run: Run = { pieces: [], isRunning: true };
  show({ ...run });
  const began = performance.now();
  try {
    for await (const batch of events<Event>(await send("POST", `${path}/stream`, body, signal))) {
      const [now, more] = [performance.now() - began, [] as Piece[]];
      for (const event of batch) {
        if (event.finished) Object.assign(run, { end: event, error: event.error, totalMs: now });
        else
          more.push({ stream: event.stderr ? "stderr" : "stdout", text: event.stderr ?? event.stdout ?? "" });
      }
      if (more.length) run.firstOutputMs ??= now;
      run.pieces = append(run.pieces, more);
      show({ ...run });
    }
    if (!run.end) throw new Error("the connection ended before the program did");
  } catch (error) {
    if (signal.aborted) run.pieces = append(run.pieces, [{ stream: "system", text: "Stopped.\n" }]);
    else run.error = explain(error);
  }
  show({ ...run, isRunning: false });
}

/** Hanging up is what stops the program, so leaving the page does too. */
export function useRun(): { run?: Run; start: (call: Call) => void; stop: () => void } {
  const [run, setRun] = useState<Run | undefined>(undefined);
  const current = useRef<AbortController | null>(null);
  const stop = (): void => current.current?.abort();
  useEffect(() => stop, []);
  const start = (call: Call): void => {
    stop();
    const mine = (current.current = new AbortController());
    void follow(call, mine.signal, (run) => current.current === mine && setRun(run));
  };
  return { run, start, stop };
}
