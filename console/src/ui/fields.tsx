import { type ComponentChildren, type VNode, createContext, isValidElement } from "preact";
import { useContext } from "preact/hooks";
import { Icon } from "./icon";

/** Why a form was refused. `field` is the name of the input that `text` starts with, if there is one. */
export interface Problem {
  text: string;
  field?: string;
}

export const ProblemContext = createContext<Problem | null>(null);

export function Field({
  label,
  hint,
  children,
}: {
  label: string;
  hint?: string;
  children: ComponentChildren;
}): VNode {
  const { field, text = "" } = useContext(ProblemContext) ?? {};
  const isAtFault =
    field && isValidElement(children) && "name" in children.props && children.props.name === field;
  return (
    <div class="field">
      <label>
        <span>{label}</span>
        {children}
      </label>
      {isAtFault && (
        <small class="bad" role="alert">
          {text.replace(/^[\w.[\]]+/, label)}
        </small>
      )}
      {hint && <small>{hint}</small>}
    </div>
  );
}

interface ChoiceProps<T> {
  label: string;
  /** Values, each with its caption. */
  options: readonly (readonly [T, ComponentChildren])[];
  value: T;
  onChange: (value: T) => void;
}

export function Choice<T extends string>({ label, options, value, onChange }: ChoiceProps<T>): VNode {
  return (
    <div class="choice" role="group" aria-label={label}>
      {options.map(([option, caption]) => (
        <button key={option} type="button" aria-pressed={option === value} onClick={() => onChange(option)}>
          {caption}
        </button>
      ))}
    </div>
  );
}

export function Search({
  hint,
  value,
  onChange,
}: {
  hint: string;
  value: string;
  onChange: (text: string) => void;
}): VNode {
  return (
    <div class="search">
      <Icon name="search" />
      <input
        type="search"
        aria-label="Search"
        placeholder={hint}
        value={value}
        spellcheck={false}
        onInput={(event) => onChange(event.currentTarget.value)}
      />
      <kbd>/</kbd>
    </div>
  );
}

export const words = (text: string): string[] => text.split(/[\s,]+/).filter(Boolean);

export const lines = (text: string): string[] =>
  text
    .split("\n")
    .map((line) => line.trim())
    .filter(Boolean);

export const numberOrNull = (text: string): number | null => (text ? Number(text) : null);

/** Reads lines of `key=value`. */
export function pairs(text: string, field = "metadata"): Record<string, string> {
  const pair = (line: string): [string, string] => {
    const at = line.indexOf("=");
    if (at < 1) throw new Error(`${field}: “${line}” is not key=value`);
    return [line.slice(0, at).trim(), line.slice(at + 1).trim()];
  };
  return Object.fromEntries(lines(text).map(pair));
}
