//! How many members a pool should hold.
//!
//! Arrivals feed an imaginary pool that never runs out and refills as fast as the real one. The
//! most refills that it has had outstanding lately is the depth that would have missed nothing,
//! and that one number reflects rate, burstiness and refill time together.

use std::collections::VecDeque;
use std::time::Duration;

/// How long a peak is remembered.
const MEMORY: Duration = Duration::from_secs(300);
/// The next peak may be a little higher than the last.
const HEADROOM: f64 = 1.5;

/// Times are measured from any fixed instant.
pub struct Sizer {
    parallel_refills: usize,
    refill_time: Option<Duration>,
    /// When each outstanding imaginary refill ends.
    outstanding: VecDeque<Duration>,
    /// Depths and when they were reached, each lower and later than the one before.
    peaks: VecDeque<(usize, Duration)>,
}

impl Sizer {
    pub fn new(parallel_refills: usize) -> Self {
        Self {
            parallel_refills,
            refill_time: None,
            outstanding: VecDeque::new(),
            peaks: VecDeque::new(),
        }
    }

    pub fn refilled_in(&mut self, took: Duration) {
        self.refill_time = Some(self.refill_time.map_or(took, |mean| (mean * 7 + took) / 8));
    }

    pub fn claimed(&mut self, now: Duration, max: usize) {
        while self.outstanding.pop_front_if(|end| *end <= now).is_some() {}
        if self.outstanding.len() < max {
            let lane = self.outstanding.len().checked_sub(self.parallel_refills);
            let start = lane.map_or(now, |index| self.outstanding[index]);
            self.outstanding
                .push_back(start + self.refill_time.unwrap_or(Duration::from_millis(50)));
        }
        let depth = self.outstanding.len();
        while self.peaks.pop_back_if(|(earlier, _)| *earlier <= depth).is_some() {}
        self.peaks.push_back((depth, now));
    }

    pub fn needed(&mut self, now: Duration) -> usize {
        while self.peaks.pop_front_if(|(_, at)| *at + MEMORY < now).is_some() {}
        let needed = self.peaks.front().map_or(0.0, |(depth, _)| *depth as f64 * HEADROOM + 1.0);
        needed.ceil() as usize
    }
}
