import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { call, explain, identity, query } from "../api/client";
import type { Found, Sandbox } from "../api/types";
import { useLoad, useSettled } from "../lib/load";
import { go } from "../lib/router";
import { toggleTheme } from "../lib/theme";
import { linkTo, nameOf } from "../pages/sandboxes/actions";
import { NewSandbox, openTerminal } from "../pages/sandboxes/create";
import { closeDialog, openDialog } from "../ui/dialog";
import { Icon, type IconName } from "../ui/icon";
import { toast } from "../ui/toast";
import { sectionsFor } from "./sections";

interface Option {
  title: string;
  icon: IconName;
  note?: string;
  act: () => unknown;
}

const complain = (error: unknown): void => toast(explain(error), true);

function commands(): Option[] {
  const sections = identity.value ? sectionsFor(identity.value) : [];
  return [
    ...sections.map(({ name, title, icon }) => ({ title, icon, act: () => go(`#/${name}`) })),
    {
      title: "Open a terminal",
      icon: "terminal",
      act: () => openTerminal().catch(complain),
    },
    { title: "New sandbox", icon: "plus", act: () => openDialog(<NewSandbox />) },
    { title: "Switch theme", icon: "moon", act: toggleTheme },
  ];
}

const matching = (text: string): Option[] =>
  commands().filter(({ title }) => title.toLowerCase().includes(text.toLowerCase()));

const searchFor = (q: string): string => `/console/sandboxes${query({ q, limit: 8 })}`;

const optionFor = (sandbox: Sandbox): Option => ({
  title: nameOf(sandbox),
  icon: sandbox.tenant === null ? "box" : "people",
  note: sandbox.status,
  act: () => go(linkTo(sandbox)),
});

/** Reaches any page, sandbox or tenant from the keyboard. */
export function Palette(): VNode {
  const [{ text, chosen }, setState] = useState({ text: "", chosen: 0 });
  const q = useSettled(text);
  const { data, from } = useLoad<Found>(q ? searchFor(q) : null);
  // Hits for what was typed earlier must not be picked for what is typed now.
  const found = from === searchFor(text) ? data : undefined;
  const options: Option[] = [...matching(text), ...(found?.sandboxes ?? []).map(optionFor)];
  const pick = (option?: Option): void => {
    if (option) closeDialog();
    option?.act();
  };
  const enter = async (typed: string): Promise<void> => {
    if (typed === text && (found || options[chosen])) return pick(options[chosen]);
    const command = matching(typed)[0];
    pick(command ?? (await call<Found>("GET", searchFor(typed))).sandboxes.map(optionFor)[0]);
  };
  const press = (event: KeyboardEvent): void => {
    const step = { ArrowDown: 1, ArrowUp: options.length - 1 }[event.key];
    if (step) setState({ text, chosen: (chosen + step) % options.length || 0 });
    else if (event.key === "Enter") enter((event.target as HTMLInputElement).value.trim()).catch(complain);
    else return;
    event.preventDefault();
  };
  return (
    <div class="palette">
      <h2 id="dialog-title" hidden>
        Jump to
      </h2>
      <input
        role="combobox"
        aria-label="Jump to"
        aria-expanded
        aria-controls="options"
        aria-activedescendant={`option-${chosen}`}
        placeholder="A page, a sandbox, a tenant, or key=value"
        onInput={(event) => setState({ text: event.currentTarget.value.trim(), chosen: 0 })}
        onKeyDown={press}
      />
      <ul id="options" role="listbox">
        {options.map((option, at) => (
          <li id={`option-${at}`} role="option" aria-selected={at === chosen} onClick={() => pick(option)}>
            <Icon name={option.icon} />
            <span class="clip">{option.title}</span>
            <small>{option.note}</small>
          </li>
        ))}
      </ul>
      {!options.length && <p class="muted">{found ? "Nothing matches." : "Searching…"}</p>}
    </div>
  );
}
