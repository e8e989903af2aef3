import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { explain, identity, query } from "../api/client";
import type { Found } from "../api/types";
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

function commands(): Option[] {
  const sections = identity.value ? sectionsFor(identity.value) : [];
  return [
    ...sections.map(({ name, title, icon }) => ({ title, icon, act: () => go(`#/${name}`) })),
    {
      title: "Open a terminal",
      icon: "terminal",
      act: () => openTerminal().catch((error: unknown) => toast(explain(error), true)),
    },
    { title: "New sandbox", icon: "plus", act: () => openDialog(<NewSandbox />) },
    { title: "Switch theme", icon: "moon", act: toggleTheme },
  ];
}

/** Reaches any page, sandbox or tenant from the keyboard. */
export function Palette(): VNode {
  const [{ text, chosen }, setState] = useState({ text: "", chosen: 0 });
  const q = useSettled(text.trim());
  const found = useLoad<Found>(q ? `/console/sandboxes${query({ q, limit: 8 })}` : null).data;
  const options: Option[] = [
    ...commands().filter(({ title }) => title.toLowerCase().includes(text.trim().toLowerCase())),
    ...((text && found?.sandboxes) || []).map((sandbox): Option => ({
      title: nameOf(sandbox),
      icon: sandbox.tenant === null ? "box" : "people",
      note: sandbox.status,
      act: () => go(linkTo(sandbox)),
    })),
  ];
  const pick = (option?: Option): void => {
    if (option) closeDialog();
    option?.act();
  };
  const press = (event: KeyboardEvent): void => {
    const step = { ArrowDown: 1, ArrowUp: options.length - 1 }[event.key];
    if (step) setState({ text, chosen: (chosen + step) % options.length || 0 });
    else if (event.key === "Enter") pick(options[chosen]);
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
        onInput={(event) => setState({ text: event.currentTarget.value, chosen: 0 })}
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
      {!options.length && <p class="muted">Nothing matches.</p>}
    </div>
  );
}
