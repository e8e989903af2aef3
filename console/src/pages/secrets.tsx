import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { call, path } from "../api/client";
import type { Secret } from "../api/types";
import { useLoad } from "../lib/load";
import { Button } from "../ui/button";
import { type Fields, FormDialog, confirmFirst, openDialog } from "../ui/dialog";
import { Field, pairs, words } from "../ui/fields";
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

const FORMS = {
  bearer: "Authorization: Bearer",
  basic: "Authorization: Basic",
  "api-key": "A header that I name",
  custom: "Several headers",
};

function authOf(fields: Fields): object {
  const [type, prefix] = [fields("type"), fields("prefix")];
  if (type === "basic") return { type, username: fields("username") || undefined };
  if (type === "api-key")
    return { type, header: fields("header"), prefix: prefix ? `${prefix} ` : undefined };
  return type === "custom" ? { type, headers: pairs(fields("headers"), "headers") } : { type };
}

/** Gives the headers that a request gets. */
function sentAs({
  auth_config: { type, header, prefix = "", username = "…", headers = {} },
}: Secret): string[] {
  if (type === "bearer") return ["Authorization: Bearer …"];
  if (type === "basic") return [`Authorization: Basic ${username}:…`];
  if (type === "api-key") return [`${header}: ${prefix}…`];
  return type === "custom" ? Object.entries(headers).map((pair) => pair.join(": ")) : ["by host"];
}

function Auth(): VNode {
  const [form, setForm] = useState("bearer");
  return (
    <>
      <div class="pair">
        <Field label="Hosts">
          <input name="hosts" placeholder="api.example.com" required />
        </Field>
        <Field label="Sent as">
          <select name="type" onChange={(event) => setForm(event.currentTarget.value)}>
            {Object.entries(FORMS).map(([type, caption]) => (
              <option value={type}>{caption}</option>
            ))}
          </select>
        </Field>
      </div>
      {form === "basic" && (
        <Field label="User" hint="The value is this user’s password.">
          <input name="username" placeholder="The one that the program sends" />
        </Field>
      )}
      {form === "api-key" && (
        <div class="pair">
          <Field label="Header">
            <input name="header" placeholder="X-API-Key" required />
          </Field>
          <Field label="Word before the value">
            <input name="prefix" placeholder="None" />
          </Field>
        </div>
      )}
      {form === "custom" && (
        <Field label="Headers" hint="One name=text on each line. {{ value }} stands for the value.">
          <textarea name="headers" rows={3} placeholder="X-Token={{ value }}" required />
        </Field>
      )}
    </>
  );
}

function NewSecret(): VNode {
  const providers = useLoad<{ name: string; display: string; hosts: string[] }[]>("/providers").data;
  const [provider, setProvider] = useState("");
  const act = (fields: Fields): Promise<void> => {
    return call("POST", "/secrets", {
      name: fields("name"),
      value: fields("value"),
      ...(provider ? { provider } : { hosts: words(fields("hosts")), auth: authOf(fields) }),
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
      {!provider && <Auth />}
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
                ["Sent as", (secret) => <Chips texts={sentAs(secret)} most={1} />],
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
