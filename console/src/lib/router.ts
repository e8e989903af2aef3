import { Cell } from "./cell";

interface Route {
  parts: string[];
  search: URLSearchParams;
}

function decode(part: string): string {
  try {
    return decodeURIComponent(part);
  } catch {
    return part;
  }
}

function read(): Route {
  const [, place = "", search] = /^#?([^?]*)(.*)$/.exec(location.hash) ?? [];
  // Parts go into API paths, where dots would let a link choose another route.
  const parts = place
    .split("/")
    .map(decode)
    .filter((part) => !/^\.*$/.test(part));
  return { parts, search: new URLSearchParams(search) };
}

/** What follows the `#`, so that the gateway serves one page. */
export const route = new Cell(read());
addEventListener("hashchange", () => route.set(read()));

export function go(hash: string): void {
  location.hash = hash;
}

/** Keeps filters in the address, without a step in the history for each. */
export function setSearch(changes: Record<string, string | number>): void {
  const search = new URLSearchParams(route.value.search);
  for (const [name, value] of Object.entries(changes)) {
    if (value) search.set(name, String(value));
    else search.delete(name);
  }
  const [place] = location.hash.split("?");
  history.replaceState(null, "", `${place || "#/"}${search.size ? `?${search}` : ""}`);
  route.set(read());
}
