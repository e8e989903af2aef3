import type { VNode } from "preact";
import { call } from "../../api/client";
import type { Sandbox, Snapshot } from "../../api/types";
import { Button } from "../../ui/button";
import { FormDialog, confirmFirst, openDialog } from "../../ui/dialog";
import { Field } from "../../ui/fields";
import { Card } from "../../ui/layout";
import { toast } from "../../ui/toast";
import { apiOf } from "../sandboxes/actions";
import { SnapshotList, label } from "../snapshots";

export function Snapshots({ sandbox }: { sandbox: Sandbox }): VNode {
  const api = apiOf(sandbox);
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
  return (
    <Card
      title="Snapshots"
      aside={<Button label="Take a snapshot" icon="camera" onClick={() => openDialog(dialog)} />}
    >
      <SnapshotList
        api={`${api}/snapshots`}
        more={(snapshot) => <Button label="Roll back" icon="again" onClick={() => rollBack(snapshot)} />}
      />
    </Card>
  );
}
