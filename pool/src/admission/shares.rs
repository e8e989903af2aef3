//! Who is still let in when the budget is spent.
//!
//! An awake sandbox can grow to its limit without asking, and a paused one may keep its memory. So
//! a few can hold the whole budget for good, and only their own team should then be refused.

use std::collections::HashMap;
use std::sync::Arc;

use simmer_runtime::Machine;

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

/// The bytes that calls hold, and that each team's lasting sandboxes do.
#[derive(Default)]
pub struct Holdings {
    calls: u64,
    teams: HashMap<String, u64>,
}

impl Holdings {
    /// Each is read from its own sandboxes. What is left of the host's total would also count a
    /// tenant that has grown since, or is being made or deleted, against the calls.
    pub fn read(calls: &[Arc<dyn Machine>], lasting: Vec<(String, Arc<dyn Machine>)>) -> Self {
        let held = |machine: &Arc<dyn Machine>| machine.memory().map_or(0, |(used, _)| used);
        let mut all = Self { calls: calls.iter().map(held).sum(), teams: HashMap::new() };
        for (team_id, machine) in lasting {
            all.add(Claimant::Team(&team_id), held(&machine));
        }
        all
    }

    fn of(&mut self, claimant: Claimant) -> &mut u64 {
        match claimant {
            Claimant::Call => &mut self.calls,
            Claimant::Team(id) => self.teams.entry(id.into()).or_default(),
        }
    }

    pub fn add(&mut self, claimant: Claimant, bytes: u64) {
        *self.of(claimant) += bytes;
    }

    pub fn remove(&mut self, claimant: Claimant, bytes: u64) {
        let held = self.of(claimant);
        *held -= bytes;
        if let (0, Claimant::Team(id)) = (*held, claimant) {
            self.teams.remove(id);
        }
    }

    /// Gives the bytes that are left of the claimant's share.
    pub fn room_for(&self, claimant: Claimant, budget: u64) -> u64 {
        let for_calls = budget / FOR_CALLS;
        match claimant {
            Claimant::Call => for_calls.saturating_sub(self.calls),
            Claimant::Team(id) => {
                let teams = self.teams.len() + usize::from(!self.teams.contains_key(id));
                let own = self.teams.get(id).copied().unwrap_or(0);
                ((budget - for_calls) / teams as u64).saturating_sub(own)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_those_who_spent_the_budget_are_over_their_share() {
        let is_under = |claimant, calls| {
            let teams = [("hog".into(), 1400), ("small".into(), 100)].into();
            Holdings { calls, teams }.room_for(claimant, 1024) > 0
        };
        assert!(!is_under(Claimant::Team("hog"), 0));
        assert!(is_under(Claimant::Team("small"), 0) && is_under(Claimant::Team("new"), 0));
        assert!(is_under(Claimant::Call, 100) && !is_under(Claimant::Call, 200));
    }
}
