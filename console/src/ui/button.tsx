import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { explain } from "../api/client";
import { refresh } from "../lib/load";
import { Icon, type IconName } from "./icon";
import { toast } from "./toast";

interface Props {
  label: string;
  icon?: IconName;
  /** `bare` shows the icon alone. */
  look?: "primary" | "danger" | "bare";
  disabled?: boolean;
  /** Whether a double click is two clicks. */
  repeats?: boolean;
  /** If it returns a promise, the button waits for it, shows its failure and refreshes the page. */
  onClick: () => unknown;
}

export function Button({ label, icon, look, disabled, repeats, onClick }: Props): VNode {
  const [isBusy, setBusy] = useState(false);
  const click = async ({ detail: clicks }: MouseEvent): Promise<void> => {
    const work = isBusy || (clicks > 1 && !repeats) || onClick();
    if (!(work instanceof Promise)) return;
    setBusy(true);
    await work.catch((error: unknown) => toast(explain(error), true));
    setBusy(false);
    refresh();
  };
  const name = look === "bare" ? label : undefined;
  return (
    <button
      type="button"
      class={`button ${look ?? ""}`}
      title={name}
      aria-label={name}
      aria-busy={isBusy}
      disabled={disabled}
      onClick={click}
    >
      {icon && <Icon name={icon} />}
      {!name && label}
    </button>
  );
}

async function copy(text: string): Promise<void> {
  if (isSecureContext) return navigator.clipboard.writeText(text);
  // Over plain HTTP there is only the older way.
  const fill = (event: ClipboardEvent): void => {
    event.clipboardData?.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill, { once: true });
  if (!document.execCommand("copy")) throw new Error("the browser refused to copy");
}

export function Copy({
  text,
  label = "Copy",
  look,
}: { text: string | (() => Promise<string>) } & Partial<Pick<Props, "label" | "look">>): VNode {
  const [isDone, setDone] = useState(false);
  const click = async (): Promise<void> => {
    await copy(typeof text === "string" ? text : await text());
    setDone(true);
    setTimeout(() => setDone(false), 1500);
  };
  return <Button label={label} look={look} icon={isDone ? "check" : "copy"} onClick={click} />;
}
