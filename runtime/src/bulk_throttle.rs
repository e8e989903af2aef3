//! Bulk traffic gives way to calls.
//!
//! A flood keeps its program, the gateway and the kernel's threads busy, and only the program has a
//! CPU limit. A short call changes threads many times, and would wait behind the flood at each.

use std::fs;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Most short calls are over by then.
const HEAD_START: Duration = Duration::from_millis(5);

/// A sandbox gets this many bytes a second for its network, and as many for its disks.
pub(crate) const BULK_RATE: u64 = 200_000_000;

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
/// When the latest calls began, in microseconds. The host is busy if all did within a second.
static CALLS: [AtomicU64; 10] = [const { AtomicU64::new(0) }; 10];
static CALL_COUNT: AtomicUsize = AtomicUsize::new(0);

pub fn cores() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    *CORES
}

pub fn note_call() {
    let place = CALL_COUNT.fetch_add(1, Relaxed) % CALLS.len();
    CALLS[place].store(EPOCH.elapsed().as_micros() as u64, Relaxed);
}

/// The time since the latest call but `back`.
fn since_call(back: usize) -> Duration {
    let Some(number) = CALL_COUNT.load(Relaxed).checked_sub(back + 1) else { return Duration::MAX };
    EPOCH.elapsed().saturating_sub(Duration::from_micros(CALLS[number % CALLS.len()].load(Relaxed)))
}

/// Keeps one sandbox's bytes to [`BULK_RATE`] while the host is busy with calls.
#[derive(Default)]
pub struct Pace {
    /// When the bytes so far would have passed at that rate.
    due: Mutex<Duration>,
}

impl Pace {
    /// Counts bytes that have passed, and says how long the next must wait.
    pub fn after(&self, bytes: u64) -> Duration {
        let is_busy = since_call(CALLS.len() - 1) < Duration::from_secs(1);
        self.at(EPOCH.elapsed(), bytes, is_busy)
    }

    fn at(&self, now: Duration, bytes: u64, is_busy: bool) -> Duration {
        let (mut due, takes) = (self.due.lock(), bytes as f64 / BULK_RATE as f64);
        let began = (*due).max(now.saturating_sub(HEAD_START));
        *due = if is_busy { began + Duration::from_secs_f64(takes) } else { Duration::ZERO };
        due.saturating_sub(now)
    }
}

fn runnable_threads() -> Option<usize> {
    let load = fs::read_to_string("/proc/loadavg").ok()?;
    load.split(' ').nth(3)?.split_once('/')?.0.parse().ok()
}

/// Call it between two pieces. If no core is idle, it waits up to 5 ms for a call that has just begun.
pub async fn give_way() {
    let left = HEAD_START.saturating_sub(since_call(0));
    if !left.is_zero() && runnable_threads() >= Some(cores()) {
        tokio::time::sleep(left).await;
    } else {
        // Tokio's own budget would allow a hundred pieces before another task got a turn.
        tokio::task::yield_now().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flow_keeps_to_the_rate_only_while_the_host_is_busy() {
        for (is_busy, seconds) in [(true, 4.99..5.0), (false, 0.0..0.001)] {
            let (pace, began) = (Pace::default(), Duration::from_secs(60));
            let ended = (0..1000).fold(began, |now, _| now + pace.at(now, 1_000_000, is_busy));
            assert!(seconds.contains(&(ended - began).as_secs_f64()), "{ended:?}");
        }
    }
}
