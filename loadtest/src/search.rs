//! The search for the highest rate that holds. It decides; the caller runs the trials.

/// The search ends when the lowest rate that failed is this close to the highest that held.
const PRECISION: f64 = 1.05;
const MOST_TRIALS: u32 = 20;
/// The search gives up below this, or below its starting rate if that is lower.
const LOWEST_RATE: f64 = 1.0;

/// Doubles or halves the rate until one has held and one has failed, then bisects.
#[derive(Debug)]
pub struct Search {
    start: f64,
    ceiling: f64,
    held: Option<f64>,
    failed: Option<f64>,
    trials: u32,
}

impl Search {
    pub fn new(start: f64, ceiling: f64) -> Self {
        Self { start: start.min(ceiling), ceiling, held: None, failed: None, trials: 0 }
    }

    /// The rate to try next, or `None` when the search is over.
    pub fn next_rate(&self) -> Option<f64> {
        if self.trials >= MOST_TRIALS {
            return None;
        }
        match (self.held, self.failed) {
            (None, None) => Some(self.start),
            (Some(held), None) => (held < self.ceiling).then(|| (held * 2.0).min(self.ceiling)),
            (None, Some(failed)) => (failed > LOWEST_RATE).then(|| (failed / 2.0).max(LOWEST_RATE)),
            (Some(held), Some(failed)) => {
                (failed > held * PRECISION).then(|| (held * failed).sqrt())
            }
        }
    }

    /// Notes how the rate that [`Search::next_rate`] gave fared.
    pub fn record(&mut self, rate: f64, held: bool) {
        self.trials += 1;
        *(if held { &mut self.held } else { &mut self.failed }) = Some(rate);
    }

    /// The highest rate that has held.
    pub fn best(&self) -> Option<f64> {
        self.held
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(capacity: f64) -> Option<f64> {
        let mut search = Search::new(20.0, 10_000.0);
        while let Some(rate) = search.next_rate() {
            assert!(rate <= 10_000.0);
            search.record(rate, rate <= capacity);
        }
        search.best()
    }

    #[test]
    fn capacity_is_found_from_above_and_below() {
        for capacity in [1.0, 3.3, 20.0, 777.0, 9_999.0] {
            let found = find(capacity).unwrap();
            assert!(found <= capacity && found * PRECISION >= capacity, "{found} for {capacity}");
        }
    }

    #[test]
    fn the_search_ends_at_either_bound() {
        assert_eq!(find(1e9), Some(10_000.0));
        assert_eq!(find(0.0), None);
    }
}
