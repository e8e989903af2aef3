import type { ComponentChildren, VNode } from "preact";
import { useEffect } from "preact/hooks";
import { ago } from "../lib/format";
import type { Tone } from "./states";

interface PageProps {
  title: string;
  /** The address and name of the list that this page is from. */
  parent?: [string, string];
  badge?: ComponentChildren;
  about?: ComponentChildren;
  actions?: ComponentChildren;
  children: ComponentChildren;
}

export function Page({ title, parent, badge, about, actions, children }: PageProps): VNode {
  useEffect(() => {
    document.title = `${title} · Simmer`;
  }, [title]);
  return (
    <>
      <header class="page-head">
        <div>
          <div class="row">
            {parent && (
              <a class="parent" href={parent[0]}>
                {parent[1]}
              </a>
            )}
            <h1 class="clip">{title}</h1>
            {badge}
          </div>
          {about && <div class="about">{about}</div>}
        </div>
        <div class="row">{actions}</div>
      </header>
      {children}
    </>
  );
}

export function Card({
  title,
  aside,
  children,
}: {
  title?: ComponentChildren;
  aside?: ComponentChildren;
  children: ComponentChildren;
}): VNode {
  return (
    <section class="card">
      {title && (
        <header>
          {typeof title === "string" ? <h2>{title}</h2> : title}
          <div class="row">{aside}</div>
        </header>
      )}
      {children}
    </section>
  );
}

export function Facts({ facts }: { facts: Record<string, ComponentChildren> }): VNode {
  const rows = Object.entries(facts).filter(([, value]) => value != null);
  return <dl class="facts">{rows.map(([name, value]) => [<dt>{name}</dt>, <dd>{value}</dd>])}</dl>;
}

const TONES: [Tone, string[]][] = [
  ["good", ["active", "ready", "allowed", "running"]],
  ["warn", ["pausing", "resuming", "pending", "building", "snapshotting", "starting", "restarting"]],
  ["bad", ["failed", "blocked", "revoked"]],
];

export function Badge({ text, tone }: { text: string; tone?: Tone }): VNode {
  return (
    <span class={`badge ${tone ?? TONES.find(([, texts]) => texts.includes(text))?.[0] ?? "plain"}`}>
      {text}
    </span>
  );
}

export function Chips({ texts, most = Infinity }: { texts: string[]; most?: number }): VNode {
  return (
    <span class="chips">
      {texts.slice(0, most).map((text) => (
        <code class="clip" title={text}>
          {text}
        </code>
      ))}
      {texts.length > most && <small>+{texts.length - most}</small>}
    </span>
  );
}

export function When({ time }: { time: string | null | undefined }): VNode {
  if (!time) return <span class="muted">never</span>;
  return (
    <time class="muted" dateTime={time} title={new Date(time).toLocaleString()}>
      {ago(time)}
    </time>
  );
}
