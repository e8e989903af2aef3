export const NONE = "–";

const digits = (value: number): string => String(Number(value.toPrecision(value < 100 ? 2 : 3)));

export const count = (value: number): string => value.toLocaleString("en");

export const plural = (value: number, one: string, many = `${one}s`): string =>
  `${count(value)} ${value === 1 ? one : many}`;

export const rate = (perSecond: number): string => `${digits(perSecond)}/s`;

export function duration(ms: number | null | undefined): string {
  if (ms == null) return NONE;
  if (ms < 0.995) return `${digits(ms * 1000)} µs`;
  if (ms < 999.5) return `${digits(ms)} ms`;
  if (ms < 120_000) return `${digits(ms / 1000)} s`;
  return ms < 7_200_000 ? `${digits(ms / 60_000)} min` : `${digits(ms / 3_600_000)} h`;
}

export function bytes(size: number): string {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(size, 1)) / 10));
  const value = size / 1024 ** power;
  return `${value < 10 ? Number(value.toFixed(1)) : Math.round(value)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export const mebibytes = (size: number): string => bytes(size * 2 ** 20);

/** Rounds down, so that 100% means all. */
export const percent = (share: number | null): string =>
  share === null ? NONE : `${Math.floor(share * 1000) / 10}%`;

export function ago(time: string): string {
  const seconds = (Date.now() - Date.parse(time)) / 1000;
  if (seconds < -60 || seconds > 30 * 86_400) return time.slice(0, 10);
  if (seconds < 10) return "just now";
  const [unit, size] = (
    [
      ["d", 86_400],
      ["h", 3600],
      ["min", 60],
    ] as const
  ).find(([, size]) => seconds >= size) ?? ["s", 1];
  return `${Math.floor(seconds / size)} ${unit} ago`;
}

export const clock = (time: string | number): string => new Date(time).toLocaleTimeString("en-GB");

export const day = (time: number): string => new Date(time).toISOString().slice(0, 10);

export const shortId = (id: string): string => id.slice(0, 8);

const SIGNALS: [number, string, string][] = [
  [4, "SIGILL", "an illegal instruction"],
  [6, "SIGABRT", "an abort"],
  [7, "SIGBUS", "a bus error"],
  [8, "SIGFPE", "an arithmetic error"],
  [9, "SIGKILL", "a kill"],
  [11, "SIGSEGV", "a segmentation fault"],
  [13, "SIGPIPE", "a broken pipe"],
  [15, "SIGTERM", "a request to end"],
];

/** Says how a program ended. A shell passes on its child's signal as 128 plus the number. */
export function ending(code: number | null, signal?: string | null): string {
  const [, , cause] =
    SIGNALS.find(([number, name]) => (signal ? name === signal : code === 128 + number)) ?? [];
  return `${signal ? `killed by ${signal}` : `exit ${code}`}${cause ? `: ${cause}` : ""}`;
}
