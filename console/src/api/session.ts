import { call, ended, identity, request } from "./client";
import type { Identity } from "./types";

export const SESSION = "/console/session";

export interface Session {
  identity: Identity | null;
  ended: string | null;
}

export function adopt(session: Session): void {
  ended.set((localStorage.getItem("proof") && session.ended) || "");
  identity.set(session.identity);
}

// Tabs share the session, so none may go on showing another key's pages.
addEventListener("storage", ({ key }) => {
  if (key !== "proof") return;
  sessionStorage.clear();
  location.reload();
});
identity.watch(() => identity.value === null && sessionStorage.clear());

export async function signIn(key: string): Promise<void> {
  if (/[^ -~]/.test(key)) throw new Error("an API key has only ASCII characters");
  const reply = await request(SESSION, { method: "POST", headers: { "X-API-Key": key } });
  localStorage.setItem("proof", ((await reply.json()) as { proof: string }).proof);
  const session = await call<Session>("GET", SESSION);
  if (!session.identity) throw new Error("the browser did not keep the cookie: allow cookies for this site");
  adopt(session);
}

export async function signOut(): Promise<void> {
  await call("DELETE", SESSION);
  localStorage.removeItem("proof");
  identity.set(null);
}
