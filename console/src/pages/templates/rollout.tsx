import type { VNode } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import { ApiError, call, explain, path, query } from "../../api/client";
import type { Template, Upgraded } from "../../api/types";
import { count, plural } from "../../lib/format";
import { type Fields, FormDialog } from "../../ui/dialog";
import { Field, lines } from "../../ui/fields";
import { toast } from "../../ui/toast";
import { Drop } from "../sandbox/machine";

interface Tenant {
  key: string;
  sandbox_id: string;
  template: string;
  template_version: string;
}

/** With files to drop, a tenant that has the version may still have some. */
async function behind({ name, version }: Template, drops: boolean): Promise<Tenant[]> {
  const found: Tenant[] = [];
  for (let after: string | null = ""; after !== null;) {
    const page: { tenants: Tenant[]; next: string | null } = await call(
      "GET",
      `/tenants${query({ after, limit: 1000 })}`,
    );
    found.push(
      ...page.tenants.filter((it) => it.template === name && (drops || it.template_version !== version)),
    );
    after = page.next;
  }
  return found;
}

const isDeleted = (id: string): Promise<boolean> =>
  call("GET", path`/sandboxes/${id}`).then(
    () => false,
    (error: unknown) => error instanceof ApiError && error.status === 404,
  );

export function Rollout({ template }: { template: Template }): VNode {
  const [[progress, setProgress], isOpen] = [useState(""), useRef(true)];
  useEffect(() => () => (isOpen.current = false), []);
  const act = async (fields: Fields): Promise<void> => {
    const [drop, waits] = [lines(fields("drop")), fields("when") === "wake"];
    const tenants = await behind(template, drop.length > 0);
    let [done, hiding] = [0, 0];
    for (const [index, { key, sandbox_id: id }] of tenants.entries()) {
      if (!isOpen.current) return;
      setProgress(`${count(index)} of ${count(tenants.length)} are done.`);
      try {
        const reply = await call<Upgraded>("POST", path`/sandboxes/${id}/upgrade`, {
          drop,
          at_next_wake: waits,
        });
        done += Number(waits || reply.upgraded);
        hiding += Number(reply.hiding_count > 0);
      } catch (error) {
        if (!(await isDeleted(id)))
          throw new Error(`It stopped at ${key}. ${explain(error)}`, { cause: error });
      }
    }
    const note = hiding ? `. In ${count(hiding)}, their own files hide changed ones` : "";
    toast(`${waits ? "To be upgraded" : "Upgraded"}: ${plural(done, "tenant")}${note}`);
  };
  return (
    <FormDialog title={`Upgrade the tenants of ${template.name}`} verb="Roll out" act={act}>
      <Field label="When" hint="It stops at the first failure, or when you close this.">
        <select name="when">
          <option value="now">Now, one at a time</option>
          <option value="wake">Each when it next wakes</option>
        </select>
      </Field>
      <Drop />
      <p class="muted" role="status">
        {progress}
      </p>
    </FormDialog>
  );
}
