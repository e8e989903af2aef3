//! A lease: a time at which a sandbox is deleted or paused, unless its owner moves it.
//!
//! It stands still only while the owner, or the lease itself, has paused the sandbox.

use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use simmer_protocol::unix_ms;

use super::{Changes, Reason, Record, Sandbox};
use crate::{Engine, Error, Result, Session};

/// The least that a sandbox gets when a call wakes it.
const AFTER_CALL_SECONDS: u64 = 300;

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Lease {
    /// What a resume starts anew.
    pub seconds: u64,
    pub until_ms: u64,
    /// Whether its end pauses the sandbox. Otherwise that deletes it.
    pub pauses: bool,
    /// Whether a call may end such a pause.
    pub wakes_on_call: bool,
}

#[derive(Debug, Clone, Copy)]
pub enum LeaseChange {
    /// Its `until_ms` is worked out when it is applied.
    New(Lease),
    /// Ends this many seconds from now.
    EndIn(u64),
    /// Lasts at least this many seconds more. A sandbox that has no lease gets none.
    Extend(u64),
}

impl Lease {
    pub(super) fn renew(&mut self) {
        self.until_ms = unix_ms() + self.seconds * 1000;
    }
}

impl LeaseChange {
    pub(super) fn apply(self, record: &mut Record) {
        let old = record.timers.lease;
        let mut new = match (self, old) {
            (Self::New(lease), _) => lease,
            (Self::Extend(_), None) => return,
            (Self::EndIn(seconds) | Self::Extend(seconds), _) => {
                Lease { seconds, ..old.unwrap_or_default() }
            }
        };
        new.renew();
        let would_shorten = old.is_some_and(|old| old.until_ms > new.until_ms);
        if !(matches!(self, Self::Extend(_)) && would_shorten && !record.is_held()) {
            record.timers.lease = Some(new);
        }
    }
}

impl Record {
    /// Whether it is paused because its owner wanted that, and not by the gateway's choice.
    pub fn is_held(&self) -> bool {
        self.paused.is_some_and(|paused| paused.reason == Reason::Asked)
    }

    pub(super) fn ended_lease(&self) -> Option<Lease> {
        self.timers.lease.filter(|lease| !self.is_held() && lease.until_ms <= unix_ms())
    }
}

impl Sandbox {
    pub fn lease(&self) -> Option<Lease> {
        self.state.lock().record.timers.lease
    }

    fn held_lease(&self) -> Option<Lease> {
        let record = &self.state.lock().record;
        record.timers.lease.filter(|_| record.is_held())
    }

    /// Whether it stays paused until it is resumed, whatever calls come.
    pub fn ignores_calls(&self) -> bool {
        self.held_lease().is_some_and(|lease| !lease.wakes_on_call)
    }
}

impl Engine {
    /// Like `enter`, for calls that may wake a sandbox only if its lease says so.
    pub async fn enter_leased(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        arrived: Instant,
    ) -> Result<Session> {
        match sandbox.held_lease() {
            None => self.enter(sandbox, arrived).await,
            Some(Lease { wakes_on_call: true, seconds, .. }) => {
                self.enter_for(sandbox, seconds.max(AFTER_CALL_SECONDS), arrived).await
            }
            Some(_) => Err(Error::Conflict("the sandbox is paused until it is resumed".into())),
        }
    }

    /// Wakes the sandbox if need be, with a lease that lasts at least `seconds` more.
    pub async fn enter_for(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        seconds: u64,
        arrived: Instant,
    ) -> Result<Session> {
        let lease = Some(LeaseChange::Extend(seconds));
        self.update(sandbox, Changes { lease, ..Changes::default() }).await?;
        self.enter(sandbox, arrived).await
    }

    /// Before a wake, and on disk, so that no crash can leave it awake on its old lease.
    pub(super) async fn renew_held_lease(&self, sandbox: &Sandbox) -> Result<()> {
        if sandbox.held_lease().is_none() {
            return Ok(());
        }
        self.save(sandbox, |record| record.timers.lease.iter_mut().for_each(Lease::renew)).await
    }

    /// Every team's.
    pub fn leased_sandboxes(&self) -> Vec<Arc<Sandbox>> {
        let leased = self.sandboxes.iter().filter(|sandbox| sandbox.lease().is_some());
        leased.map(|sandbox| sandbox.clone()).collect()
    }
}
