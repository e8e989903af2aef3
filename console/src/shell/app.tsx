import type { VNode } from "preact";
import { useEffect } from "preact/hooks";
import { identity } from "../api/client";
import { SESSION, type Session, adopt } from "../api/session";
import type { Identity } from "../api/types";
import { useCell } from "../lib/cell";
import { useLoad } from "../lib/load";
import { route } from "../lib/router";
import { Dialogs, closeDialog, openDialog } from "../ui/dialog";
import { Await, Empty } from "../ui/states";
import { Toasts } from "../ui/toast";
import { Palette } from "./palette";
import { sectionsFor } from "./sections";
import { Sidebar } from "./sidebar";
import { SignIn } from "./sign-in";

function shortcut(event: KeyboardEvent): void {
  const target = event.target as Element;
  // In a shell, Ctrl-K is taken.
  if (event.key === "k" && (event.metaKey || (event.ctrlKey && !target.closest(".xterm")))) {
    openDialog(<Palette />);
  } else if (event.key === "/" && !target.closest("input, textarea, select, dialog")) {
    const search = document.querySelector<HTMLElement>("main input[type=search]");
    if (search) search.focus();
    else openDialog(<Palette />);
  } else return;
  event.preventDefault();
}

function Console({ me }: { me: Identity }): VNode {
  const [name = "", id] = useCell(route).parts;
  useEffect(() => {
    addEventListener("keydown", shortcut);
    return () => {
      removeEventListener("keydown", shortcut);
      closeDialog();
    };
  }, []);
  const section = sectionsFor(me).find((section) => section.name === name);
  const View = (id && section?.Item) || section?.View;
  return (
    <div class="console">
      <Sidebar me={me} current={name} />
      <main key={`${name}/${id}`} tabIndex={-1}>
        {View ? (
          <View me={me} id={id ?? ""} />
        ) : (
          <Empty icon="search" title="There is no such page" action={<a href="#/">Go to the overview</a>} />
        )}
      </main>
      <Dialogs />
      <Toasts />
    </div>
  );
}

export function App(): VNode {
  const me = useCell(identity);
  const session = useLoad<Session>(me === undefined ? SESSION : null);
  useEffect(() => session.data && adopt(session.data), [session.data]);
  if (me === undefined) return <Await loaded={session}>{() => null}</Await>;
  return me ? <Console me={me} /> : <SignIn />;
}
