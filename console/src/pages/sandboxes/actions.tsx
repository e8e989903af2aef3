import type { VNode } from "preact";
import { call, path } from "../../api/client";
import type { Sandbox } from "../../api/types";
import { duration, shortId } from "../../lib/format";
import { go, route } from "../../lib/router";
import { Button } from "../../ui/button";
import { confirmFirst } from "../../ui/dialog";
import { Badge } from "../../ui/layout";
import { toast } from "../../ui/toast";

export const nameOf = ({ tenant, name, id }: Sandbox): string => tenant ?? (name || shortId(id));

export const listOf = ({ tenant }: Sandbox): string => (tenant === null ? "#/sandboxes" : "#/tenants");

/** By id for a tenant too, since a browser cannot put every key into a path. */
export const linkTo = (sandbox: Sandbox): string => `${listOf(sandbox)}/${sandbox.id}`;

export const apiOf = ({ id }: Sandbox): string => path`/sandboxes/${id}`;

export function SandboxLink({ sandbox }: { sandbox: Sandbox }): VNode {
  return (
    <a class="name clip" href={linkTo(sandbox)} title={nameOf(sandbox)}>
      {nameOf(sandbox)}
    </a>
  );
}

const PAUSED: Record<string, string> = { disk: "paused on disk", storage: "paused in storage" };

export function State({ sandbox: { status, paused_in: place } }: { sandbox: Sandbox }): VNode {
  return <Badge text={(status === "paused" && PAUSED[place ?? ""]) || status} />;
}

export async function wake(sandbox: Sandbox): Promise<void> {
  const { activation } = await call<Sandbox>("POST", `${apiOf(sandbox)}/activate`);
  const loss = activation?.memory_preserved === false ? ", with its files but not its processes" : "";
  toast(`${nameOf(sandbox)} woke in ${duration(activation?.ms)}${loss}`);
}

async function fork(sandbox: Sandbox): Promise<void> {
  const [copy] = await call<[Sandbox]>("POST", `${apiOf(sandbox)}/fork`);
  toast(`Forked ${nameOf(sandbox)}. This is the copy.`);
  go(linkTo(copy));
}

function remove(sandbox: Sandbox): void {
  confirmFirst(
    "Delete",
    nameOf(sandbox),
    "Its processes and files go for good. Its snapshots and its workspace stay.",
    async () => {
      await call("DELETE", apiOf(sandbox));
      if (route.value.parts[1] === sandbox.id) go(listOf(sandbox));
    },
  );
}

export function Actions({ sandbox, look }: { sandbox: Sandbox; look?: "bare" }): VNode {
  return (
    <>
      {["paused", "pausing"].includes(sandbox.status) ? (
        <Button label="Resume" icon="play" look={look} onClick={() => wake(sandbox)} />
      ) : (
        <Button
          label="Pause"
          icon="pause"
          look={look}
          onClick={() => call("POST", `${apiOf(sandbox)}/pause`)}
        />
      )}
      <Button label="Fork" icon="fork" look={look} onClick={() => fork(sandbox)} />
      <Button label="Delete" icon="trash" look={look ?? "danger"} onClick={() => remove(sandbox)} />
    </>
  );
}
