import type { VNode } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import { call, explain, path, query } from "../../api/client";
import type { Template } from "../../api/types";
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

async function behind({ name, version }: Template): Promise<Tenant[]> {
  const found: Tenant[] = [];
  for (let after: string | null = ""; after !== null;) {
    const page: { tenants: Tenant[]; next: string | null } = await call(
      "GET",
      `/tenants${query({ after, limit: 1000 })}`,
    );
    found.push(...page.tenants.filter((it) => it.template === name && it.template_version !== version));
    after = page.next;
  }
  return found;
}

export function Rollout({ template }: { template: Template }): VNode {
  const [[progress, setProgress], isOpen] = [useState(""), useRef(true)];
  useEffect(() => () => (isOpen.current = false), []);
  const act = async (fields: Fields): Promise<void> => {
    const [tenants, waits] = [await behind(template), fields("when") === "wake"];
    for (const [index, { key, sandbox_id: id }] of tenants.entries()) {
      if (!isOpen.current) return;
      setProgress(`${count(index)} of ${count(tenants.length)} are done.`);
      await call("POST", path`/sandboxes/${id}/upgrade`, {
        drop: lines(fields("drop")),
        at_next_wake: waits,
      }).catch((error: unknown) => {
        throw new Error(`It stopped at ${key}. ${explain(error)}`);
      });
    }
    toast(`${waits ? "To be upgraded" : "Upgraded"}: ${plural(tenants.length, "tenant")}`);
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
