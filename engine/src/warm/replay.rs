//! Replays arrival traces against the sizer, and against a fixed pool of the same mean size.

use std::f64::consts::TAU;
use std::time::Duration;

use rand::{Rng, SeedableRng, rngs::StdRng};

use super::sizer::Sizer;

const REFILL: f64 = 0.04;
const LANES: usize = 2;
const MIN: usize = 1;
const MAX: usize = 200;
/// Both pools get this long to settle before misses count.
const SETTLING: f64 = 120.0;

/// Poisson arrivals whose rate per second varies with time.
fn trace(seconds: f64, rate: impl Fn(f64) -> f64) -> Vec<f64> {
    const HIGHEST: f64 = 200.0;
    let (mut random, mut now, mut arrivals) = (StdRng::seed_from_u64(7), 0.0, Vec::new());
    while now < seconds {
        now -= random.random::<f64>().ln() / HIGHEST;
        if random.random::<f64>() * HIGHEST < rate(now) {
            arrivals.push(now);
        }
    }
    arrivals
}

/// Returns the misses, and the mean number of members, ready or starting.
fn replay(arrivals: &[f64], fixed: Option<usize>) -> (usize, f64) {
    let mut sizer = Sizer::new(LANES);
    sizer.refilled_in(Duration::from_secs_f64(REFILL));
    let (mut ready, mut starting, mut misses) = (0, Vec::<f64>::new(), 0);
    let (mut now, mut member_seconds, mut arrivals) = (0.0, 0.0, arrivals.iter().peekable());
    while let Some(&&arrival) = arrivals.peek() {
        let clock = Duration::from_secs_f64(now);
        let target = fixed.unwrap_or_else(|| sizer.needed(clock).clamp(MIN, MAX));
        ready = ready.min(target);
        while starting.len() < LANES && ready + starting.len() < target {
            starting.push(now + REFILL);
        }
        let next = starting.iter().fold(arrival.min(now + 1.0), |next, end| next.min(*end));
        member_seconds += (ready + starting.len()) as f64 * (next - now);
        now = next;
        ready += starting.extract_if(.., |end| *end <= now).count();
        if arrivals.next_if(|arrival| **arrival <= now).is_some() {
            sizer.claimed(Duration::from_secs_f64(now), MAX);
            misses += usize::from(ready == 0 && now > SETTLING);
            ready = ready.saturating_sub(1);
        }
    }
    (misses, member_seconds / now)
}

/// The misses of each pool. The fixed one's size is rounded up, in its favour.
fn compare(name: &str, arrivals: &[f64]) -> (usize, usize) {
    let (sized, mean) = replay(arrivals, None);
    let (fixed, _) = replay(arrivals, Some(mean.ceil() as usize));
    println!(
        "{name}: {} requests, {mean:.1} members; misses: {sized} sized, {fixed} fixed",
        arrivals.len()
    );
    (sized, fixed)
}

#[test]
fn a_steady_load_misses_no_more_than_a_fixed_pool() {
    let (sized, fixed) = compare("steady", &trace(3600.0, |_| 20.0));
    assert!(sized <= fixed, "{sized} > {fixed}");
}

#[test]
fn a_spiky_load_misses_less_than_a_fixed_pool() {
    // For ten minutes of each hour, a one-second spike every twenty seconds.
    let rate = |at: f64| if at % 3600.0 > 3000.0 && at % 20.0 < 1.0 { 120.0 } else { 2.0 };
    let (sized, fixed) = compare("spiky", &trace(3.0 * 3600.0, rate));
    assert!(sized < fixed, "{sized} >= {fixed}");
}

#[test]
fn a_daily_cycle_misses_less_than_a_fixed_pool() {
    let rate = |at: f64| 0.2 + 42.0 * (0.5 - 0.5 * (TAU * at / 86_400.0).cos()).powi(2);
    let (sized, fixed) = compare("daily", &trace(86_400.0, rate));
    assert!(sized < fixed, "{sized} >= {fixed}");
}

#[test]
fn a_quiet_pool_shrinks_to_its_minimum() {
    let mut sizer = Sizer::new(LANES);
    (0..50).for_each(|_| sizer.claimed(Duration::ZERO, 20));
    assert!(sizer.needed(Duration::from_secs(1)) >= 20);
    assert_eq!(sizer.needed(Duration::from_secs(301)), 0);
}
