import type { Terminal } from "@xterm/xterm";
import { proof, query } from "../../api/client";
import type { Finished } from "../../api/types";
import { ending } from "../../lib/format";

/** A browser cannot slow a WebSocket down, so output beyond this backlog is dropped. */
const MAX_BACKLOG = 4 << 20;

const REJOINED = "\x1b[2mThis shell was left running. Press Enter for its prompt.\x1b[m\r\n";

type Notice = Finished | { finished?: never; rejoined: boolean };

/** Joins the terminal to its shell. Returns what hangs up, which leaves that running and calls no `onEnd`. */
export function connect(terminal: Terminal, api: string, onEnd: (reason: string) => void): () => void {
  const route = `${api}/terminals/console/connect${query({ cols: terminal.cols, rows: terminal.rows })}`;
  // The second protocol stands for the header that a WebSocket cannot send.
  const socket = new WebSocket(`${location.origin.replace("http", "ws")}${route}`, [
    "superserve.exec.v1",
    `console.${proof()}`,
  ]);
  socket.binaryType = "arraybuffer";
  const waiting: (string | Uint8Array<ArrayBuffer>)[] = [];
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
      const notice = JSON.parse(data) as Notice;
      if (!notice.finished) terminal.write(notice.rejoined ? REJOINED : "");
      else if (notice.error) reason = `Disconnected: ${notice.error}.`;
      else reason = `The shell has ended (${ending(notice.exit_code, notice.signal)}).`;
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
