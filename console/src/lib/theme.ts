import { Cell } from "./cell";

const system = matchMedia("(prefers-color-scheme: dark)");
const chosen = (): string => localStorage.getItem("theme") ?? (system.matches ? "dark" : "light");

/** `light` or `dark`: the system's, until the user picks the other. */
export const theme = new Cell("");

function apply(): void {
  document.documentElement.dataset.theme = chosen();
  theme.set(chosen());
}
system.addEventListener("change", apply);
apply();

export function toggleTheme(): void {
  const wantsDark = theme.value === "light";
  if (wantsDark === system.matches) localStorage.removeItem("theme");
  else localStorage.setItem("theme", wantsDark ? "dark" : "light");
  apply();
}

/** A variable of the style sheet, for what is drawn without CSS. */
export const token = (name: string): string =>
  getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
