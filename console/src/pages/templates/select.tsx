import type { VNode } from "preact";
import type { Template } from "../../api/types";
import { useLoad } from "../../lib/load";

/** The empty value is the gateway's default. Without `onChange` it is a form's `template` field. */
export function TemplateSelect({
  value,
  onChange,
}: {
  value?: string;
  onChange?: (name: string) => void;
}): VNode {
  const ready = useLoad<Template[]>("/templates").data?.filter(({ status }) => status === "ready") ?? [];
  const names = new Set([...ready.map(({ name }) => name), ...(value ? [value] : [])]);
  return (
    <select
      name="template"
      aria-label="Template"
      value={value}
      onChange={(event) => onChange?.(event.currentTarget.value)}
    >
      <option value="">Default template</option>
      {[...names].map((name) => (
        <option key={name}>{name}</option>
      ))}
    </select>
  );
}
