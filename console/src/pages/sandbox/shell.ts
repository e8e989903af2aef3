import type { Terminal } from "@xterm/xterm";
import { proof } from "../../api/client";
import type { Finished } from "../../api/types";

/** For a template whose profile sets none. */
const PROMPT = String.raw`\[\e[38;5;215m\]\w\[\e[m\] \$ `;
const LOGIN = `command -v bash >/dev/null && PS1='${PROMPT}' exec bash -l; exec sh -l`;
/** A browser cannot slow a WebSocket down, so output beyond this backlog is dropped. */
const MAX_BACKLOG = 4 << 20;

/** Joins the terminal to a new shell. Returns what hangs up, after which `onEnd` is not called. */
export function connect(terminal: Terminal, api: string, onEnd: (reason: string) => void): () => void {
  // The second protocol stands for the header that a WebSocket cannot send.
  const socket = new WebSocket(`${location.origin.replace("http", "ws")}${api}/exec/connect`, [
    "superserve.exec.v1",
    `console.${proof()}`,
  ]);
  socket.binaryType = "arraybuffer";
  const pty = { cols: terminal.cols, rows: terminal.rows };
  const waiting: (string | Uint8Array<ArrayBuffer>)[] = [
    JSON.stringify({ command: LOGIN, env: { TERM: "xterm-256color" }, pty }),
  ];
  const send = (message: string | Uint8Array<ArrayBuffer>): void => {
    if (socket.readyState === WebSocket.CONNECTING) waiting.push(message);
    else if (socket.readyState === WebSocket.OPEN) socket.send(message);
  };
  const listeners = [
    terminal.onData((text) => send(new TextEncoder().encode(`\0${text}`))),
    terminal.onBinary((text) => send(Uint8Array.from(`\0${text}`, (byte) => byte.charCodeAt(0)))),
    terminal.onResize(({ cols, rows }) => send(JSON.stringify({ type: "resize", cols, rows }))),
  ];
  let [backlog, reason] = [0, "The connection was refused."];
  socket.onopen = () => {
    reason = "The connection was lost.";
    waiting.forEach(send);
  };
  socket.onmessage = ({ data }: MessageEvent<string | ArrayBuffer>) => {
    if (typeof data === "string") {
      const { error, exit_code: code } = JSON.parse(data) as Finished;
      reason = error ? `Disconnected: ${error}.` : `The shell exited with code ${code}.`;
    } else if (backlog < MAX_BACKLOG) {
      backlog += data.byteLength;
      terminal.write(new Uint8Array(data, 1), () => (backlog -= data.byteLength));
    }
  };
  socket.onclose = () => onEnd(reason);
  return () => {
    listeners.forEach((listener) => listener.dispose());
    socket.onclose = socket.onmessage = null;
    socket.close();
  };
}
