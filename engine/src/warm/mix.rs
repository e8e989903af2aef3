//! How many of a pool's members should be able to last.
//!
//! Such a member serves any claim. One for a single call costs a fraction of that to make, but only
//! `/run` can use it. So a pool holds the two in proportion to the demand for each.

/// The members that recent claims of each kind would have needed.
#[derive(Debug, Clone, Copy)]
pub struct Demand {
    pub lasting: usize,
    pub one_call: usize,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Mix {
    pub lasting: usize,
    pub one_call: usize,
}

impl Mix {
    /// A quiet pool has CPU to spare, and does not know what will come next.
    pub fn of(target: usize, demand: Demand, is_quiet: bool) -> Self {
        let lasting = match demand {
            Demand { one_call: 0, .. } => target,
            Demand { lasting, one_call } => (target * lasting).div_ceil(lasting + one_call),
        };
        // One that `/run` leaves alone costs nothing to keep for the first create.
        let lasting =
            lasting.max(if is_quiet { target.div_ceil(2) } else { usize::from(target > 1) });
        Self { lasting, one_call: target - lasting }
    }

    pub fn total(self) -> usize {
        self.lasting + self.one_call
    }

    /// Whether `/run` may take one of `ready` lasting members. It would otherwise empty their share
    /// as fast as that is refilled, and pay the higher price for every call.
    pub fn spares_a_lasting(self, ready: usize) -> bool {
        self.one_call == 0 || ready > self.lasting
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mix(target: usize, lasting: usize, one_call: usize, is_quiet: bool) -> (usize, usize) {
        let mix = Mix::of(target, Demand { lasting, one_call }, is_quiet);
        (mix.lasting, mix.one_call)
    }

    #[test]
    fn a_pool_that_has_seen_no_run_can_serve_anything() {
        assert_eq!(mix(100, 0, 0, true), (100, 0));
        assert_eq!(mix(8, 3, 0, false), (8, 0));
    }

    #[test]
    fn a_flood_of_runs_leaves_a_member_for_rare_creates() {
        assert_eq!(mix(8, 0, 32, false), (1, 7));
        assert_eq!(mix(1, 0, 32, false), (0, 1));
        assert_eq!(mix(8, 3, 32, false), (1, 7));
        assert_eq!(mix(1, 3, 32, false), (1, 0));
        assert!(!Mix { lasting: 1, one_call: 7 }.spares_a_lasting(1));
        assert!(Mix { lasting: 1, one_call: 0 }.spares_a_lasting(1));
    }

    #[test]
    fn at_least_half_of_a_quiet_pool_can_last() {
        assert_eq!(mix(1, 0, 3, true), (1, 0));
        assert_eq!(mix(5, 0, 3, true), (3, 2));
    }
}
