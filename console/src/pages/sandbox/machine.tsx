import type { VNode } from "preact";
import { call } from "../../api/client";
import type { Mount, Sandbox, Upgraded } from "../../api/types";
import { mebibytes, plural } from "../../lib/format";
import { Button } from "../../ui/button";
import { type Fields, FormDialog, closeDialog, confirmFirst, openDialog } from "../../ui/dialog";
import { Field, lines, numberOrNull } from "../../ui/fields";
import { Card, Chips, Facts } from "../../ui/layout";
import { Log } from "../../ui/log";
import { Notice } from "../../ui/states";
import { toast } from "../../ui/toast";
import { apiOf, nameOf } from "../sandboxes/actions";

function Hiding({ done }: { done: Upgraded }): VNode {
  return (
    <div class="form">
      <h2 id="dialog-title">Changes of the template are hidden by {plural(done.hiding_count, "file")}</h2>
      <p class="muted">The sandbox wrote these. To take the template’s, upgrade again and drop them.</p>
      <Log label="Their paths" pieces={[{ stream: "stdout", text: done.hiding.join("\n") }]} />
      <footer>
        <Button label="Done" onClick={closeDialog} />
      </footer>
    </div>
  );
}

export function Drop(): VNode {
  return (
    <Field
      label="Drop"
      hint="One path on each line. Under these, the template’s changed files replace its own."
    >
      <textarea name="drop" rows={2} placeholder="/app" />
    </Field>
  );
}

function Upgrade({ sandbox }: { sandbox: Sandbox }): VNode {
  const act = async (fields: Fields): Promise<void> => {
    const done = await call<Upgraded>("POST", `${apiOf(sandbox)}/upgrade`, { drop: lines(fields("drop")) });
    toast(done.upgraded ? "It has the newest version now" : "It had the newest version already");
    if (done.hiding_count) openDialog(<Hiding done={done} />);
  };
  return (
    <FormDialog title={`Upgrade ${nameOf(sandbox)}`} verb="Upgrade" act={act}>
      <p class="muted">
        It restarts on the newest version of {sandbox.template}, with its own files. If that is not ready in
        time, it goes back.
      </p>
      <Drop />
    </FormDialog>
  );
}

function Resize({ sandbox }: { sandbox: Sandbox }): VNode {
  const sizes = [
    ["vcpu", "vCPUs", sandbox.vcpu_count, 1],
    ["memory_mib", "Memory (MiB)", sandbox.memory_mib, 1],
    ["disk_mib", "Disk (MiB)", sandbox.disk_mib, sandbox.disk_mib],
  ] as const;
  const act = (fields: Fields): Promise<void> => {
    // A size that is sent no longer follows the template's.
    const changed = sizes.filter(([name, , now]) => Number(fields(name)) !== now);
    return call(
      "PATCH",
      apiOf(sandbox),
      Object.fromEntries(changed.map(([name]) => [name, Number(fields(name))])),
    );
  };
  return (
    <FormDialog title={`Resize ${nameOf(sandbox)}`} verb="Save" act={act}>
      {sizes.map(([name, label, now, min]) => (
        <Field label={label}>
          <input name={name} type="number" min={min} defaultValue={String(now)} required />
        </Field>
      ))}
    </FormDialog>
  );
}

function NewMount({ sandbox }: { sandbox: Sandbox }): VNode {
  const act = (fields: Fields): Promise<void> => {
    const [workspace, path, version] = [fields("workspace"), fields("path"), numberOrNull(fields("version"))];
    return call("PATCH", apiOf(sandbox), { mounts: [...sandbox.mounts, { workspace, path, version }] });
  };
  return (
    <FormDialog title="Mount a workspace" verb="Mount" act={act}>
      <Field label="Workspace">
        <input name="workspace" required />
      </Field>
      <Field label="Path">
        <input name="path" defaultValue="/workspace" required />
      </Field>
      <Field label="Version" hint="A version is read-only. Leave it empty to write to the workspace itself.">
        <input name="version" type="number" min={1} />
      </Field>
    </FormDialog>
  );
}

function Mounted({ sandbox, mount }: { sandbox: Sandbox; mount: Mount }): VNode {
  const unmount = (): Promise<void> =>
    call("PATCH", apiOf(sandbox), { mounts: sandbox.mounts.filter((other) => other !== mount) });
  return (
    <div class="row">
      <Chips texts={[`${mount.workspace}${mount.version ? `@${mount.version}` : ""} at ${mount.path}`]} />
      {mount.version && <Button label="Unmount" icon="trash" look="bare" onClick={unmount} />}
    </div>
  );
}

const PARTS: Record<string, string> = { vcpu: "vCPUs", memory_mib: "memory", disk_mib: "disk" };

export function Machine({ sandbox }: { sandbox: Sandbox }): VNode {
  const restart = (): void =>
    confirmFirst("Restart", nameOf(sandbox), "Its processes end, and its services start again.", () =>
      call("POST", `${apiOf(sandbox)}/restart`),
    );
  const waiting = sandbox.after_restart.map((part) => PARTS[part] ?? part).join(", ");
  const facts = {
    Template: sandbox.template,
    Version: sandbox.template_version + (sandbox.upgrade_pending ? ", until it next wakes" : ""),
    Resources: `${sandbox.vcpu_count} vCPU, ${mebibytes(sandbox.memory_mib)} of memory, ${mebibytes(sandbox.disk_mib)} of disk`,
    Mounts: sandbox.mounts.length
      ? sandbox.mounts.map((mount) => <Mounted sandbox={sandbox} mount={mount} />)
      : null,
  };
  const actions = (
    <>
      <Button label="Upgrade" onClick={() => openDialog(<Upgrade sandbox={sandbox} />)} />
      <Button label="Resize" onClick={() => openDialog(<Resize sandbox={sandbox} />)} />
      <Button label="Mount" onClick={() => openDialog(<NewMount sandbox={sandbox} />)} />
      <Button label="Restart" onClick={restart} />
    </>
  );
  return (
    <Card title="Machine" aside={actions}>
      {waiting && <Notice tone="warn">These changes wait for a restart: {waiting}.</Notice>}
      <Facts facts={facts} />
    </Card>
  );
}
