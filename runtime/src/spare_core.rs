//! Keeping busy sandboxes off one core, while their CPU limits fit on the others.
//!
//! A quota lets many threads take every core for the first part of each period, and a call that
//! comes then waits a scheduler tick at each step. A core fewer costs such a sandbox nothing.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, Pid, sched_getaffinity, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};

use crate::blocking;
use crate::cgroup::Cgroup;

const TICK: Duration = Duration::from_millis(200);
/// A sandbox is busy at this share of a core. On a crowded host a sandbox gets less, and so has
/// every core again.
const BUSY: f64 = 0.8;
/// The watch rests this many times as long as it worked, however many sandboxes there are.
const REST: u32 = 100;
/// New threads in a round. Starting and ending processes takes kernel locks that sandboxes share,
/// and their holders would keep others waiting while they queue for fewer cores.
const FEW_STARTS: usize = 16;

pub async fn watch(root: &Cgroup) {
    let Some(mut watch) = Watch::new(root) else { return };
    let (mut since, mut used, mut rest) = (Instant::now(), root.cpu_time(), TICK);
    loop {
        crate::ticks::rest(rest).await;
        let before = std::mem::replace(&mut used, root.cpu_time());
        let enough = std::mem::replace(&mut since, Instant::now()).elapsed().mul_f64(BUSY);
        if used.saturating_sub(before) < enough && watch.confined.is_empty() {
            watch.used.clear();
            watch.threads.clear();
            rest = TICK;
            continue;
        }
        let round = blocking(move || {
            let began = own_cpu_time();
            watch.round(enough);
            Ok((watch, own_cpu_time().saturating_sub(began)))
        });
        let Ok((next, worked)) = round.await else { return };
        (watch, rest) = (next, TICK.max(worked * REST));
    }
}

fn own_cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default()
}

struct Watch {
    root: Cgroup,
    every_core: CpuSet,
    fewer_cores: CpuSet,
    /// Each sandbox's CPU time at the last round.
    used: HashMap<String, Duration>,
    /// The threads of those that were busy then.
    threads: HashMap<String, HashSet<i32>>,
    confined: HashSet<String>,
}

impl Watch {
    fn new(root: &Cgroup) -> Option<Self> {
        let every_core = sched_getaffinity(None).ok().filter(|cores| cores.count() > 1)?;
        let mut fewer_cores = every_core;
        fewer_cores.unset((0..CpuSet::MAX_CPU).rfind(|core| every_core.is_set(*core))?);
        // The last gateway may have left any of them confined.
        let confined = root.children().into_iter().collect();
        let (used, threads) = Default::default();
        Some(Self { root: root.clone(), every_core, fewer_cores, used, threads, confined })
    }

    fn round(&mut self, enough: Duration) {
        let ids: HashSet<_> = self.root.children().into_iter().collect();
        let with_time = |id: String| (id.clone(), self.root.child(&id).cpu_time());
        let used: HashMap<_, _> = ids.into_iter().map(with_time).collect();
        let is_busy = |id: &&String| self.used.get(*id).is_some_and(|it| used[*id] >= *it + enough);
        let mut busy: HashSet<_> = used.keys().filter(is_busy).cloned().collect();
        let vcpus: Option<u32> = busy.iter().map(|id| self.root.child(id).vcpus()).sum();
        if vcpus.is_none_or(|vcpus| vcpus > self.fewer_cores.count()) {
            busy.clear();
        }
        let with_threads = |id: &String| (id.clone(), self.root.child(id).threads());
        let threads: HashMap<_, _> = busy.iter().map(with_threads).collect();
        busy.retain(|id| {
            let before = self.threads.get(id);
            before.is_some_and(|before| threads[id].difference(before).count() <= FEW_STARTS)
        });
        for id in self.confined.difference(&busy) {
            self.shift(id, &self.fewer_cores, &self.every_core);
        }
        for id in &busy {
            self.shift(id, &self.every_core, &self.fewer_cores);
        }
        (self.used, self.threads, self.confined) = (used, threads, busy);
    }

    /// A thread that has chosen its own cores keeps them.
    fn shift(&self, id: &str, from: &CpuSet, to: &CpuSet) {
        // A second pass finds what was forked during the first.
        for _ in 0..2 {
            for thread in self.root.child(id).threads().into_iter().filter_map(Pid::from_raw) {
                if sched_getaffinity(Some(thread)).is_ok_and(|cores| cores == *from) {
                    let _ = sched_setaffinity(Some(thread), to);
                }
            }
        }
    }
}
