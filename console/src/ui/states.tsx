import type { ComponentChildren, VNode } from "preact";
import { ApiError, explain } from "../api/client";
import { type Loaded, refresh } from "../lib/load";
import { Button } from "./button";
import { Icon, type IconName } from "./icon";

export type Tone = "good" | "warn" | "bad" | "plain";

export function Notice({ tone, children }: { tone: Tone; children: ComponentChildren }): VNode {
  return (
    <div class={`notice ${tone}`} role="alert">
      <Icon name="alert" />
      <span>{children}</span>
    </div>
  );
}

interface EmptyProps {
  icon: IconName;
  title: string;
  action?: ComponentChildren;
  children?: ComponentChildren;
}

export function Empty({ icon, title, action, children }: EmptyProps): VNode {
  return (
    <div class="empty">
      <Icon name={icon} />
      <h3>{title}</h3>
      {children && <p>{children}</p>}
      {action}
    </div>
  );
}

/** Shows what was loaded, or why it was not. Through an outage it keeps the last data, and says so. */
export function Await<T>({
  loaded: { data, error },
  children,
}: {
  loaded: Loaded<T>;
  children: (data: T) => ComponentChildren;
}): VNode {
  const isFinal = error instanceof ApiError && [400, 403, 404].includes(error.status);
  if (error && (data === undefined || isFinal)) {
    return (
      <Empty
        icon="alert"
        title="This could not be loaded"
        action={<Button label="Try again" icon="again" onClick={refresh} />}
      >
        {explain(error)}.
      </Empty>
    );
  }
  return (
    <>
      {error ? <Notice tone="warn">{explain(error)}. What you see may be out of date.</Notice> : null}
      {data === undefined ? <div class="loading" role="status" aria-label="Loading" /> : children(data)}
    </>
  );
}
