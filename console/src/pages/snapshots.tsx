import type { ComponentChildren, VNode } from "preact";
import { call, path, query } from "../api/client";
import type { Snapshot } from "../api/types";
import { bytes, shortId } from "../lib/format";
import { useLoad } from "../lib/load";
import { Button } from "../ui/button";
import { confirmFirst } from "../ui/dialog";
import { Card, Page, When } from "../ui/layout";
import { Await, Empty } from "../ui/states";
import { PAGE, Table, useOffsetPages } from "../ui/table";
import { enterNew } from "./sandboxes/create";

export const label = ({ name, id }: Snapshot): string => name || shortId(id);

/** `more` gives further buttons for a row. Without it, the list is of more than one sandbox. */
export function SnapshotList({
  api,
  more,
}: {
  api: string;
  more?: (snapshot: Snapshot) => ComponentChildren;
}): VNode {
  const [offset, pager] = useOffsetPages(api);
  const loaded = useLoad<Snapshot[]>(`${api}${query({ offset, limit: PAGE })}`);
  const remove = (snapshot: Snapshot): void =>
    confirmFirst("Delete", label(snapshot), "Sandboxes that were made from it stay.", () =>
      call("DELETE", path`/snapshots/${snapshot.id}`),
    );
  const actions = (snapshot: Snapshot): VNode => (
    <>
      <Button
        label="New sandbox"
        icon="fork"
        onClick={() => enterNew({ from_snapshot: snapshot.id, name: label(snapshot) })}
      />
      {more?.(snapshot)}
      <Button label="Delete" icon="trash" look="bare" onClick={() => remove(snapshot)} />
    </>
  );
  const origin = ({ sandbox_id: target }: Snapshot): VNode => (
    <a class="name mono" href={`#/audit${query({ target })}`} title="Its history">
      {shortId(target)}
    </a>
  );
  return (
    <Await loaded={loaded}>
      {(snapshots) => [
        <Table
          rows={snapshots}
          id={({ id }) => id}
          empty={
            <Empty icon="camera" title="No snapshots yet">
              Take one of a sandbox to roll back to later, or to start other sandboxes from.
            </Empty>
          }
          columns={[
            ["Name", (snapshot) => <b class="clip">{label(snapshot)}</b>, "wide"],
            !more && ["Sandbox", origin],
            ["Holds", (snapshot) => (snapshot.memory_preserved ? "Processes and files" : "Files")],
            ["Size", (snapshot) => bytes(snapshot.size_bytes), "number"],
            ["Taken", (snapshot) => <When time={snapshot.created_at} />, "number"],
            ["", actions, "actions"],
          ]}
        />,
        pager(snapshots),
      ]}
    </Await>
  );
}

export function AllSnapshots(): VNode {
  return (
    <Page title="Snapshots" about="Your team’s snapshots, newest first. Each outlives its sandbox.">
      <Card>
        <SnapshotList api="/snapshots" />
      </Card>
    </Page>
  );
}
