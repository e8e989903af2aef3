import type { VNode } from "preact";
import type { Sandbox } from "../../api/types";
import { Button } from "../../ui/button";
import { Card } from "../../ui/layout";
import { Empty } from "../../ui/states";
import { wake } from "../sandboxes/actions";

/** Stands in for a part that only an active sandbox can show. */
export function Asleep({ sandbox, part }: { sandbox: Sandbox; part: string }): VNode {
  const action = <Button label="Wake it" icon="play" look="primary" onClick={() => wake(sandbox)} />;
  return (
    <Card>
      <Empty icon="pause" title="The sandbox is paused" action={action}>
        It must be awake to show its {part}.
      </Empty>
    </Card>
  );
}
