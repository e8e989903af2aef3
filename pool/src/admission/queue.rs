//! Turns to start a sandbox, shared fairly among teams.
//!
//! Teams that wait are served in rotation. A full queue makes room at the expense of the team with
//! the most in it, so one team's flood costs another neither its place nor more than a permit's wait.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;

/// This is enough for a burst, and short enough that its last request waits about a second.
const MAX_WAITING: usize = 128;
const MAX_WAIT: Duration = Duration::from_secs(60);

pub struct StartQueue(Arc<Mutex<State>>);

struct State {
    free_turns: usize,
    /// The team that is served next comes first. None has an empty line.
    teams: VecDeque<(String, VecDeque<oneshot::Sender<StartPermit>>)>,
}

/// Passed to the next in line when dropped.
pub struct StartPermit(Option<Arc<Mutex<State>>>);

impl Drop for StartPermit {
    fn drop(&mut self) {
        let Some(queue) = self.0.take() else { return };
        let mut state = queue.lock();
        while let Some(next) = state.next() {
            match next.send(Self(Some(queue.clone()))) {
                Ok(()) => return,
                Err(mut unwanted) => unwanted.0 = None,
            }
        }
        state.free_turns += 1;
    }
}

impl State {
    fn next(&mut self) -> Option<oneshot::Sender<StartPermit>> {
        let (team, mut line) = self.teams.pop_front()?;
        let next = line.pop_front();
        if !line.is_empty() {
            self.teams.push_back((team, line));
        }
        next
    }

    fn waiting(&self) -> usize {
        self.teams.iter().map(|(_, line)| line.len()).sum()
    }

    /// Whoever is left out of the queue sees their sender dropped.
    fn join(&mut self, team_id: &str, place: oneshot::Sender<StartPermit>) {
        match self.teams.iter_mut().find(|(team, _)| team == team_id) {
            Some((_, line)) => line.push_back(place),
            None => self.teams.push_back((team_id.into(), [place].into())),
        }
        if self.waiting() > MAX_WAITING {
            self.teams.iter_mut().for_each(|(_, line)| line.retain(|place| !place.is_closed()));
            let is_full = self.waiting() > MAX_WAITING;
            let longest =
                self.teams.iter_mut().max_by_key(|(team, line)| (line.len(), team == team_id));
            if let Some((_, line)) = longest.filter(|_| is_full) {
                line.pop_back();
            }
            self.teams.retain(|(_, line)| !line.is_empty());
        }
    }
}

impl StartQueue {
    pub fn new(free_turns: usize) -> Self {
        Self(Arc::new(State { free_turns, teams: VecDeque::new() }.into()))
    }

    /// `None` if the queue has no room for this team, or moves too slowly.
    pub async fn permit(&self, team_id: &str) -> Option<StartPermit> {
        let (place, permit) = oneshot::channel();
        {
            let mut state = self.0.lock();
            if state.free_turns > 0 {
                state.free_turns -= 1;
                return Some(StartPermit(Some(self.0.clone())));
            }
            state.join(team_id, place);
        }
        tokio::time::timeout(MAX_WAIT, permit).await.ok()?.ok()
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::task::unconstrained;

    use super::*;

    #[tokio::test]
    async fn a_flood_costs_another_team_one_turn_and_only_itself_its_places() {
        let queue = StartQueue::new(1);
        let join = |team| {
            let mut waiting = Box::pin(unconstrained(queue.permit(team)));
            (&mut waiting).now_or_never().is_none().then_some(waiting)
        };
        let held = queue.permit("loud").await;
        let mut loud: Vec<_> = (0..200).map_while(|_| join("loud")).collect();
        assert_eq!(loud.len(), MAX_WAITING);
        let quiet = join("quiet").expect("a place");
        assert!(matches!(loud.pop().unwrap().now_or_never(), Some(None)));

        drop(held);
        assert!(matches!(loud.remove(0).now_or_never(), Some(Some(_))));
        assert!(matches!(quiet.now_or_never(), Some(Some(_))));
        // Those who give up pass their permit on.
        drop(loud);
        assert!(matches!(queue.permit("loud").now_or_never(), Some(Some(_))));
    }
}
