import { Cell } from "../lib/cell";
import type { Identity } from "./types";

/** Who is signed in: `null` for nobody, and `undefined` until the gateway has said. */
export const identity = new Cell<Identity | null | undefined>(undefined);

/** Why the last session ended, unless it was by signing out. */
export const ended = new Cell("");

/** The gateway ignores the cookie without this, which no other origin can read. */
export const proof = (): string => localStorage.getItem("proof") ?? "none";
export const PROOF_HEADER = "X-Simmer-Console";

export class ApiError extends Error {
  /** `status` is 0 if there was no reply. */
  constructor(
    readonly status: number,
    message: string,
  ) {
    super(message);
  }
}

export const unreachable = (): ApiError => new ApiError(0, "the gateway does not answer");

function reason(status: number, body: string): string {
  try {
    return (JSON.parse(body) as { error: Error }).error.message;
  } catch {
    // From a proxy in front of the gateway.
    return `the request got a ${status}`;
  }
}

export function refusal(status: number, body: string): ApiError {
  const error = new ApiError(status, reason(status, body));
  if (status === 401 && identity.value) {
    ended.set(error.message);
    identity.set(null);
  }
  return error;
}

export function explain(error: unknown): string {
  const text = error instanceof Error ? error.message : String(error);
  return text.replace(/^[a-z]+\b/, (word) => word.charAt(0).toUpperCase() + word.slice(1));
}

/** A template tag that percent-encodes what is put into a path. */
export function path(parts: TemplateStringsArray, ...values: (string | number)[]): string {
  return String.raw(parts, ...values.map(encodeURIComponent));
}

/** Leaves out what is empty. */
export function query(values: Record<string, string | number | boolean | null | undefined>): string {
  const given = Object.entries(values).flatMap(([name, value]) => (value ? [[name, String(value)]] : []));
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

export async function request(url: string, init: RequestInit): Promise<Response> {
  const reply = await fetch(url, { ...init, cache: "no-store" }).catch(() => {
    throw unreachable();
  });
  if (!reply.ok) throw refusal(reply.status, await reply.text());
  return reply;
}

const jsonHeaders = (): Record<string, string> => ({
  [PROOF_HEADER]: proof(),
  "Content-Type": "application/json",
});

export function send(method: string, url: string, body?: object, signal?: AbortSignal): Promise<Response> {
  return request(url, { method, headers: jsonHeaders(), signal, body: JSON.stringify(body) });
}

/** A `GET` that nobody has asked for, and that therefore wakes no sandbox. */
export function look(url: string, signal: AbortSignal): Promise<Response> {
  return request(url, { headers: { [PROOF_HEADER]: proof(), "X-Simmer-Wake": "never" }, signal });
}

/** A `PUT` that is refused if there is something at `url` already. */
export async function putNew<T>(url: string, body: object): Promise<T> {
  const headers = { ...jsonHeaders(), "If-None-Match": "*" };
  return (await (await request(url, { method: "PUT", headers, body: JSON.stringify(body) })).json()) as T;
}

export async function call<T>(method: string, url: string, body?: object, signal?: AbortSignal): Promise<T> {
  const text = await (await send(method, url, body, signal)).text();
  return JSON.parse(text || "null") as T;
}

/** A reply's server-sent events, in the batches in which they arrive. */
export async function* events<T>(reply: Response): AsyncGenerator<T[]> {
  const reader = reply.body?.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (reader) {
    const { done, value } = await reader.read();
    if (done) return;
    const lines = (rest + value).split("\n");
    rest = lines.pop() ?? "";
    yield lines.filter((line) => line.startsWith("data:")).map((line) => JSON.parse(line.slice(5)) as T);
  }
}
