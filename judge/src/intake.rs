//! A bound on the bodies of the calls that are being read, or that wait for turns.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use simmer_common::{Error, Result};

const FOR_ALL: usize = 1 << 30;
const FOR_A_TEAM: usize = FOR_ALL / 2;
/// However full the rest is, each team may have this much.
const ASSURED: usize = 16 << 20;
/// A call counts as this much besides its body, which bounds their number too.
const EACH_CALL: usize = 64 << 10;

#[derive(Clone, Default)]
pub struct Intake(Arc<Mutex<HashMap<String, usize>>>);

/// One call's bytes, which are given back when this is dropped.
pub struct Share {
    intake: Intake,
    team_id: String,
    bytes: usize,
}

impl Intake {
    pub fn admit(&self, team_id: &str) -> Result<Share> {
        let mut share = Share { intake: self.clone(), team_id: team_id.into(), bytes: 0 };
        share.cover(0).map(|()| share)
    }
}

impl Share {
    /// Grows to cover a body of this size.
    pub fn cover(&mut self, body: usize) -> Result<()> {
        let (more, mut teams) =
            ((body + EACH_CALL).saturating_sub(self.bytes), self.intake.0.lock());
        let all = teams.values().sum::<usize>() + more;
        let own = teams.entry(self.team_id.clone()).or_default();
        if *own + more > if all > FOR_ALL && more > 0 { ASSURED } else { FOR_A_TEAM } {
            return Err(Error::Overloaded("too many submissions are waiting").refused("queue"));
        }
        (*own, self.bytes) = (*own + more, self.bytes + more);
        Ok(())
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut teams = self.intake.0.lock();
        teams.entry(self.team_id.clone()).and_modify(|own| *own -= self.bytes);
        teams.retain(|_, own| *own > 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_floods_leave_a_third_team_room() {
        let intake = Intake::default();
        let take = |team, size| {
            intake.admit(team).and_then(|mut share| share.cover(size).map(|()| share)).ok()
        };
        let flood = |team| std::iter::from_fn(|| take(team, 1 << 20)).collect::<Vec<_>>();
        let floods = [flood("a"), flood("b")];
        assert_eq!(floods.each_ref().map(Vec::len), [481, 481]);
        assert!(take("c", 8 << 20).is_some() && take("c", 256 << 20).is_none());
        drop(floods);
        assert!(take("c", 256 << 20).is_some());
    }
}
