//! Ending a program at a limit, and saying what lay behind its exit.

use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use simmer_protocol::{Exit, Limit};

use super::groups::Groups;
use super::reaper::Ended;

const TIMED_OUT: i32 = 124;
pub const KILLED: i32 = 128 + libc::SIGKILL;
/// Has Python's driver flush its output and end. Nothing else sends it.
const TIME_IS_UP: Signal = Signal::STKFLT;
const TIME_TO_FLUSH: Duration = Duration::from_millis(200);

pub struct Supervisor<'a> {
    pub groups: &'a Groups,
    pub group: u64,
    /// A process that is told first when its time is up.
    pub warned: Option<Pid>,
    /// The sandbox's count of kills for memory as the program started.
    pub kills_before: u64,
}

/// One that has been killed lets go of its memory first, and may take a while to be reaped.
fn has_ended(pid: Pid) -> bool {
    let status = crate::small_files::read_config(&format!("/proc/{pid}/status"));
    let mut pending = status.lines().filter_map(|line| line.strip_prefix("ShdPnd:"));
    let is_killed =
        |mask: &str| u64::from_str_radix(mask.trim(), 16).is_ok_and(|it| it & 1 << 8 != 0);
    super::Footprint::of(pid).resident == 0 || pending.any(is_killed)
}

impl Supervisor<'_> {
    /// Waits for the program's end, and brings that about once `breach` resolves.
    pub async fn run(
        self,
        breach: impl Future<Output = Limit>,
        end: impl Future<Output = Ended>,
    ) -> (Exit, Ended) {
        let Self { groups, group, warned, kills_before } = self;
        let (mut breached, others) = (None, groups.others(group));
        let watchdog = async {
            let is_late = matches!(breached.insert(breach.await), Limit::Timeout | Limit::Cpu);
            if is_late && warned.is_some_and(|pid| kill_process(pid, TIME_IS_UP).is_ok()) {
                tokio::time::sleep(TIME_TO_FLUSH).await;
            }
            groups.kill(group);
            std::future::pending().await
        };
        let ended = tokio::select! {
            biased;
            ended = end => ended,
            ended = watchdog => ended,
        };
        let limit = breached.filter(|_| [KILLED, 128 + TIME_IS_UP.as_raw()].contains(&ended.code));
        if limit.is_some() {
            groups.kill(group);
        }
        let kills = groups.oom_kills();
        // The kernel does not say whom it has killed, so a kill is ours unless another's process is gone.
        let is_ours = |count| {
            let gone = |all: Vec<Pid>| all.into_iter().filter(|pid| has_ended(*pid)).count() as u64;
            (ended.code == KILLED && limit.is_none()) || others.is_some_and(|all| gone(all) < count)
        };
        let out_of_memory =
            limit == Some(Limit::Memory) || (kills > kills_before && is_ours(kills - kills_before));
        let exit = Exit {
            code: match limit {
                Some(Limit::Timeout) => TIMED_OUT,
                Some(_) => KILLED,
                None => ended.code,
            },
            timed_out: limit == Some(Limit::Timeout),
            out_of_memory,
            oom_kills: (kills_before, kills),
            signal: limit.map(|_| libc::SIGKILL).or(ended.signal),
            limit: limit.or(out_of_memory.then_some(Limit::Memory)),
            cost: None,
        };
        (exit, ended)
    }
}
