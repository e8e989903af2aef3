import type { VNode } from "preact";
import { call, path } from "../../api/client";
import type { Sandbox, Secret } from "../../api/types";
import { duration, plural, shortId } from "../../lib/format";
import { useLoad } from "../../lib/load";
import { Button } from "../../ui/button";
import { type Fields, FormDialog, openDialog } from "../../ui/dialog";
import { Field, numberOrNull, pairs } from "../../ui/fields";
import { Badge, Card, Chips, Facts, When } from "../../ui/layout";
import { Empty } from "../../ui/states";
import { Table } from "../../ui/table";
import { apiOf } from "../sandboxes/actions";
import { metadataOf } from "../sandboxes/list";
import { Machine } from "./machine";

function Edit({ sandbox }: { sandbox: Sandbox }): VNode {
  const metadata = metadataOf(sandbox.metadata).join("\n");
  const act = (fields: Fields): Promise<void> =>
    call("PATCH", apiOf(sandbox), {
      name: fields("name"),
      // Not every value survives being written as a line.
      metadata: fields("metadata") === metadata.trim() ? undefined : pairs(fields("metadata")),
      idle_pause_seconds: numberOrNull(fields("idle_pause_seconds")),
    });
  return (
    <FormDialog title="Edit the sandbox" verb="Save" act={act}>
      <Field label="Name">
        <input name="name" maxLength={64} defaultValue={sandbox.name} />
      </Field>
      <Field label="Metadata" hint="One key=value on each line.">
        <textarea name="metadata" rows={4} defaultValue={metadata} />
      </Field>
      <Field
        label="Pause when idle for (seconds)"
        hint="0 is never. Leave it empty for the gateway’s setting."
      >
        <input
          name="idle_pause_seconds"
          type="number"
          min={0}
          step="any"
          defaultValue={String(sandbox.idle_pause_seconds ?? "")}
        />
      </Field>
    </FormDialog>
  );
}

function Bind({ sandbox }: { sandbox: Sandbox }): VNode {
  const secrets = useLoad<Secret[]>("/secrets").data;
  const act = (fields: Fields): Promise<void> =>
    call("POST", `${apiOf(sandbox)}/secrets`, {
      env_key: fields("env_key"),
      secret_name: fields("secret_name"),
    });
  return (
    <FormDialog title="Bind a secret" verb="Bind" act={act}>
      <Field label="Variable" hint="New processes find a stand-in there.">
        <input name="env_key" placeholder="API_KEY" required />
      </Field>
      <Field
        label="Secret"
        hint={secrets?.length === 0 ? "There is none yet. Add one on the Secrets page." : undefined}
      >
        <select name="secret_name" required>
          {secrets?.map(({ name }) => (
            <option>{name}</option>
          ))}
        </select>
      </Field>
    </FormDialog>
  );
}

function Recovered({ time }: { time: string }): VNode {
  return (
    <>
      From its upload of <time dateTime={time}>{new Date(time).toLocaleString()}</time>, after its host was
      lost
    </>
  );
}

export function Details({ sandbox }: { sandbox: Sandbox }): VNode {
  const { idle_pause_seconds: idle, timeout_seconds: timeout, auto_delete_at: deletion } = sandbox;
  const [metadata, rescued] = [metadataOf(sandbox.metadata), sandbox.rescued_snapshot_id];
  const facts = {
    Name: sandbox.name || null,
    Tenant: sandbox.tenant,
    Backend: sandbox.backend,
    Host: sandbox.host,
    Created: new Date(sandbox.created_at).toLocaleString(),
    Uploaded: sandbox.uploaded_at && <When time={sandbox.uploaded_at} />,
    Recovered: sandbox.recovered_from && <Recovered time={sandbox.recovered_from} />,
    "Rescued files": rescued && <a href="#/snapshots">In the snapshot {shortId(rescued)}</a>,
    "Killed for memory": sandbox.oom_kills ? plural(sandbox.oom_kills, "time") : null,
    "Idle pause": idle === null ? "The gateway’s setting" : idle ? `After ${duration(idle * 1000)}` : "Never",
    Timeout: timeout && duration(timeout * 1000),
    "To be deleted": deletion && new Date(deletion).toLocaleString(),
    Metadata: metadata.length ? <Chips texts={metadata} /> : null,
  };
  const unbind = (variable: string): Promise<void> =>
    call("DELETE", apiOf(sandbox) + path`/secrets/${variable}`);
  return (
    <div class="columns top">
      <Card
        title="Details"
        aside={<Button label="Edit" icon="edit" onClick={() => openDialog(<Edit sandbox={sandbox} />)} />}
      >
        <Facts facts={facts} />
      </Card>
      <Machine sandbox={sandbox} />
      <Card
        title="Secrets"
        aside={
          <Button label="Bind a secret" icon="plus" onClick={() => openDialog(<Bind sandbox={sandbox} />)} />
        }
      >
        <Table
          rows={sandbox.secrets}
          id={(bound) => bound.env_key}
          empty={
            <Empty icon="lock" title="No secret is bound">
              A bound secret lets the sandbox call an API without ever holding the key.
            </Empty>
          }
          columns={[
            ["Variable", (bound) => <span class="mono clip">{bound.env_key}</span>],
            [
              "Secret",
              (bound) => (
                <>
                  {bound.secret_name} {bound.revoked && <Badge text="revoked" />}
                </>
              ),
              "wide",
            ],
            [
              "",
              (bound) => (
                <Button label="Unbind" icon="trash" look="bare" onClick={() => unbind(bound.env_key)} />
              ),
              "actions",
            ],
          ]}
        />
      </Card>
    </div>
  );
}
