import type { ComponentChildren, VNode } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { explain, identity } from "../api/client";
import { Cell, useCell } from "../lib/cell";
import { refresh } from "../lib/load";
import { Button } from "./button";
import { type Problem, ProblemContext } from "./fields";
import { Notice } from "./states";

const shown = new Cell<VNode | null>(null);

export const openDialog = (dialog: VNode): void => shown.set(dialog);
export const closeDialog = (): void => shown.set(null);

/** The browser's own modal, which traps the focus, gives it back, and closes on Escape. */
export function Dialogs(): VNode {
  const [content, element] = [useCell(shown), useRef<HTMLDialogElement>(null)];
  useLayoutEffect(() => {
    element.current?.close();
    if (content) element.current?.showModal();
  }, [content]);
  return (
    <dialog ref={element} aria-labelledby="dialog-title" onCancel={closeDialog}>
      {content}
    </dialog>
  );
}

/** Gives a field's text, by its name. */
export type Fields = (name: string) => string;

interface Submission {
  isBusy: boolean;
  problem: Problem | null;
  onSubmit: (event: SubmitEvent) => Promise<void>;
}

export function useSubmission(act: (fields: Fields) => Promise<unknown>): Submission {
  const [state, setState] = useState({ isBusy: false, problem: null as Problem | null });
  const onSubmit = async (event: SubmitEvent): Promise<void> => {
    event.preventDefault();
    if (state.isBusy) return;
    const data = new FormData(event.target as HTMLFormElement);
    setState({ isBusy: true, problem: null });
    try {
      await act((name) => String(data.get(name) ?? "").trim());
      setState({ isBusy: false, problem: null });
    } catch (error) {
      const text = error instanceof Error ? error.message : String(error);
      // An input has the name of the API's field, and the API's message starts with that.
      const field = /^[\w.]+/
        .exec(text)?.[0]
        .split(".")
        .findLast((name) => data.has(name));
      setState({ isBusy: false, problem: { text, field } });
    }
  };
  return { ...state, onSubmit };
}

interface Props {
  title: string;
  verb: string;
  isDanger?: boolean;
  /** Under this name, what is typed outlasts Escape. Only Cancel and success drop it. */
  draft?: string;
  act: (fields: Fields) => Promise<unknown>;
  children: ComponentChildren;
}

/** Stays open, with the reason, if `act` fails. */
export function FormDialog({ title, verb, isDanger, draft, act, children }: Props): VNode {
  const [form, kept] = [useRef<HTMLFormElement>(null), draft && `draft ${identity.value?.key_id} ${draft}`];
  const keep = (): void => {
    if (kept && form.current) sessionStorage.setItem(kept, JSON.stringify([...new FormData(form.current)]));
  };
  const forget = (): void => void (kept && sessionStorage.removeItem(kept));
  useLayoutEffect(() => {
    for (const [name, value] of JSON.parse((kept && sessionStorage.getItem(kept)) || "[]") as [
      string,
      string,
    ][])
      Object.assign(form.current?.elements.namedItem(name) ?? {}, { value });
  }, [kept]);
  const { isBusy, problem, onSubmit } = useSubmission(async (fields) => {
    const self = shown.value;
    await act(fields);
    forget();
    if (shown.value === self) closeDialog();
    refresh();
  });
  const cancel = (): void => {
    forget();
    closeDialog();
  };
  return (
    <form ref={form} class="form" onSubmit={onSubmit} onInput={keep} autocomplete="off">
      <h2 id="dialog-title">{title}</h2>
      <ProblemContext.Provider value={problem}>{children}</ProblemContext.Provider>
      {problem && !problem.field && <Notice tone="bad">{explain(problem.text)}</Notice>}
      <footer>
        <Button label="Cancel" onClick={cancel} />
        <button class={`button primary ${isDanger ? "danger" : ""}`} aria-busy={isBusy}>
          {verb}
        </button>
      </footer>
    </form>
  );
}

/** Asks before something that cannot be undone. */
export function confirmFirst(
  verb: string,
  subject: string,
  consequence: string,
  act: () => Promise<unknown>,
): void {
  openDialog(
    <FormDialog title={`${verb} ${subject}?`} verb={verb} isDanger act={act}>
      <p class="muted">{consequence}</p>
    </FormDialog>,
  );
}
