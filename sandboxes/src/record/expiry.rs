//! An expiry is a time at which a sandbox is deleted or paused, unless its owner moves it.
//!
//! It stands still only while the owner, or the expiry itself, has paused the sandbox.

use serde::{Deserialize, Serialize};

use crate::clock::unix_ms;

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Expiry {
    /// A resume gives the sandbox this long again.
    pub seconds: u64,
    pub until_ms: u64,
    /// Whether its end pauses the sandbox. Otherwise that deletes it.
    pub pauses: bool,
    /// Whether a call may end such a pause.
    pub wakes_on_call: bool,
    /// Whether such a pause ends its processes.
    #[serde(default)]
    pub ends_processes: bool,
}

#[derive(Debug, Clone, Copy)]
pub enum ExpiryChange {
    /// Its `until_ms` is worked out when it is applied.
    New(Expiry),
    /// Ends this many seconds from now.
    EndIn(u64),
    /// Lasts at least this many seconds more. A sandbox that has no expiry gets none.
    Extend(u64),
}

impl Expiry {
    pub(crate) fn renew(&mut self) {
        self.until_ms = unix_ms() + self.seconds * 1000;
    }
}

impl ExpiryChange {
    pub(super) fn apply(self, expiry: &mut Option<Expiry>, is_held: bool) {
        let old = *expiry;
        let mut new = match (self, old) {
            (Self::New(expiry), _) => expiry,
            (Self::Extend(_), None) => return,
            (Self::EndIn(seconds) | Self::Extend(seconds), _) => {
                Expiry { seconds, ..old.unwrap_or_default() }
            }
        };
        new.renew();
        let would_shorten = old.is_some_and(|old| old.until_ms > new.until_ms);
        if !(matches!(self, Self::Extend(_)) && would_shorten && !is_held) {
            *expiry = Some(new);
        }
    }
}
