import type { ComponentChildren, VNode } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { explain } from "../api/client";
import { Cell, useCell } from "../lib/cell";
import { refresh } from "../lib/load";
import { Button } from "./button";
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
  problem: VNode | null;
  onSubmit: (event: SubmitEvent) => Promise<void>;
}

export function useSubmission(act: (fields: Fields) => Promise<unknown>): Submission {
  const [state, setState] = useState({ isBusy: false, error: "" });
  const onSubmit = async (event: SubmitEvent): Promise<void> => {
    event.preventDefault();
    if (state.isBusy) return;
    const data = new FormData(event.target as HTMLFormElement);
    setState({ isBusy: true, error: "" });
    try {
      await act((name) => String(data.get(name) ?? "").trim());
      setState({ isBusy: false, error: "" });
    } catch (error) {
      setState({ isBusy: false, error: explain(error) });
    }
  };
  return {
    isBusy: state.isBusy,
    problem: state.error ? <Notice tone="bad">{state.error}</Notice> : null,
    onSubmit,
  };
}

interface Props {
  title: string;
  verb: string;
  isDanger?: boolean;
  act: (fields: Fields) => Promise<unknown>;
  children: ComponentChildren;
}

/** Stays open, with the reason, if `act` fails. */
export function FormDialog({ title, verb, isDanger, act, children }: Props): VNode {
  const { isBusy, problem, onSubmit } = useSubmission(async (fields) => {
    const self = shown.value;
    await act(fields);
    if (shown.value === self) closeDialog();
    refresh();
  });
  return (
    <form class="form" onSubmit={onSubmit} autocomplete="off">
      <h2 id="dialog-title">{title}</h2>
      {children}
      {problem}
      <footer>
        <Button label="Cancel" onClick={closeDialog} />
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
