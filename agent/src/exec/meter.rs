//! Measuring one exec, and noticing when it passes a limit.
//!
//! The kernel counts CPU time for the group, and peak memory for each process. What several hold
//! together is sampled. A memory cgroup would count the page cache too, and not every backend has one
//! to give. The counts are checked again at the end, so no limit depends on when a sample fell.

use std::cell::Cell;
use std::time::Duration;

use rustix::process::Pid;
use simmer_protocol::{Cost, Exec, Limit, Limits, starved_after};
use simmer_sys::procfs::Stat;
use tokio::time::{Instant, sleep};

use super::footprint::{Footprint, threads};
use super::groups::{Groups, Tally, own_cpu_us};
use super::reaper::Ended;
use super::spares::Spares;
use crate::guest::is_gvisor;

/// Samples are this far apart under a limit. Without one they thin out as the exec grows old.
const STEP: Duration = Duration::from_millis(10);
const LONGEST_STEP: Duration = Duration::from_secs(1);
/// Sampling takes at most this part of a core, however many processes there are.
const DUTY: u32 = 30;
/// This is the most that sampling one process is taken to cost in gVisor.
const GVISOR_SAMPLE: Duration = Duration::from_millis(1);
/// A program can block itself for as long as it likes, so waits for a disk are excused only up to this.
const MOST_BLOCKED: Duration = Duration::from_secs(10);

/// gVisor charges the agent for its waits too, which would spread the samples out on a busy host.
fn cost_of_sample(began_us: u64, processes: usize) -> Duration {
    let charged = Duration::from_micros(own_cpu_us() - began_us);
    if is_gvisor() { charged.min(GVISOR_SAMPLE * processes as u32) } else { charged }
}

/// Where the counts stood when the program was given its process.
#[derive(Clone, Copy)]
pub struct Baseline {
    pub at: Instant,
    pub cpu_us: u64,
    /// This is what the template's imports take in a waiting interpreter.
    pub memory_kib: u64,
    tally: Option<Tally>,
}

impl Baseline {
    /// `group` is `None` for a process that is yet to be started.
    pub fn take(groups: &Groups, group: Option<u64>, memory_kib: u64) -> Self {
        Self {
            at: Instant::now(),
            cpu_us: groups.cpu_us_of(group),
            memory_kib,
            tally: groups.tally(),
        }
    }
}

pub struct Meter<'a> {
    groups: &'a Groups,
    spares: &'a Spares,
    exec: &'a Exec,
    pid: Pid,
    group: u64,
    baseline: Baseline,
    peak_kib: Cell<u64>,
    /// What its processes held together at the last sample.
    together_kib: Cell<u64>,
    most_threads: Cell<u64>,
    printed: Cell<u64>,
}

impl<'a> Meter<'a> {
    pub fn new(
        groups: &'a Groups,
        spares: &'a Spares,
        exec: &'a Exec,
        (pid, group): (Pid, u64),
        baseline: Baseline,
    ) -> Self {
        let [peak_kib, together_kib, most_threads, printed] = Default::default();
        Self {
            groups,
            spares,
            exec,
            pid,
            group,
            baseline,
            peak_kib,
            together_kib,
            most_threads,
            printed,
        }
    }

    /// Whether a limit applies that only samples can enforce.
    pub fn is_strict(&self) -> bool {
        let Limits { cpu_us, memory_kib, processes, .. } = self.exec.limits;
        cpu_us.or(memory_kib).or(processes).is_some()
    }

    /// Counts output, and gives how much of it is within the limit. Past that the program is ended.
    pub fn admit(&self, size: usize) -> usize {
        let before = self.printed.replace(self.printed.get() + size as u64);
        let room =
            self.exec.limits.output_bytes.map_or(u64::MAX, |most| most.saturating_sub(before));
        if size as u64 > room {
            self.groups.kill(self.group);
        }
        room.min(size as u64) as usize
    }

    /// Resolves when the program must be ended.
    pub async fn breach(&self) -> Limit {
        let timeout = self.exec.timeout_ms.map_or(Duration::MAX, Duration::from_millis);
        let excuses_waiting = self.exec.manner.excuses_waiting;
        if self.exec.is_internal {
            sleep(timeout).await;
            return Limit::Timeout;
        }
        let (mut spent, mut blocked, mut step) = (Duration::ZERO, Duration::ZERO, STEP);
        let (mut last_age, mut last_cpu) = (Duration::ZERO, Duration::ZERO);
        loop {
            sleep(step.min((timeout - spent).max(Duration::from_millis(1)))).await;
            let (began, members) = (own_cpu_us(), self.members());
            self.sample(&members);
            let cost = self.cost(0);
            let [age, cpu] = [cost.wall_us, cost.cpu_us].map(Duration::from_micros);
            let (passed, worked) = (age - last_age, cpu.saturating_sub(last_cpu));
            let any = |test: fn(&Stat) -> bool| {
                members.iter().copied().flat_map(threads).any(|it| test(&it))
            };
            spent += match excuses_waiting && worked < passed {
                true if any(Stat::is_runnable) => worked,
                true if blocked < MOST_BLOCKED && any(Stat::is_blocked) => {
                    blocked += passed - worked;
                    worked
                }
                // If this sample is late, the agent had no core, and probably nor had the program.
                true => passed.min(worked + 2 * step),
                false => passed,
            };
            if let Some(limit) = self.passed_limit(cost) {
                return limit;
            } else if spent >= timeout {
                return Limit::Timeout;
            } else if age > timeout && age > starved_after(timeout) {
                return Limit::Starved;
            }
            let wanted = if self.is_strict() || excuses_waiting {
                STEP
            } else {
                (age / 8).clamp(STEP, LONGEST_STEP)
            };
            step = wanted.max(cost_of_sample(began, members.len()) * DUTY);
            // A corrected count can step back, and that time must not be spent twice.
            (last_age, last_cpu) = (age, cpu.max(last_cpu));
        }
    }

    /// Gives what the program has cost, and any limit that this is past.
    pub fn finish(&self, ended: Ended) -> (Cost, Option<Limit>) {
        let peak = match ended.peak_memory_kib {
            0 => Footprint::of(self.pid).peak,
            peak => peak,
        };
        self.peak_kib.set(self.peak_kib.get().max(peak));
        if self.exec.limits.processes.is_some() {
            self.sample(&self.members());
        }
        let cost = self.cost(if self.groups.forgets_the_dead() { ended.cpu_us } else { 0 });
        (cost, self.passed_limit(cost))
    }

    fn members(&self) -> Vec<Pid> {
        let mut members = self.groups.members(self.group);
        members.retain(|pid| !self.spares.holds(*pid));
        members
    }

    fn sample(&self, members: &[Pid]) {
        let all: Vec<_> = members.iter().copied().map(Footprint::of).collect();
        let threads = all.iter().map(|it| it.threads).sum();
        self.most_threads.set(self.most_threads.get().max(threads));
        let peak = all.iter().map(|it| it.peak).fold(self.peak_kib.get(), u64::max);
        let mut together = all.iter().map(|it| it.resident).sum();
        if together > peak {
            let files = all.iter().map(|it| it.files).max().unwrap_or(0);
            together = files + all.iter().map(Footprint::share).sum::<u64>();
            let Baseline { tally, memory_kib, .. } = self.baseline;
            if let Some(gained) = tally.and_then(Tally::memory_gained_kib) {
                together = together.min(memory_kib + gained);
            }
        }
        // A child of `vfork` has its parent's memory for a moment, so a sum must be seen twice.
        self.peak_kib.set(peak.max(together.min(self.together_kib.replace(together))));
    }

    fn cost(&self, forgotten_us: u64) -> Cost {
        let Baseline { at, cpu_us, memory_kib, tally } = self.baseline;
        let counted = self.groups.cpu_us_of(Some(self.group)) + forgotten_us;
        // The difference of two clocks can fall just below zero.
        let charged = (counted.wrapping_sub(cpu_us) as i64).max(0) as u64;
        let real = || Some((tally.filter(|_| charged > 0)?, self.groups.tally()?));
        Cost {
            cpu_us: real().map_or(charged, |(then, now)| now.without_waiting(then, charged)),
            wall_us: at.elapsed().as_micros() as u64,
            peak_memory_kib: self.peak_kib.get().saturating_sub(memory_kib),
        }
    }

    fn passed_limit(&self, cost: Cost) -> Option<Limit> {
        let limits = self.exec.limits;
        let all = [
            (Limit::Output, self.printed.get(), limits.output_bytes),
            (Limit::Memory, cost.peak_memory_kib, limits.memory_kib),
            (Limit::Processes, self.most_threads.get(), limits.processes),
            (Limit::Cpu, cost.cpu_us, limits.cpu_us),
        ];
        all.into_iter().find(|(_, used, most)| most.is_some_and(|most| *used > most)).map(|it| it.0)
    }
}
