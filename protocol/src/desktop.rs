//! Input for a sandbox's X display, and pictures of it.
//!
//! A child of the agent does one [`Task`]. It prints an [`Outcome`] on one line, and then any picture.

use serde::{Deserialize, Serialize};

pub type Point = (u16, u16);

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Task {
    pub actions: Vec<Action>,
    pub capture: Option<Capture>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    /// Moves, and then has the button go down for each `true` and up for each `false`.
    Pointer {
        to: Option<Point>,
        button: u8,
        presses: Vec<bool>,
        /// These keysyms are down meanwhile.
        held: Vec<u32>,
    },
    Scroll {
        dx: i32,
        dy: i32,
        held: Vec<u32>,
    },
    /// Presses these keysyms in order, and releases them in reverse.
    Chord(Vec<u32>),
    Text(String),
    Resize(Point),
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Capture {
    pub is_jpeg: bool,
    /// It waits this long after the actions, or with `until_change` at most this long.
    pub settle_ms: u64,
    pub until_change: bool,
    /// It then waits for the screen to have been still for this long.
    pub quiet_ms: u64,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    NoDisplay(String),
    /// No action was done.
    OffScreen {
        index: usize,
        screen: Point,
    },
    Done(Report),
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// The actions that were done before any failure.
    pub executed: usize,
    pub action_error: Option<String>,
    pub capture_error: Option<String>,
    pub size: Point,
    pub changed: bool,
    /// The time spent waiting for its turn, acting, settling and capturing.
    pub phases_ms: [u64; 4],
}
