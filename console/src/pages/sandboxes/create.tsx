import type { VNode } from "preact";
import { call, path, putNew } from "../../api/client";
import type { Sandbox } from "../../api/types";
import { go } from "../../lib/router";
import { type Fields, FormDialog } from "../../ui/dialog";
import { Field, pairs } from "../../ui/fields";
import { TemplateSelect } from "../templates/select";
import { linkTo } from "./actions";

/** Creates a sandbox, and goes to its terminal. */
export async function enterNew(request: object): Promise<void> {
  go(linkTo(await call<Sandbox>("POST", "/sandboxes", request)));
}

export const openTerminal = (): Promise<void> =>
  enterNew({ name: `shell-${Math.random().toString(36).slice(2, 6)}` });

function Settings(): VNode {
  return (
    <>
      <Field label="Template">
        <TemplateSelect />
      </Field>
      <Field label="Metadata" hint="One key=value on each line. You can search by these.">
        <textarea name="metadata" rows={3} placeholder="plan=pro" />
      </Field>
    </>
  );
}

export function NewSandbox(): VNode {
  const act = (fields: Fields): Promise<void> =>
    enterNew({
      name: fields("name") || undefined,
      from_template: fields("template") || undefined,
      metadata: pairs(fields("metadata")),
    });
  return (
    <FormDialog title="New sandbox" verb="Create" act={act}>
      <Field label="Name">
        <input name="name" maxLength={64} placeholder="Optional" />
      </Field>
      <Settings />
    </FormDialog>
  );
}

export function NewTenant(): VNode {
  const act = async (fields: Fields): Promise<void> => {
    const settings = { template: fields("template") || undefined, metadata: pairs(fields("metadata")) };
    go(linkTo(await putNew<Sandbox>(path`/tenants/${fields("key")}`, settings)));
  };
  return (
    <FormDialog title="New tenant" verb="Create" act={act}>
      <Field label="Key" hint="Your own name for it, such as a user’s id.">
        <input name="key" required />
      </Field>
      <Settings />
    </FormDialog>
  );
}
