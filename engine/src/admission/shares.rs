//! Who is still let in when the budget is spent.
//!
//! An awake sandbox can grow to its limit without asking, and a paused one may keep its memory. So
//! a few can hold the whole budget for good, and only their own team should then be refused.

use std::collections::HashMap;

/// The part of the budget that lasting sandboxes cannot take from calls.
const FOR_CALLS: u64 = 8;

/// What a sandbox is wanted for.
#[derive(Clone, Copy)]
pub enum Claimant<'a> {
    /// It ends with its call.
    Call,
    /// It is this team's until it is deleted.
    Team(&'a str),
}

/// The bytes that each team's lasting sandboxes hold.
#[derive(Default)]
pub struct Holdings(pub HashMap<String, u64>);

impl Holdings {
    /// `used` is what all sandboxes hold, whether they last or not.
    pub fn is_under_share(&self, claimant: Claimant, used: u64, budget: u64) -> bool {
        let for_calls = budget / FOR_CALLS;
        match claimant {
            Claimant::Call => used.saturating_sub(self.0.values().sum()) < for_calls,
            Claimant::Team(id) => {
                let teams = self.0.len() + usize::from(!self.0.contains_key(id));
                self.0.get(id).copied().unwrap_or(0) < (budget - for_calls) / teams as u64
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_those_who_spent_the_budget_are_over_their_share() {
        let holdings = Holdings([("hog".into(), 1400), ("small".into(), 100)].into());
        let is_under = |claimant, used| holdings.is_under_share(claimant, used, 1024);
        assert!(!is_under(Claimant::Team("hog"), 1500));
        assert!(is_under(Claimant::Team("small"), 1500) && is_under(Claimant::Team("new"), 1500));
        assert!(is_under(Claimant::Call, 1600) && !is_under(Claimant::Call, 1700));
    }
}
