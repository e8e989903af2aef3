import type { VNode } from "preact";
import type { Sandbox } from "../../api/types";
import { EventList } from "../events/list";
import { Daily } from "../usage/daily";

/** A tenant's history includes that of the sandboxes which had its key before. */
export function History({ sandbox: { id, tenant } }: { sandbox: Sandbox }): VNode {
  const filter: Record<string, string> = tenant === null ? { sandbox_id: id } : { tenant };
  return (
    <div class="stack">
      <Daily filter={filter} />
      <EventList filter={filter} />
    </div>
  );
}
