import type { VNode } from "preact";
import { Cell, useCell } from "../lib/cell";
import { Icon } from "./icon";

const toasts = new Cell<{ id: number; text: string; isBad: boolean }[]>([]);
let lastId = 0;

export function toast(text: string, isBad = false): void {
  const id = ++lastId;
  toasts.set([...toasts.value.slice(-2), { id, text, isBad }]);
  setTimeout(() => toasts.set(toasts.value.filter((other) => other.id !== id)), isBad ? 9000 : 3500);
}

export function Toasts(): VNode {
  return (
    <div class="toasts" aria-live="polite">
      {useCell(toasts).map(({ id, text, isBad }) => (
        <div key={id} class={`toast ${isBad ? "bad" : "good"}`}>
          <Icon name={isBad ? "alert" : "check"} />
          <span>{text}</span>
        </div>
      ))}
    </div>
  );
}
