//! Turns to run a build or a case.
//!
//! A free turn goes to the waiting team that has the fewest. A team that has none never waits, so
//! programs that sleep through every turn hold up only their own team.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;

#[derive(Clone)]
pub struct Turns(Arc<Mutex<State>>);

struct State {
    size: usize,
    taken: usize,
    teams: HashMap<String, Line>,
}

#[derive(Default)]
struct Line {
    taken: usize,
    most: usize,
    /// This many of its turns have got a sandbox.
    lent: usize,
    waiting: VecDeque<oneshot::Sender<Turn>>,
}

/// This passes to the next in line when it is dropped.
pub struct Turn {
    turns: Turns,
    team_id: String,
}

/// Counts as a sandbox that the team will give back.
pub struct Loan(Arc<Turn>);

impl Turns {
    pub fn new(size: usize) -> Self {
        Self(Arc::new(State { size, taken: 0, teams: HashMap::new() }.into()))
    }

    /// The team has no more than `most` at once.
    pub async fn take(&self, team_id: &str, most: usize) -> Turn {
        let (place, turn) = oneshot::channel();
        {
            let mut state = self.0.lock();
            let line = state.teams.entry(team_id.into()).or_default();
            line.most = most.max(1);
            line.waiting.push_back(place);
        }
        self.deal();
        turn.await.expect("a place is kept until it is served")
    }

    fn deal(&self) {
        // The lock is let go before each send, since a turn that nobody takes is dropped.
        while let Some((team_id, place)) = self.next() {
            let _ = place.send(Turn { turns: self.clone(), team_id });
        }
    }

    fn next(&self) -> Option<(String, oneshot::Sender<Turn>)> {
        let State { size, taken, teams } = &mut *self.0.lock();
        teams.retain(|_, line| {
            while line.waiting.pop_front_if(|place| place.is_closed()).is_some() {}
            line.taken > 0 || !line.waiting.is_empty()
        });
        let may_go = |line: &Line| {
            !line.waiting.is_empty()
                && line.taken < line.most
                && (*taken < *size || line.taken == 0)
        };
        let (team_id, line) =
            teams.iter_mut().filter(|(_, line)| may_go(line)).min_by_key(|(_, line)| line.taken)?;
        (*taken, line.taken) = (*taken + 1, line.taken + 1);
        Some((team_id.clone(), line.waiting.pop_front()?))
    }
}

impl Turn {
    fn with_line<T>(&self, work: impl FnOnce(&mut Line) -> T) -> T {
        work(
            self.turns
                .0
                .lock()
                .teams
                .get_mut(&self.team_id)
                .expect("a team is kept while it has a turn"),
        )
    }

    pub fn loan(self: &Arc<Self>) -> Loan {
        self.with_line(|line| line.lent += 1);
        Loan(self.clone())
    }

    pub fn team_has_loan(&self) -> bool {
        self.with_line(|line| line.lent > 0)
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.0.with_line(|line| line.lent -= 1);
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.with_line(|line| line.taken -= 1);
        self.turns.0.lock().taken -= 1;
        self.turns.deal();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    /// Takes out of the line those that have got their turn.
    fn served(line: &mut Vec<impl Future<Output = Turn> + Unpin>) -> Vec<Turn> {
        let mut given = Vec::new();
        line.retain_mut(|place| place.now_or_never().map(|turn| given.push(turn)).is_none());
        given
    }

    #[test]
    fn a_flood_leaves_another_team_one_turn_at_once_and_then_its_half() {
        let turns = Turns::new(4);
        let ask = |team, count| (0..count).map(|_| Box::pin(turns.take(team, 100))).collect();
        let (mut loud, mut quiet) = (ask("loud", 100), ask("quiet", 10));
        let mut louds = served(&mut loud);
        let quiets = served(&mut quiet);
        assert_eq!((louds.len(), quiets.len()), (4, 1));
        louds.truncate(2);
        let second = served(&mut quiet);
        assert_eq!((served(&mut loud).len(), second.len()), (0, 1));

        drop((loud, quiet, louds, quiets, second));
        let state = turns.0.lock();
        assert_eq!((state.taken, state.teams.len()), (0, 0));
    }
}
