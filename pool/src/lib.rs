//! Warm pools, admission to the host's memory, teams' quotas, and one call's use of a sandbox.

mod activation;
mod admission;
mod feed;
mod meter;
mod quotas;
mod session;
mod warm;

pub use crate::activation::{Activation, Place, Source};
pub use crate::admission::{
    Admission, Claimant, MemorySettings, Reclaim, Ticket, hard_limit, host_memory,
};
pub use crate::feed::{CellRun, Feed};
pub use crate::meter::Reading;
pub use crate::quotas::{Amount, Ledger, Owner, Quotas, Reservation, Slot};
pub use crate::session::{Download, Execution, Overrides, Session, Tenure};
pub use crate::warm::{Bounds, Member, Pool, PoolStatus, Pools, Run, Starter, Wants};
