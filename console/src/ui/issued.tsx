import type { VNode } from "preact";
import { Button, Copy } from "./button";
import { closeDialog } from "./dialog";

/** A dialog for a secret that is shown only once. */
export function Issued({ why, secret }: { why: string; secret: string }): VNode {
  return (
    <div class="form">
      <h2 id="dialog-title">Copy the key now</h2>
      <p class="muted">{why}</p>
      <code class="issued">{secret}</code>
      <footer>
        <Copy text={secret} look="primary" />
        <Button label="Done" onClick={closeDialog} />
      </footer>
    </div>
  );
}
