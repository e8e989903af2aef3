import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { call, path } from "../api/client";
import type { Secret } from "../api/types";
import { useLoad } from "../lib/load";
import { Button } from "../ui/button";
import { type Fields, FormDialog, confirmFirst, openDialog } from "../ui/dialog";
import { Field, words } from "../ui/fields";
import { Card, Chips, Page, When } from "../ui/layout";
import { Await, Empty } from "../ui/states";
import { Table } from "../ui/table";
import { toast } from "../ui/toast";

function Value(): VNode {
  return (
    <Field label="Value" hint="It is stored encrypted, and never shown again.">
      <input name="value" type="password" autocomplete="off" required />
    </Field>
  );
}

function NewSecret(): VNode {
  const providers = useLoad<{ name: string; display: string; hosts: string[] }[]>("/providers").data;
  const [provider, setProvider] = useState("");
  const act = (fields: Fields): Promise<void> => {
    const auth = fields("header") ? { type: "api-key", header: fields("header") } : { type: "bearer" };
    return call("POST", "/secrets", {
      name: fields("name"),
      value: fields("value"),
      ...(provider ? { provider } : { hosts: words(fields("hosts")), auth }),
    });
  };
  const hosts = providers?.find(({ name }) => name === provider)?.hosts.join(", ");
  return (
    <FormDialog title="New secret" verb="Save" act={act}>
      <Field label="Name">
        <input name="name" required />
      </Field>
      <Value />
      <Field label="Provider" hint={hosts && `Sent only to ${hosts}.`}>
        <select onChange={(event) => setProvider(event.currentTarget.value)}>
          <option value="">Hosts that I name</option>
          {providers?.map(({ name, display }) => (
            <option value={name}>{display}</option>
          ))}
        </select>
      </Field>
      {!provider && (
        <div class="pair">
          <Field label="Hosts">
            <input name="hosts" placeholder="api.example.com" required />
          </Field>
          <Field label="Header">
            <input name="header" placeholder="Authorization: Bearer" />
          </Field>
        </div>
      )}
    </FormDialog>
  );
}

function Actions({ name }: { name: string }): VNode {
  const api = path`/secrets/${name}`;
  const replace = async (fields: Fields): Promise<void> => {
    await call("PATCH", api, { value: fields("value") });
    toast("The next request uses the new value");
  };
  const dialog = (
    <FormDialog title={`A new value for ${name}`} verb="Save" act={replace}>
      <Value />
    </FormDialog>
  );
  const remove = (): void =>
    confirmFirst("Delete", name, "Its stand-ins stop working at once, in every sandbox.", () =>
      call("DELETE", api),
    );
  return (
    <>
      <Button label="Replace the value" icon="edit" look="bare" onClick={() => openDialog(dialog)} />
      <Button label="Delete" icon="trash" look="bare" onClick={remove} />
    </>
  );
}

export function Secrets(): VNode {
  const loaded = useLoad<Secret[]>("/secrets");
  const add = (
    <Button label="New secret" icon="plus" look="primary" onClick={() => openDialog(<NewSecret />)} />
  );
  return (
    <Page
      title="Secrets"
      about="A sandbox gets a stand-in. The gateway puts the real value into requests to the secret’s hosts."
      actions={add}
    >
      <Card>
        <Await loaded={loaded}>
          {(secrets) => (
            <Table
              rows={secrets}
              id={({ id }) => id}
              empty={
                <Empty icon="lock" title="No secrets yet">
                  Add one, and then bind it to a variable in a sandbox’s Details.
                </Empty>
              }
              columns={[
                ["Name", ({ name }) => <b class="clip">{name}</b>],
                ["Kind", (secret) => secret.provider_shortcut ?? secret.auth_type],
                ["Hosts", ({ hosts }) => <Chips texts={hosts} most={4} />, "wide"],
                ["Last used", (secret) => <When time={secret.last_used_at} />, "number"],
                ["Changed", (secret) => <When time={secret.updated_at} />, "number"],
                ["", ({ name }) => <Actions name={name} />, "actions"],
              ]}
            />
          )}
        </Await>
      </Card>
    </Page>
  );
}
