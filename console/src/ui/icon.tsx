import type { VNode } from "preact";

const circle = (x: number, y: number, r: number): string =>
  `M${x - r} ${y}a${r} ${r} 0 1 0 ${2 * r} 0a${r} ${r} 0 1 0 ${-2 * r} 0`;

/** Strokes on a grid of 16. */
const PATHS = {
  pulse: "M1.5 8.5h3l2-5.5 3 10 2-4.5h3",
  play: "M4.5 2.8v10.4l8.5-5.2z",
  pause: "M5.5 3v10M10.5 3v10",
  stop: "M4 4h8v8H4z",
  box: "M8 1.8l5.5 3v6.4l-5.5 3-5.5-3V4.8zM2.5 4.8l5.5 3 5.5-3M8 7.8v6.4",
  people: `${circle(6, 5.2, 2.4)}M1.5 13.5c.5-4.8 8.5-4.8 9 0M10.8 3c2.4 .7 2.4 3.7 0 4.4M12.4 10.2c1.2 .6 1.9 1.7 2.1 3.3`,
  layers: "M8 2l6 3-6 3-6-3zM2 8l6 3 6-3M2 11l6 3 6-3",
  rack: "M2 2.5h12V7H2zM2 9h12v4.5H2zM4.6 4.75h.1M4.6 11.25h.1",
  lock: "M3.5 7h9v6.5h-9zM5.5 7V5a2.5 2.5 0 0 1 5 0v2",
  key: `${circle(5, 11, 2.7)}M7 9l6.5-6.5M11.5 4.5l2 2`,
  list: "M5.5 4h8M5.5 8h8M5.5 12h8M2.5 4h.1M2.5 8h.1M2.5 12h.1",
  code: "M5 4.5L1.5 8 5 11.5M11 4.5L14.5 8 11 11.5M9.2 3L6.8 13",
  terminal: "M2.5 4l4 4-4 4M8.5 12.5h5",
  search: `${circle(7, 7, 4.5)}M10.4 10.4L14 14`,
  plus: "M8 3v10M3 8h10",
  fork: `${circle(4, 3.5, 1.5)}${circle(12, 3.5, 1.5)}${circle(8, 12.5, 1.5)}M4 5c0 4.2 8 4.2 8 0M8 8.2V11`,
  trash: "M2.5 4.5h11M6 4.5v-2h4v2M4 4.5l.6 9h6.8l.6-9",
  copy: "M5.5 5.5h8v8h-8zM10.5 5.5v-3h-8v8h3",
  check: "M3 8.5l3.5 3.5L13 4.5",
  alert: "M8 2l6.5 11.5h-13zM8 6.5v3M8 11.5v.1",
  folder: "M1.8 3.5h4.4l1.5 1.8h6.5v7.5H1.8z",
  file: "M3.5 1.8H9l3.5 3.5v8.9h-9zM9 1.8v3.5h3.5",
  upload: "M8 10.5v-8M4.5 6L8 2.5 11.5 6M2.5 13.5h11",
  download: "M8 2.5v8M4.5 7L8 10.5 11.5 7M2.5 13.5h11",
  globe: `${circle(8, 8, 6)}M2 8h12M8 2c-3.4 3-3.4 9 0 12 3.4-3 3.4-9 0-12`,
  camera: `M1.8 5h3l1-2h4.4l1 2h3v8H1.8z${circle(8, 8.7, 2.1)}`,
  again: "M13.5 8a5.5 5.5 0 1 1-1.9-4.2M12 1.5v2.8H9.2",
  edit: "M2.5 13.5l.7-3.2 7.8-7.8 2.5 2.5-7.8 7.8z",
  sun: `${circle(8, 8, 2.8)}M8 1.2v1.3M8 13.5v1.3M1.2 8h1.3M13.5 8h1.3M3.2 3.2l.9.9M11.9 11.9l.9.9M3.2 12.8l.9-.9M11.9 4.1l.9-.9`,
  moon: "M13.5 9.5a5.8 5.8 0 1 1-7-7 5 5 0 0 0 7 7z",
  leave: "M6 2.5H2.5v11H6M6.5 8H14M11 5l3 3-3 3",
  bars: "M3 13.5V9M8 13.5v-11M13 13.5V6",
  bell: "M2.5 11.5h11L12 9.5V6.5a4 4 0 0 0-8 0v3zM6.5 13.8h3",
  screen: "M1.8 2.8h12.4v8.4H1.8zM5.5 13.8h5M8 11.2v2.6",
  left: "M10 3.5L5.5 8l4.5 4.5",
  right: "M6 3.5L10.5 8 6 12.5",
};

export type IconName = keyof typeof PATHS;

export function Icon({ name }: { name: IconName }): VNode {
  return (
    <svg class="icon" viewBox="0 0 16 16" aria-hidden="true">
      <path d={PATHS[name]} />
    </svg>
  );
}
