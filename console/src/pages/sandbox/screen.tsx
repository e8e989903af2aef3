import type { VNode } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import { call, explain, look } from "../../api/client";
import type { Sandbox } from "../../api/types";
import { Button } from "../../ui/button";
import { Card } from "../../ui/layout";
import { Empty } from "../../ui/states";
import { toast } from "../../ui/toast";
import { apiOf } from "../sandboxes/actions";
import { Asleep } from "./asleep";

const [FRAME_MS, RETRY_MS] = [200, 3000];
const BUTTONS = ["left", "middle", "right"];
const KEYSYMS: Record<string, string> = {
  " ": "space",
  "+": "plus",
  Enter: "Return",
  Backspace: "BackSpace",
  PageUp: "Page_Up",
  PageDown: "Page_Down",
};

/** Gives the body for the key route, or nothing for a key that means nothing alone. */
function stroke({ key, ctrlKey, altKey, shiftKey }: KeyboardEvent): object | undefined {
  const isCharacter = [...key].length === 1;
  if (isCharacter && !ctrlKey && !altKey) return { text: key };
  if (!isCharacter && !(key in KEYSYMS) && !/^(Arrow.*|F\d+|Tab|Escape|Delete|Insert|Home|End)$/.test(key))
    return;
  const held = Object.entries({ ctrl: ctrlKey, alt: altKey, shift: shiftKey }).filter(([, isHeld]) => isHeld);
  return { key: KEYSYMS[key] ?? key.replace("Arrow", ""), modifiers: held.map(([name]) => name) };
}

/** Draws until `signal` ends it. It uses a canvas, since the page may load no image from a blob. */
async function film(
  api: string,
  canvas: HTMLCanvasElement,
  signal: AbortSignal,
  say: (problem: string) => void,
): Promise<void> {
  while (!signal.aborted) {
    let pause = FRAME_MS;
    try {
      if (!document.hidden) {
        const frame = await createImageBitmap(
          await (await look(`${api}/screenshot?format=jpeg`, signal)).blob(),
        );
        Object.assign(canvas, { width: frame.width, height: frame.height });
        canvas.getContext("bitmaprenderer")?.transferFromImageBitmap(frame);
        say("");
      }
    } catch (error) {
      say(explain(error));
      pause = RETRY_MS;
    }
    await new Promise((resolve) => setTimeout(resolve, pause));
  }
}

function Live({ api }: { api: string }): VNode {
  const [canvas, queue] = [useRef<HTMLCanvasElement>(null), useRef<Promise<unknown>>(Promise.resolve())];
  const [problem, setProblem] = useState("");
  useEffect(() => {
    const stop = new AbortController();
    if (canvas.current) void film(api, canvas.current, stop.signal, setProblem);
    return () => stop.abort();
  }, [api]);
  // Each waits for the one before, or keys could overtake each other.
  const act = (route: string, body: object): void => {
    const send = (): Promise<unknown> => call("POST", `${api}/${route}`, body);
    queue.current = queue.current.then(send).catch((error: unknown) => toast(explain(error), true));
  };
  const point = (action: string) => (event: PointerEvent) => {
    const screen = event.target as HTMLCanvasElement;
    const place = (offset: number, shown: number, size: number): number =>
      Math.min(size - 1, Math.max(0, Math.floor((offset * size) / shown)));
    screen.setPointerCapture(event.pointerId);
    const x = place(event.offsetX, screen.clientWidth, screen.width);
    const y = place(event.offsetY, screen.clientHeight, screen.height);
    act("pointer", { x, y, action, button: BUTTONS[event.button] });
  };
  const press = (event: KeyboardEvent): void => {
    // Shift-Tab is the keyboard's way out.
    const body = event.metaKey || (event.key === "Tab" && event.shiftKey) ? undefined : stroke(event);
    if (!body) return;
    event.preventDefault();
    event.stopPropagation();
    act("key", body);
  };
  const scroll = (event: WheelEvent): void => {
    event.preventDefault();
    if (event.deltaY) act("scroll", { dy: Math.sign(event.deltaY) });
  };
  const view = async (): Promise<void> =>
    void open((await call<{ url: string }>("POST", `${api}/viewer`)).url, "_blank", "noopener,noreferrer");
  return (
    <Card
      title="Screen"
      aside={<Button label="Open the viewer" icon="globe" disabled={!!problem} onClick={view} />}
    >
      {problem && (
        <Empty icon="screen" title="There is no screen to show">
          {problem}.
        </Empty>
      )}
      <canvas
        ref={canvas}
        class="desktop"
        aria-label="The desktop"
        tabIndex={0}
        hidden={!!problem}
        onPointerDown={point("down")}
        onPointerUp={point("up")}
        onContextMenu={(event) => event.preventDefault()}
        onKeyDown={press}
        onWheel={scroll}
      />
    </Card>
  );
}

export function Screen({ sandbox }: { sandbox: Sandbox }): VNode {
  return sandbox.status === "active" ? (
    <Live api={`${apiOf(sandbox)}/desktop`} />
  ) : (
    <Asleep sandbox={sandbox} part="screen" />
  );
}
