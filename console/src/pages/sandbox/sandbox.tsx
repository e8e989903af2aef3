import type { FunctionComponent, VNode } from "preact";
import { useRef } from "preact/hooks";
import { path } from "../../api/client";
import type { Sandbox } from "../../api/types";
import { useCell } from "../../lib/cell";
import { mebibytes } from "../../lib/format";
import { useLoad } from "../../lib/load";
import { route } from "../../lib/router";
import { Copy } from "../../ui/button";
import { Icon, type IconName } from "../../ui/icon";
import { Page } from "../../ui/layout";
import { Await, Notice } from "../../ui/states";
import { Actions, State, linkTo, listOf, nameOf } from "../sandboxes/actions";
import { Details } from "./details";
import { Files } from "./files";
import { History } from "./history";
import { Network } from "./network";
import { Previews } from "./previews";
import { Screen } from "./screen";
import { Services } from "./services";
import { Snapshots } from "./snapshots";
import { Terminal } from "./terminal";

const TABS: [string, IconName, FunctionComponent<{ sandbox: Sandbox }>?][] = [
  ["Terminal", "terminal"],
  ["Files", "folder", Files],
  ["Screen", "screen", Screen],
  ["Services", "play", Services],
  ["Network", "pulse", Network],
  ["Previews", "globe", Previews],
  ["Snapshots", "camera", Snapshots],
  ["Usage", "bars", History],
  ["Details", "list", Details],
];

function Loaded({ sandbox }: { sandbox: Sandbox }): VNode {
  const wanted = useCell(route).parts[2];
  const [current = "Terminal", , Tab] = TABS.find(([title]) => title.toLowerCase() === wanted) ?? [];
  // Once opened, it keeps its scrollback behind the other tabs.
  const hasTerminal = useRef(false);
  hasTerminal.current ||= !Tab;
  const about = (
    <>
      {sandbox.template} · {sandbox.vcpu_count} vCPU · {mebibytes(sandbox.memory_mib)} ·{" "}
      <span class="mono">{sandbox.id}</span>
      <Copy text={sandbox.id} label="Copy the id" look="bare" />
    </>
  );
  return (
    <Page
      title={nameOf(sandbox)}
      parent={[listOf(sandbox), sandbox.tenant === null ? "Sandboxes" : "Tenants"]}
      badge={<State sandbox={sandbox} />}
      about={about}
      actions={<Actions sandbox={sandbox} />}
    >
      {sandbox.warning && <Notice tone="warn">{sandbox.warning}</Notice>}
      <nav class="tabs" aria-label="Parts of the sandbox">
        {TABS.map(([title, icon]) => (
          <a
            href={`${linkTo(sandbox)}/${title.toLowerCase()}`}
            aria-current={title === current ? "page" : undefined}
          >
            <Icon name={icon} />
            {title}
          </a>
        ))}
      </nav>
      {hasTerminal.current && <Terminal sandbox={sandbox} isShown={!Tab} />}
      {Tab && <Tab sandbox={sandbox} />}
    </Page>
  );
}

export function SandboxPage({ id }: { id: string }): VNode {
  return (
    <Await loaded={useLoad<Sandbox>(path`/sandboxes/${id}`, 2000)}>
      {(sandbox) => <Loaded sandbox={sandbox} />}
    </Await>
  );
}
