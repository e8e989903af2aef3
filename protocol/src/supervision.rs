//! Named processes that the agent keeps running, which users know as services.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Context;

/// The service that runs a template's command.
pub const START_CMD: &str = "start_cmd";
/// This much of each service's latest output is kept.
pub const LOG_BYTES: usize = 64 << 10;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Call {
    /// Starts these, and ends all others but a template's own. The variables are for all, and are sent once
    /// since they may be large.
    Set(BTreeMap<String, Unit>, crate::Env),
    /// Gives each its time to end in good order.
    StopAll,
    /// Gives a [`Report`], by name, on each that has moved on from its cursor.
    Report(BTreeMap<String, Cursor>),
    /// Returns when there is something to report, or after half a minute.
    Wait(BTreeMap<String, Cursor>),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Unit {
    pub command: String,
    pub context: Context,
    pub has_default_dir: bool,
    pub restart: Restart,
    pub keep_awake: bool,
    /// A process is replaced when this changes. Other changes wait for its next start. A template's own has 0.
    pub revision: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Restart {
    Always,
    #[default]
    OnFailure,
    Never,
}

/// How much of a service's story has been read.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    /// It tells this story from that of an earlier revision or boot.
    pub instance: u64,
    pub written: u64,
    pub changes: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub cursor: Cursor,
    pub status: Status,
    pub log: String,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub state: State,
    pub pid: Option<u32>,
    pub started_ms: Option<u64>,
    pub restarts: u64,
    pub last_exit: Option<LastExit>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    #[default]
    Starting,
    Running,
    /// It has ended, and waits out its back-off.
    Restarting,
    Exited,
    Failed,
    Stopped,
}

impl State {
    pub fn is_final(self) -> bool {
        matches!(self, Self::Exited | Self::Failed | Self::Stopped)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct LastExit {
    pub code: i32,
    pub signal: Option<i32>,
    pub out_of_memory: bool,
    pub at_ms: u64,
}
