//! What awake sandboxes have been promised of the budget, and whose each promise is.

use std::sync::Arc;

use parking_lot::Mutex;

use super::shares::{Claimant, Holdings};

#[derive(Default)]
struct Sums {
    all: u64,
    /// What is not in here is promised to pools' members.
    claimed: Holdings,
}

#[derive(Clone, Default)]
pub struct Promises(Arc<Mutex<Sums>>);

enum Holder {
    Pool,
    Call,
    Team(String),
}

impl Holder {
    fn claimant(&self) -> Option<Claimant<'_>> {
        match self {
            Self::Pool => None,
            Self::Call => Some(Claimant::Call),
            Self::Team(id) => Some(Claimant::Team(id)),
        }
    }
}

/// An awake sandbox's share of the budget.
pub struct Ticket {
    share: u64,
    holder: Holder,
    promises: Promises,
}

impl Promises {
    pub fn sum(&self) -> u64 {
        self.0.lock().all
    }

    /// Promises it if all that is promised then stays within `budget`.
    pub fn within(&self, share: u64, budget: u64) -> Option<Ticket> {
        let mut sums = self.0.lock();
        (sums.all + share <= budget).then(|| self.add(&mut sums, share))
    }

    /// This is `within`, but it may also go past the budget for a claimant that has not had its part of that.
    pub fn within_share(&self, share: u64, budget: u64, claimant: Claimant) -> Option<Ticket> {
        let mut sums = self.0.lock();
        let fits = sums.all + share <= budget || share <= sums.claimed.room_for(claimant, budget);
        let mut ticket = fits.then(|| self.add(&mut sums, share))?;
        ticket.hand_over(&mut sums, claimant);
        Some(ticket)
    }

    pub fn anyway(&self, share: u64) -> Ticket {
        self.add(&mut self.0.lock(), share)
    }

    fn add(&self, sums: &mut Sums, share: u64) -> Ticket {
        sums.all += share;
        Ticket { share, holder: Holder::Pool, promises: self.clone() }
    }
}

impl Ticket {
    pub(crate) fn held_by(mut self, claimant: Claimant) -> Self {
        let promises = self.promises.clone();
        self.hand_over(&mut promises.0.lock(), claimant);
        self
    }

    fn hand_over(&mut self, sums: &mut Sums, to: Claimant) {
        self.release(sums);
        sums.claimed.add(to, self.share);
        self.holder = match to {
            Claimant::Call => Holder::Call,
            Claimant::Team(id) => Holder::Team(id.into()),
        };
    }

    fn release(&self, sums: &mut Sums) {
        if let Some(claimant) = self.holder.claimant() {
            sums.claimed.remove(claimant, self.share);
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut sums = self.promises.0.lock();
        sums.all -= self.share;
        self.release(&mut sums);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_gets_the_budget_and_the_others_only_their_parts() {
        let promises = Promises::default();
        let burst = |claimant| {
            std::iter::from_fn(|| promises.within_share(100, 1600, claimant)).collect::<Vec<_>>()
        };
        let all = [Claimant::Team("first"), Claimant::Team("second"), Claimant::Call].map(burst);
        assert_eq!(all.each_ref().map(Vec::len), [16, 7, 2]);
        drop(all);
        assert_eq!((promises.sum(), burst(Claimant::Team("second")).len()), (0, 16));
    }
}
