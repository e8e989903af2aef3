//! Work on the files of one mounted workspace, which no link can lead out of.
//!
//! A child of the agent does one [`Task`], with the mount as its working directory. It prints a file's bytes,
//! or else a list of [`Stat`]s. If it fails, its exit code is the error's number.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Task {
    pub path: String,
    pub operation: Operation,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    Stat,
    /// Lists down to this depth.
    List(u32),
    Read,
    Remove,
    Set(Attributes),
    MakeDir {
        attributes: Attributes,
        with_parents: bool,
    },
    /// The input is pieces that each follow their length, in four big-endian bytes. An empty one ends it.
    Write {
        attributes: Attributes,
        replaces: bool,
    },
}

impl Operation {
    pub fn writes(self) -> bool {
        !matches!(self, Self::Stat | Self::List(_) | Self::Read)
    }
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Attributes {
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub mode: Option<u32>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Stat {
    pub path: String,
    pub size: u64,
    /// This has the bits of the file's type too.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// The times of its last access, of its content's last change, and of its inode's.
    pub times_ms: [u64; 3],
    pub target: Option<String>,
}
