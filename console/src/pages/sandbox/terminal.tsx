import { FitAddon } from "@xterm/addon-fit";
import { Terminal as Xterm } from "@xterm/xterm";
import type { VNode } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import { call } from "../../api/client";
import type { Sandbox } from "../../api/types";
import { token } from "../../lib/theme";
import { Button } from "../../ui/button";
import { apiOf, wake } from "../sandboxes/actions";
import { connect } from "./shell";
import "./xterm-styles";

const FONT_SIZE = 13;
const COLOURS = {
  red: "#f87171",
  green: "#4ade80",
  yellow: "#fbbf24",
  blue: "#60a5fa",
  magenta: "#c084fc",
  cyan: "#22d3ee",
};

function open(element: HTMLElement): [Xterm, () => void] {
  const terminal = new Xterm({
    fontFamily: token("mono"),
    fontSize: FONT_SIZE,
    lineHeight: 1.2,
    cursorBlink: true,
    scrollback: 5000,
    theme: { ...COLOURS, background: token("screen"), foreground: "#e7e5e4", cursor: "#fb923c" },
    // A program's links are not followed.
    linkHandler: { activate: () => undefined },
  });
  const fit = new FitAddon();
  terminal.loadAddon(fit);
  // Tab is the shell's, so Shift-Tab is the keyboard's way out.
  terminal.attachCustomKeyEventHandler((event) => !(event.key === "Tab" && event.shiftKey));
  terminal.open(element);
  fit.fit();
  const observer = new ResizeObserver(() => element.clientWidth && fit.fit());
  observer.observe(element);
  const close = (): void => {
    observer.disconnect();
    terminal.dispose();
  };
  return [terminal, close];
}

export function Terminal({ sandbox, isShown }: { sandbox: Sandbox; isShown: boolean }): VNode {
  const holder = useRef<HTMLDivElement>(null);
  const [terminal, setTerminal] = useState<Xterm | null>(null);
  const [isReady, setIsReady] = useState(false);
  // Looking at a paused sandbox does not wake it.
  const [ended, setEnded] = useState(sandbox.status === "active" ? "" : "No shell is open.");
  useEffect(() => {
    // Its cells are measured once, so the font must be there first.
    const font = document.fonts.load(`${FONT_SIZE}px ${token("mono")}`);
    // The status on the page is old if the browser's tab was hidden.
    const status = call<Sandbox>("GET", apiOf(sandbox)).then(
      (now) => now.status !== "active" && setEnded("No shell is open."),
    );
    void Promise.allSettled([font, status]).then(() => setIsReady(true));
  }, []);
  useEffect(() => {
    if (!isReady || !holder.current) return;
    const [made, close] = open(holder.current);
    setTerminal(made);
    return close;
  }, [isReady]);
  useEffect(
    () => (terminal && !ended ? connect(terminal, apiOf(sandbox), setEnded) : undefined),
    [terminal, ended],
  );
  useEffect(() => {
    if (isShown && !ended) terminal?.focus();
  }, [terminal, ended, isShown]);
  const isPaused = sandbox.status === "paused";
  const reconnect = async (): Promise<void> => {
    if (isPaused) await wake(sandbox);
    terminal?.reset();
    setEnded("");
  };
  return (
    <section class="screen" hidden={!isShown}>
      <div ref={holder} />
      {ended && (
        <footer aria-live="polite">
          {isPaused ? "The sandbox is paused." : ended}
          <Button
            label={isPaused ? "Wake and connect" : "Connect"}
            icon="terminal"
            look="primary"
            onClick={reconnect}
          />
        </footer>
      )}
    </section>
  );
}
