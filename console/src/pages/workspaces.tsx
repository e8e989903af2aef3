import type { VNode } from "preact";
import { call, path, query } from "../api/client";
import { download } from "../api/transfer";
import type { Workspace, WorkspaceVersion } from "../api/types";
import { mebibytes, shortId } from "../lib/format";
import { useLoad } from "../lib/load";
import { Button } from "../ui/button";
import { type Fields, FormDialog, confirmFirst, openDialog } from "../ui/dialog";
import { Field } from "../ui/fields";
import { Card, Page, When } from "../ui/layout";
import { Await, Empty } from "../ui/states";
import { PAGE, Table, useOffsetPages } from "../ui/table";
import { enterNew } from "./sandboxes/create";

function NewWorkspace(): VNode {
  const act = (fields: Fields): Promise<void> =>
    call("POST", "/workspaces", { name: fields("name"), size_mib: Number(fields("size_mib")) });
  return (
    <FormDialog title="New workspace" verb="Create" act={act}>
      <div class="pair">
        <Field label="Name">
          <input name="name" maxLength={64} required />
        </Field>
        <Field label="Size (MiB)">
          <input name="size_mib" type="number" defaultValue="4096" required />
        </Field>
      </div>
    </FormDialog>
  );
}

function Versions({ name }: { name: string }): VNode {
  const api = path`/workspaces/${name}/versions`;
  const loaded = useLoad<WorkspaceVersion[]>(`${api}?limit=1000`);
  const act = (fields: Fields): Promise<void> => call("POST", api, { label: fields("label") || undefined });
  return (
    <FormDialog title={`The versions of ${name}`} verb="Keep a version" act={act}>
      <Await loaded={loaded}>
        {(versions) => (
          <Table
            rows={versions}
            id={({ version }) => String(version)}
            empty={<p class="muted">It has none. Many sandboxes can mount a version, read-only.</p>}
            columns={[
              ["Version", ({ version }) => version],
              ["Label", ({ label }) => <span class="clip">{label}</span>, "wide"],
              ["Kept", (version) => <When time={version.created_at} />, "number"],
            ]}
          />
        )}
      </Await>
      <Field label="Label of a new one">
        <input name="label" maxLength={64} />
      </Field>
    </FormDialog>
  );
}

function Actions({ workspace: { name, attached_to: holder } }: { workspace: Workspace }): VNode {
  const api = path`/workspaces/${name}`;
  const remove = (): void =>
    confirmFirst("Delete", name, "Its files and its versions go for good.", () => call("DELETE", api));
  return (
    <>
      <Button
        label="Open in a new sandbox"
        icon="terminal"
        look="bare"
        disabled={!!holder}
        onClick={() => enterNew({ workspace: name, name })}
      />
      <Button label="Versions" icon="list" look="bare" onClick={() => openDialog(<Versions name={name} />)} />
      <Button
        label="Download"
        icon="download"
        look="bare"
        onClick={() => download(`${api}/export`, `${name}.tar`)}
      />
      <Button label="Delete" icon="trash" look="bare" disabled={!!holder} onClick={remove} />
    </>
  );
}

export function Workspaces(): VNode {
  const [offset, pager] = useOffsetPages("");
  const loaded = useLoad<Workspace[]>(`/workspaces${query({ offset, limit: PAGE })}`, 5000);
  const add = (
    <Button label="New workspace" icon="plus" look="primary" onClick={() => openDialog(<NewWorkspace />)} />
  );
  const holder = ({ attached_to: id }: Workspace): VNode =>
    id ? (
      <a class="name mono" href={`#/sandboxes/${id}`}>
        {shortId(id)}
      </a>
    ) : (
      <span class="muted">nothing</span>
    );
  return (
    <Page title="Workspaces" about="Volumes that outlive the sandboxes that mount them." actions={add}>
      <Card>
        <Await loaded={loaded}>
          {(workspaces) => [
            <Table
              rows={workspaces}
              id={({ name }) => name}
              empty={<Empty icon="folder" title="No workspaces yet" />}
              columns={[
                ["Name", ({ name }) => <b class="clip">{name}</b>, "wide"],
                ["Attached to", holder],
                ["Size", ({ size_mib: size }) => mebibytes(size), "number"],
                ["Created", (workspace) => <When time={workspace.created_at} />, "number"],
                ["", (workspace) => <Actions workspace={workspace} />, "actions"],
              ]}
            />,
            pager(workspaces),
          ]}
        </Await>
      </Card>
    </Page>
  );
}
