//! What a lasting sandbox is at one instant.

use std::sync::Arc;
use std::time::Instant;

use simmer_runtime::Machine;
use tokio_util::sync::CancellationToken;

use super::activity::Activity;
use super::{Reason, Record, usage};
use crate::admission::Ticket;
use crate::stored::Unsent;
use crate::team::Slot;
use crate::{Activation, Source};

/// More than an agent and the kernel hold for a sandbox that runs next to nothing.
const AGENTS_OWN: u64 = 8 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Status {
    Active,
    Pausing,
    Paused,
    Resuming,
}

impl Status {
    pub const ALL: [Self; 4] = [Self::Active, Self::Pausing, Self::Paused, Self::Resuming];

    pub fn name(self) -> &'static str {
        match self {
            Self::Active => "active",
            Self::Pausing => "pausing",
            Self::Paused => "paused",
            Self::Resuming => "resuming",
        }
    }
}

/// Where a paused sandbox is kept.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Place {
    Memory,
    Disk,
    Storage,
}

impl Place {
    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Disk => "disk",
            Self::Storage => "storage",
        }
    }
}

pub(crate) struct State {
    pub record: Record,
    pub phase: Phase,
    /// The status to show during a transition that keeps calls out.
    pub closed_as: Option<Status>,
    /// From this host, at least.
    pub deleted: bool,
    /// Whether that is because it has another owner, or none.
    pub has_left: bool,
    /// The host's disk may have failed a write of its own, which its next turn checks.
    pub doubts_disk: bool,
    pub calls: usize,
    pub last_active: Instant,
    pub unsent: Unsent,
    /// For the next wake to report.
    pub untold_recovery: Option<u64>,
    /// Whether a shutdown paused it, so that this start resumes it.
    pub was_shut_down: bool,
    /// Whether the gateway woke it unasked, which its next call is then told of.
    pub(super) is_wake_untold: bool,
    pub(super) activity: Activity,
    pub(super) usage: usage::History,
    /// Set while housekeeping has a job here, and for a while after one that failed.
    pub(super) leave_until: Option<Instant>,
    /// What callers who waited for the last wake are told.
    pub(super) last_wake: Activation,
    pub(super) slot: Option<Slot>,
}

pub(crate) enum Phase {
    Active {
        machine: Arc<dyn Machine>,
        since: Instant,
        interrupt: CancellationToken,
        _ticket: Ticket,
    },
    Frozen {
        machine: Arc<dyn Machine>,
        since: Instant,
        /// Once it has been sent to disk, the bytes that stayed in memory.
        stuck: Option<u64>,
    },
    Stopped,
    /// Its files are only in object storage.
    Away,
}

impl Phase {
    pub fn active(machine: Arc<dyn Machine>, ticket: Ticket) -> Self {
        Self::Active {
            machine,
            since: Instant::now(),
            interrupt: CancellationToken::new(),
            _ticket: ticket,
        }
    }

    pub fn frozen(machine: Arc<dyn Machine>) -> Self {
        Self::Frozen { machine, since: Instant::now(), stuck: None }
    }

    /// The bytes that only ending its processes would free, if they are worth the mention.
    pub fn stuck_bytes(&self) -> Option<u64> {
        match self {
            Self::Frozen { stuck, .. } => stuck.filter(|bytes| *bytes > AGENTS_OWN),
            _ => None,
        }
    }

    pub fn machine(&self) -> Option<Arc<dyn Machine>> {
        match self {
            Self::Active { machine, .. } | Self::Frozen { machine, .. } => Some(machine.clone()),
            Self::Stopped | Self::Away => None,
        }
    }

    pub fn place(&self) -> Option<Place> {
        match self {
            Self::Active { .. } => None,
            Self::Frozen { stuck: Some(..=AGENTS_OWN), .. } | Self::Stopped => Some(Place::Disk),
            Self::Frozen { .. } => Some(Place::Memory),
            Self::Away => Some(Place::Storage),
        }
    }
}

impl State {
    pub(super) fn new(record: Record, phase: Phase, slot: Slot) -> Self {
        let unsent = match phase {
            Phase::Away => Unsent::default(),
            _ => Unsent::since_upload(&record),
        };
        Self {
            record,
            phase,
            closed_as: None,
            deleted: false,
            has_left: false,
            doubts_disk: false,
            calls: 0,
            last_active: Instant::now(),
            unsent,
            untold_recovery: None,
            was_shut_down: false,
            is_wake_untold: false,
            activity: Default::default(),
            usage: Default::default(),
            leave_until: None,
            last_wake: Activation::new(Source::Active),
            slot: Some(slot),
        }
    }

    /// From here on, whoever has it in hand must look for it again.
    pub fn leave(&mut self) {
        (self.has_left, self.deleted, self.slot) = (self.has_left || !self.deleted, true, None);
        self.interrupt();
    }

    /// Whether it was active until the gateway paused it, for a shutdown or a move.
    pub(super) fn awaits_wake(&self) -> bool {
        let is_by_host = self.record.paused.is_some_and(|paused| paused.reason == Reason::Host);
        self.record.was_moved() || (self.was_shut_down && is_by_host)
    }

    pub fn doubt_disk(&mut self) {
        self.doubts_disk |= self.phase.machine().is_some() || self.closed_as.is_some();
    }

    pub fn is_disk_in_doubt(&mut self) -> bool {
        if let Phase::Active { machine, .. } | Phase::Frozen { machine, .. } = &self.phase {
            self.doubts_disk |= machine.agent().take_disk_doubt();
        }
        self.doubts_disk
    }

    pub fn status(&self) -> Status {
        self.closed_as.unwrap_or(self.phase.place().map_or(Status::Active, |_| Status::Paused))
    }

    /// Cuts off the calls in progress. Their processes go on.
    pub fn interrupt(&mut self) {
        if let Phase::Active { interrupt, .. } = &mut self.phase {
            std::mem::take(interrupt).cancel();
        }
    }
}

#[derive(Debug, Clone)]
pub enum Holder {
    This,
    /// With the host's id, unless none owns it.
    Other(Option<String>),
}

#[derive(Clone)]
pub struct View {
    pub holder: Holder,
    pub record: Record,
    pub status: Status,
    pub paused_in: Option<Place>,
}
