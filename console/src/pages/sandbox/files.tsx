import type { VNode } from "preact";
import { useRef, useState } from "preact/hooks";
import { call, explain, query } from "../../api/client";
import { download, upload } from "../../api/transfer";
import type { Entry, Folder, Sandbox } from "../../api/types";
import { useCell } from "../../lib/cell";
import { type Dropped, dropped } from "../../lib/dropped";
import { bytes, plural } from "../../lib/format";
import { refresh, useLoad } from "../../lib/load";
import { route, setSearch } from "../../lib/router";
import { Button } from "../../ui/button";
import { FormDialog, confirmFirst, openDialog } from "../../ui/dialog";
import { Field } from "../../ui/fields";
import { Icon } from "../../ui/icon";
import { Card, When } from "../../ui/layout";
import { Await, Empty } from "../../ui/states";
import { Pager, Table } from "../../ui/table";
import { toast } from "../../ui/toast";
import { apiOf, linkTo } from "../sandboxes/actions";
import { Asleep } from "./asleep";

const PAGE = 200;
const MOST_NAMED = 5;

const join = (folder: string, name: string): string => `${folder.replace(/\/$/, "")}/${name}`;
const permissions = (mode: number): string =>
  [..."rwxrwxrwx"].map((letter, at) => (mode & (256 >> at) ? letter : "-")).join("");
const folderLink = (sandbox: Sandbox, path: string): string => `${linkTo(sandbox)}/files${query({ path })}`;

function Crumbs({ sandbox, path }: { sandbox: Sandbox; path: string }): VNode {
  const names = path.split("/").filter(Boolean);
  return (
    <nav class="crumbs" aria-label="Folder">
      <a href={folderLink(sandbox, "/")} aria-label="The root folder">
        <Icon name="folder" />
      </a>
      {names.map((name, at) => (
        <a class="clip" href={folderLink(sandbox, `/${names.slice(0, at + 1).join("/")}`)}>
          {name}
        </a>
      ))}
    </nav>
  );
}

function Listing({ sandbox, folder }: { sandbox: Sandbox; folder: Folder }): VNode {
  const url = ({ name }: Entry, format?: string): string =>
    `${apiOf(sandbox)}/files${query({ path: join(folder.path, name), format })}`;
  const save = (entry: Entry): Promise<void> =>
    entry.kind === "folder"
      ? download(url(entry, "zip"), `${entry.name}.zip`)
      : download(url(entry), entry.name);
  const remove = (entry: Entry): void => {
    const loss =
      entry.kind === "folder" && !entry.link
        ? "The folder goes for good, with all that it holds."
        : "It goes for good.";
    confirmFirst("Delete", entry.name, loss, () => call("DELETE", url(entry)));
  };
  const title = ({ name, kind, link }: Entry): VNode => (
    <span class={`entry ${kind}`}>
      <Icon name={kind === "folder" ? "folder" : "file"} />
      {kind === "folder" ? (
        <a class="name clip" href={folderLink(sandbox, join(folder.path, name))}>
          {name}
        </a>
      ) : (
        <span class="clip">{name}</span>
      )}
      {link && <small class="clip">→ {link}</small>}
    </span>
  );
  const actions = (entry: Entry): VNode => (
    <>
      <Button
        label="Download"
        icon="download"
        look="bare"
        disabled={entry.kind === "other"}
        onClick={() => save(entry)}
      />
      <Button label="Delete" icon="trash" look="bare" onClick={() => remove(entry)} />
    </>
  );
  return (
    <Table
      rows={folder.entries}
      id={(entry) => entry.name}
      empty={
        <Empty icon="upload" title="This folder is empty">
          Drop files or folders here to upload them.
        </Empty>
      }
      columns={[
        ["Name", title, "wide"],
        ["Size", (entry) => entry.kind === "file" && bytes(entry.size), "number"],
        ["Mode", (entry) => <span class="mono muted">{permissions(entry.mode)}</span>],
        ["Owner", (entry) => <span class="muted clip">{entry.owner}</span>],
        ["Modified", (entry) => <When time={entry.modified_at} />, "number"],
        ["", actions, "actions"],
      ]}
    />
  );
}

function Browser({ sandbox }: { sandbox: Sandbox }): VNode {
  const { search } = useCell(route);
  const [wanted, offset] = [search.get("path"), Number(search.get("offset"))];
  const loaded = useLoad<Folder>(`${apiOf(sandbox)}/folders${query({ path: wanted, offset, limit: PAGE })}`);
  const [progress, setProgress] = useState<{ name: string; share: number } | null>(null);
  const picker = useRef<HTMLInputElement>(null);
  const here = wanted ?? loaded.data?.path;
  const url = (route: string, name: string): string =>
    `${apiOf(sandbox)}/${route}${query({ path: join(here ?? "/", name) })}`;
  const send = async (items: Dropped[] | Promise<Dropped[]>, replaces: boolean): Promise<void> => {
    const taken: Dropped[] = [];
    try {
      let stored = 0;
      for (const { path, file } of await items) {
        const show = (share: number): void => setProgress({ name: path, share });
        if (!file) await call("POST", url("folders", path));
        else if (await upload(url("files", path), file, replaces, show)) stored++;
        else taken.push({ path, file });
      }
      if (stored) toast(`Uploaded ${plural(stored, "file")}`);
    } catch (error) {
      toast(explain(error), true);
    }
    setProgress(null);
    refresh();
    const names =
      taken.length > MOST_NAMED ? plural(taken.length, "file") : taken.map(({ path }) => path).join(", ");
    if (names)
      confirmFirst("Replace", names, "What is there now will be lost.", async () => void send(taken, true));
  };
  const take = (list?: FileList | null): void => {
    if (list?.length && here)
      void send(
        [...list].map((file) => ({ path: file.name, file })),
        false,
      );
    if (picker.current) picker.current.value = "";
  };
  const drop = (event: DragEvent): void => {
    event.preventDefault();
    if (here) void send(dropped(event), false);
  };
  const newFolder = (
    <FormDialog
      title="New folder"
      verb="Create"
      act={(fields) => call("POST", url("folders", fields("name")))}
    >
      <Field label="Name">
        <input name="name" required />
      </Field>
    </FormDialog>
  );
  const tools = (
    <>
      {progress && [
        <small class="clip">{progress.name}</small>,
        <progress value={progress.share} aria-label="Upload" />,
      ]}
      <Button label="Refresh" icon="again" look="bare" onClick={refresh} />
      <Button label="New folder" icon="plus" disabled={!here} onClick={() => openDialog(newFolder)} />
      <Button label="Upload" icon="upload" disabled={!here} onClick={() => picker.current?.click()} />
      <input ref={picker} type="file" multiple hidden onChange={(event) => take(event.currentTarget.files)} />
    </>
  );
  return (
    <div onDragOver={(event) => event.preventDefault()} onDrop={drop}>
      <Card title={<Crumbs sandbox={sandbox} path={here ?? ""} />} aside={tools}>
        <Await loaded={loaded}>
          {(folder) => [
            <Listing sandbox={sandbox} folder={folder} />,
            <Pager
              offset={offset}
              total={folder.total}
              size={PAGE}
              onChange={(offset) => setSearch({ offset })}
            />,
          ]}
        </Await>
      </Card>
    </div>
  );
}

export function Files({ sandbox }: { sandbox: Sandbox }): VNode {
  return sandbox.status === "active" ? (
    <Browser sandbox={sandbox} />
  ) : (
    <Asleep sandbox={sandbox} part="files" />
  );
}
