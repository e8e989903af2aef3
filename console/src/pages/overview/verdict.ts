import type { Overview } from "../../api/types";
import { count, percent, plural } from "../../lib/format";
import type { Tone } from "../../ui/states";

interface Claims {
  warm: number;
  cold: number;
}

/** The thresholds of the Prometheus alerts. */
const GOOD_HIT_RATE = 0.9;
export const HIGH_MEMORY = 0.9;

export const hitRate = ({ warm, cold }: Claims): number | null => (warm + cold ? warm / (warm + cold) : null);

/** A few cold starts are how a pool learns to grow. */
export const isBehind = (claims: Claims): boolean =>
  claims.cold >= 5 && (hitRate(claims) ?? 1) < GOOD_HIT_RATE;

export function claimsOf({ sources }: Overview): Claims {
  const of = (name: string): number => sources.find(({ source }) => source === name)?.count ?? 0;
  return { warm: of("warm"), cold: of("cold") };
}

/** The worst thing that is true, with what to do about it. */
export function verdict(data: Overview): { tone: Tone; title: string; detail: string } {
  const { pools, memory, refused } = data;
  const failing = pools.find((pool) => pool.error);
  if (failing)
    return { tone: "bad", title: `The ${failing.template} pool cannot refill`, detail: failing.error ?? "" };
  if (refused) {
    const detail = `${plural(refused, "request")} got a 429, for want of memory or of a turn to start.`;
    return { tone: "bad", title: "The host is overloaded", detail };
  }
  const [behind] = pools.filter(isBehind).sort((a, b) => b.cold - a.cold);
  if (behind) {
    const advice = behind.target < behind.max ? "Raise its minimum." : "Raise its maximum.";
    const detail = `${count(behind.cold)} of ${plural(behind.warm + behind.cold, "claim")} started cold. ${advice}`;
    return { tone: "warn", title: `The ${behind.template} pool is falling behind`, detail };
  }
  if (memory.used > memory.budget * HIGH_MEMORY) {
    const detail = `Sandboxes use ${percent(memory.used / memory.budget)} of the budget. Shrink pools, or pause tenants sooner.`;
    return { tone: "warn", title: "Memory is nearly full", detail };
  }
  const { warm, cold } = claimsOf(data);
  if (warm > cold) {
    return {
      tone: "good",
      title: "The pools are keeping up",
      detail: `${count(warm)} of ${plural(warm + cold, "claim")} found a sandbox waiting.`,
    };
  }
  const waiting = `${plural(data.sandboxes.warm, "warm sandbox is", "warm sandboxes are")} waiting`;
  return {
    tone: "plain",
    title: "All quiet",
    detail: `${waiting}, after ${plural(warm + cold, "claim")} in this period.`,
  };
}
