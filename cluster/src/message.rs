//! What hosts say to each other, besides forwarding calls.

use serde::{Deserialize, Serialize};
use simmer_common::Subject;

/// Counts the hosts that have passed a call on. A request on the link without it is an [`Ask`].
pub const HOPS: &str = "x-simmer-hops";

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ask {
    /// Read the changes to shared records.
    CatchUp,
    /// Read the roster.
    Look,
    /// Say whether you own this. It stands in for the database while that is away.
    Owns(Subject),
    /// As the lead, build this system template.
    Build(String),
    Drain(bool),
    /// Give up this team's workspace of this name, unless it is attached.
    Release(String, String),
}

/// Yes or no, or what went wrong.
pub type Answer = Result<bool, String>;
