import type { UsageRow } from "../../api/types";
import { bytes, count, duration } from "../../lib/format";

interface Measure {
  of: (row: UsageRow) => number;
  format: (value: number) => string;
}

const time = (ms: number): string => (ms ? duration(ms) : "0");
const hours = (mibHours: number): string => `${bytes(mibHours * 2 ** 20)}·h`;

export const MEASURES = {
  CPU: { of: (row) => row.cpu_seconds * 1000, format: time },
  Awake: { of: (row) => row.active_seconds * 1000, format: time },
  Memory: { of: (row) => row.memory_mib_seconds / 3600, format: hours },
  Disk: { of: (row) => row.disk_mib_hours, format: hours },
  Network: { of: (row) => row.egress_bytes, format: bytes },
  Runs: { of: (row) => row.runs, format: count },
} satisfies Record<string, Measure>;
