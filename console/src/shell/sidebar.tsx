import type { VNode } from "preact";
import { signOut } from "../api/session";
import type { Identity } from "../api/types";
import { useCell } from "../lib/cell";
import { theme, toggleTheme } from "../lib/theme";
import { openTerminal } from "../pages/sandboxes/create";
import { Button } from "../ui/button";
import { openDialog } from "../ui/dialog";
import { Icon } from "../ui/icon";
import { Palette } from "./palette";
import { sectionsFor } from "./sections";

export function Sidebar({ me, current }: { me: Identity; current: string }): VNode {
  const isDark = useCell(theme) === "dark";
  return (
    <aside class="sidebar">
      <button class="button skip" onClick={() => document.querySelector("main")?.focus()}>
        Skip to the page
      </button>
      <a class="brand" href="#/">
        <img src="/console/assets/icon.svg" alt="" />
        Simmer
      </a>
      <button class="button jump" onClick={() => openDialog(<Palette />)}>
        <Icon name="search" />
        Jump to…
        <kbd>{navigator.userAgent.includes("Mac") ? "⌘K" : "Ctrl K"}</kbd>
      </button>
      <nav aria-label="Pages">
        {sectionsFor(me).map(({ name, title, icon }) => (
          <a href={`#/${name}`} aria-current={name === current ? "page" : undefined}>
            <Icon name={icon} />
            {title}
          </a>
        ))}
      </nav>
      <Button label="Open a terminal" icon="terminal" onClick={openTerminal} />
      <footer>
        <div>
          <b class="clip">{me.key_name || "Unnamed key"}</b>
          <small class="clip">
            {me.team_name}
            {me.admin && " · admin"}
          </small>
        </div>
        <Button
          label={isDark ? "Light theme" : "Dark theme"}
          icon={isDark ? "sun" : "moon"}
          look="bare"
          onClick={toggleTheme}
        />
        <Button label="Sign out" icon="leave" look="bare" onClick={signOut} />
      </footer>
    </aside>
  );
}
