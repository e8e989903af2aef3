//! What hosts say to each other, besides forwarding calls.

use serde::{Deserialize, Serialize};

/// Counts the hosts that have passed a call on. A request on the link without it is an [`Ask`].
pub const HOPS: &str = "x-simmer-hops";

/// Something that one host at a time owns.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Subject {
    Sandbox(String),
    /// A team, and a name in it.
    Tenant(String, String),
    Workspace(String, String),
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ask {
    /// Read the changes to shared records.
    CatchUp,
    /// Read the roster.
    Look,
    /// Stands in for the database while that is away.
    Owns(Subject),
    /// For the lead: build this system template.
    Build(String),
    Drain(bool),
}

/// Yes or no, or what went wrong.
pub type Answer = Result<bool, String>;
