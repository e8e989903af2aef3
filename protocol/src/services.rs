//! What the agent holds between connections, and so across pauses and gateways: jobs, folder
//! watches and interpreter contexts. Also the file operations beyond reading and writing.
//!
//! Answers are items: a [`Reply::Item`](crate::Reply), then that many bytes of JSON as data.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Context, Env, Exit, Language, WindowSize};

/// Values by media type. They stay as JSON text, since a number may not fit any type of ours.
pub type Formats = BTreeMap<String, Box<serde_json::value::RawValue>>;

/// The largest item that the host accepts.
pub const MAX_ITEM: usize = 32 << 20;

pub const MAX_MATCHES: usize = 1024;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Service {
    Job(JobCall),
    /// A relative path, or one that starts with `~`, starts at the home of `user`.
    Files {
        user: String,
        path: String,
        call: FileCall,
    },
    /// Gives the [`Change`]s since it was last asked.
    PollWatch(u64),
    EndWatch(u64),
    Kernel(KernelCall),
    Supervise(crate::supervision::Call),
    /// Removes these from a microVM's own disk, and gives the paths that are left on it.
    ReviewFiles(Vec<String>),
    /// Gives a [`Measure`].
    Measure,
    /// Gives the regular files that match, as up to [`MAX_MATCHES`] and one more [`Match`]es.
    Glob {
        folder: String,
        patterns: Vec<String>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Match {
    /// This is relative to the folder if its pattern is.
    pub path: String,
    pub mode: u32,
    pub size: u64,
}

/// A job is a process that no connection owns.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobCall {
    /// Starts one, and follows it.
    Start(NewJob),
    /// Gives [`JobEvent`]s, with output between them.
    Follow(Selector),
    /// Gives the pid and [`JobLabel`] of each running job.
    List,
    /// It is followed by data frames and `EndOfFile`.
    Input(Selector),
    CloseStdin(Selector),
    Resize(Selector, WindowSize),
    Signal(Selector, i32),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct NewJob {
    pub label: JobLabel,
    /// Its working directory may be relative to the user's home.
    pub context: Context,
    pub stdin: bool,
    pub terminal: Option<WindowSize>,
    pub timeout_ms: Option<u64>,
}

/// A job as its owner asked for it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JobLabel {
    pub argv: Vec<String>,
    pub env: Env,
    pub working_dir: Option<String>,
    pub tag: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Selector {
    Pid(u32),
    Tag(String),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobEvent {
    Running {
        pid: u32,
        terminal: bool,
    },
    Ended {
        exit: Exit,
        /// The signal that ended it, if a [`JobCall::Signal`] did.
        signal: Option<i32>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileCall {
    /// Gives the absolute path.
    Resolve,
    /// Gives an [`Entry`], as do `Move` and `Annotate`.
    Stat,
    /// Gives the entries down to this depth. Links are not followed.
    List(u32),
    /// Gives the new folder's entry, or none if there was a folder already.
    MakeDir,
    Move(String),
    /// A folder is removed with all that it holds. A missing path is no error.
    Remove,
    Annotate(BTreeMap<String, String>),
    /// Gives lists of [`Change`]s, the first one empty, until the connection ends.
    Follow(Watch),
    /// Gives a number for [`Service::PollWatch`].
    Watch(Watch),
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Watch {
    pub recursive: bool,
    pub with_entries: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Entry {
    pub path: String,
    /// This is the kind of what a link leads to. `None` for a broken link or a special file.
    pub kind: Option<EntryKind>,
    pub link: Option<String>,
    pub size: u64,
    pub mode: u32,
    pub owner: String,
    pub group: String,
    pub modified_ms: u64,
    pub notes: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EntryKind {
    File,
    Folder,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Change {
    /// Relative to the watched folder.
    pub name: String,
    pub kind: ChangeKind,
    pub entry: Option<Entry>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    Create,
    Write,
    Remove,
    Rename,
    Chmod,
}

/// A kernel is an interpreter that keeps its state from one cell of code to the next.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KernelCall {
    /// Gives a [`KernelInfo`] once it is ready.
    Create {
        id: String,
        language: Language,
        context: Context,
    },
    List,
    Restart(String),
    Remove(String),
    /// Gives [`CellEvent`]s, with output between them.
    Run(Cell),
    Interrupt {
        cell: u64,
    },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct KernelInfo {
    pub id: String,
    pub language: Language,
    pub working_dir: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Cell {
    /// Chosen by the host, to interrupt it from another connection.
    pub id: u64,
    pub kernel: KernelChoice,
    pub code: String,
    /// This is for a kernel that has to be started. Its variables also apply to a running one.
    pub context: Context,
    /// Variables for this cell alone.
    pub env: Env,
    pub timeout_ms: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KernelChoice {
    Id(String),
    /// The language's own kernel, which starts when first used and has its name as an id.
    Default(Language),
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CellEvent {
    Began {
        count: u64,
    },
    /// A value by media type. `main` marks that of the cell's last expression.
    Shown {
        main: bool,
        formats: Formats,
    },
    Raised {
        name: String,
        value: String,
        traceback: String,
    },
    Finished {
        timed_out: bool,
    },
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Measure {
    pub cpu_us: u64,
    /// The bytes in use and bytes of page cache, if the kernel is the sandbox's own.
    pub memory: Option<(u64, u64)>,
    pub disk_used: u64,
    pub disk_total: u64,
}

impl Language {
    pub fn name(self) -> &'static str {
        match self {
            Self::Python => "python",
            Self::Javascript => "javascript",
            Self::Bash => "bash",
            Self::Ipython => "ipython",
            Self::Typescript => "typescript",
            Self::R => "r",
            Self::Java => "java",
        }
    }
}
