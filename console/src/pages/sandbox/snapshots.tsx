import type { VNode } from "preact";
import { call, path } from "../../api/client";
import type { Sandbox, Snapshot } from "../../api/types";
import { bytes, shortId } from "../../lib/format";
import { useLoad } from "../../lib/load";
import { Button } from "../../ui/button";
import { FormDialog, confirmFirst, openDialog } from "../../ui/dialog";
import { Field } from "../../ui/fields";
import { Card, When } from "../../ui/layout";
import { Await, Empty } from "../../ui/states";
import { Table } from "../../ui/table";
import { toast } from "../../ui/toast";
import { apiOf } from "../sandboxes/actions";
import { enterNew } from "../sandboxes/create";

const label = ({ name, id }: Snapshot): string => name || shortId(id);

export function Snapshots({ sandbox }: { sandbox: Sandbox }): VNode {
  const api = apiOf(sandbox);
  const loaded = useLoad<Snapshot[]>(`${api}/snapshots?limit=1000`);
  const dialog = (
    <FormDialog
      title="Take a snapshot"
      verb="Take it"
      act={(fields) => call("POST", `${api}/snapshot`, { name: fields("name") || undefined })}
    >
      <Field label="Name">
        <input name="name" maxLength={64} placeholder="Optional" />
      </Field>
    </FormDialog>
  );
  const rollBack = (snapshot: Snapshot): void =>
    confirmFirst(
      "Roll back",
      `to ${label(snapshot)}`,
      "All that has changed in the sandbox since then is lost.",
      async () => {
        await call("POST", `${api}/rollback`, { snapshot_id: snapshot.id });
        toast(`Rolled back to ${label(snapshot)}`);
      },
    );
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
      <Button label="Roll back" icon="again" onClick={() => rollBack(snapshot)} />
      <Button label="Delete" icon="trash" look="bare" onClick={() => remove(snapshot)} />
    </>
  );
  return (
    <Card
      title="Snapshots"
      aside={<Button label="Take a snapshot" icon="camera" onClick={() => openDialog(dialog)} />}
    >
      <Await loaded={loaded}>
        {(snapshots) => (
          <Table
            rows={snapshots}
            id={({ id }) => id}
            empty={
              <Empty icon="camera" title="No snapshots yet">
                Take one to roll back to later, or to start other sandboxes from.
              </Empty>
            }
            columns={[
              ["Name", (snapshot) => <b class="clip">{label(snapshot)}</b>, "wide"],
              ["Holds", (snapshot) => (snapshot.memory_preserved ? "Processes and files" : "Files")],
              ["Size", (snapshot) => bytes(snapshot.size_bytes), "number"],
              ["Taken", (snapshot) => <When time={snapshot.created_at} />, "number"],
              ["", actions, "actions"],
            ]}
          />
        )}
      </Await>
    </Card>
  );
}
