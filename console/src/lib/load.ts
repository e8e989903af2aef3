import { useEffect, useState } from "preact/hooks";
import { look } from "../api/client";
import { Cell, useCell } from "./cell";

export interface Loaded<T> {
  data?: T;
  /** Where `data` came from, which may not be the address that is now asked for. */
  from?: string;
  error?: unknown;
}

const changes = new Cell(0);

/** Loads all that is on the page again. */
export const refresh = (): void => changes.set(changes.value + 1);

/** Gets `url`, and again every so often while the page is in view. Old data stays until new comes. */
export function useLoad<T>(url: string | null, everyMs?: number): Loaded<T> {
  const [loaded, setLoaded] = useState<Loaded<T>>({});
  const change = useCell(changes);
  useEffect(() => {
    if (url === null) return;
    const stop = new AbortController();
    let timer: number | undefined;
    const load = async (isWanted: boolean): Promise<void> => {
      if (isWanted) {
        const next = await look(url, stop.signal)
          .then((reply) => reply.json() as Promise<T>)
          .then(
            (data) => ({ data, from: url, error: undefined }),
            (error: unknown) => ({ error }),
          );
        if (stop.signal.aborted) return;
        setLoaded((last) => ({ ...last, ...next }));
      }
      if (everyMs) timer = setTimeout(() => void load(!document.hidden), everyMs);
    };
    void load(true);
    return () => {
      stop.abort();
      clearTimeout(timer);
    };
  }, [url, everyMs, change]);
  return loaded;
}

/** `value`, once it has stopped changing. */
export function useSettled<T>(value: T): T {
  const [settled, setSettled] = useState(value);
  useEffect(() => {
    const timer = setTimeout(() => setSettled(value), 150);
    return () => clearTimeout(timer);
  }, [value]);
  return settled;
}
