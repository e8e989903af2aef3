//! When requests are due.

use std::fmt;
use std::time::Duration;

use rand::Rng;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Arrivals {
    /// Evenly spaced
    Constant,
    /// Independent, as from many users
    Poisson,
}

#[derive(Debug, Clone, Copy)]
pub enum Load {
    /// `rate` requests per second, however slow the answers are.
    Open { rate: f64, arrivals: Arrivals },
    /// `size` requests at once, every `gap`.
    Burst { size: u32, gap: Duration },
    /// Each client asks again as soon as it has an answer.
    Closed { clients: u32 },
}

impl Load {
    /// The times at which requests are due, from zero. A closed loop has no schedule.
    pub(crate) fn schedule(self, mut rng: impl Rng) -> impl Iterator<Item = Duration> {
        let mut clock = 0.0;
        (0u64..).map_while(move |n| {
            let seconds = match self {
                Self::Open { rate, arrivals: Arrivals::Constant } => n as f64 / rate,
                Self::Open { rate, arrivals: Arrivals::Poisson } => {
                    let due = clock;
                    clock -= (1.0 - rng.random::<f64>()).ln() / rate;
                    due
                }
                Self::Burst { size, gap } => n.checked_div(size.into())? as f64 * gap.as_secs_f64(),
                Self::Closed { .. } => return None,
            };
            Duration::try_from_secs_f64(seconds).ok()
        })
    }
}

impl fmt::Display for Load {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Open { rate, arrivals } => {
                let spacing = if arrivals == Arrivals::Poisson { "Poisson" } else { "constant" };
                write!(f, "open loop, {}/s, {spacing} arrivals", (rate * 1e3).round() / 1e3)
            }
            Self::Burst { size, gap } => {
                write!(f, "bursts of {size} every {}", humantime::format_duration(gap))
            }
            Self::Closed { clients } => write!(f, "closed loop, concurrency {clients}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;

    use super::*;

    fn seconds(load: Load, count: usize) -> Vec<f64> {
        let rng = rand::rngs::StdRng::seed_from_u64(1);
        load.schedule(rng).take(count).map(|due| due.as_secs_f64()).collect()
    }

    #[test]
    fn constant_arrivals_do_not_drift() {
        let due = seconds(Load::Open { rate: 3.0, arrivals: Arrivals::Constant }, 30_001);
        assert_eq!((due[0], due[30_000]), (0.0, 10_000.0));
    }

    #[test]
    fn poisson_gaps_are_exponential() {
        let due = seconds(Load::Open { rate: 100.0, arrivals: Arrivals::Poisson }, 50_001);
        assert!((due[50_000] / 500.0 - 1.0).abs() < 0.03);
        let long = due.windows(2).filter(|pair| pair[1] - pair[0] > 0.01).count();
        assert!((long as f64 / 50_000.0 - (-1f64).exp()).abs() < 0.02);
    }

    #[test]
    fn a_burst_is_due_all_at_once() {
        let load = Load::Burst { size: 3, gap: Duration::from_secs(2) };
        assert_eq!(seconds(load, 7), [0.0, 0.0, 0.0, 2.0, 2.0, 2.0, 4.0]);
    }
}
