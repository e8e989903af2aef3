//! Requests to the agent, and its replies.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Cost, Limit, Limits};

pub type Env = BTreeMap<String, String>;

/// This limit applies in the answer to [`Request::LendFreeBlocks`].
pub const MAX_FREE_RANGES: usize = 1 << 16;

/// Every request ends with [`Reply::Done`] or [`Reply::Failed`] unless it says otherwise.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Ping,
    Renew(Renewal),
    Prestart(Prestart),
    /// Ends unused pre-started processes and returns their memory.
    DropSpares,
    /// The agent answers with `Started`, output frames, then `Exited`. Losing the connection ends
    /// nothing.
    Exec(Exec),
    /// This is sent during an exec.
    CloseStdin,
    /// This is sent during an exec on a terminal.
    Resize(WindowSize),
    /// Signals the process group of a running exec.
    Signal {
        exec: u64,
        signal: i32,
    },
    /// Ends a running exec and everything that it started.
    Kill {
        exec: u64,
    },
    /// It is followed by data frames and `EndOfFile`. The file is replaced only once it is whole.
    WriteFile(WriteFile),
    EndOfFile,
    /// The agent answers with `Reading`, data frames, then `Done`.
    ReadFile {
        path: String,
    },
    /// The agent answers with items and output. `unix_ms` is as for an exec.
    Service {
        service: crate::services::Service,
        unix_ms: u64,
    },
    /// Flushes the root and the workspace to their disks.
    Sync,
    /// Fails if either has lost a write.
    ProbeDisks,
    /// Asks whether a start from the disks, with these names, would find all as it is now.
    /// Answered by `Bare`.
    IsBare(Renewal),
    /// The agent answers with `Usage`.
    Usage,
    /// Lets each of a microVM's disks take only this many more bytes, or any. Answered by `Used`.
    LimitDisks {
        growth: Option<u64>,
    },
    /// Freezes a microVM's disks until the connection closes. Answered, in no frame, by the number of
    /// their free ranges and then each one's disk (1 is the workspace), start and length: all
    /// big-endian `u64`s.
    LendFreeBlocks,
    /// Stops or continues every program in a microVM. `Renew` continues them too.
    HoldPrograms(bool),
    /// Makes the folder `path`, and mounts there what the host has readied: the workspace, or what is in
    /// a slot. Where the kernel is the host's, the host mounts it afterwards.
    Mount {
        slot: Option<usize>,
        path: String,
    },
    /// The agent answers with `Connected`. The host then sends one byte, so that the agent knows
    /// that it has stopped reading frames, and from there on the connection is the port's.
    Dial {
        port: u16,
    },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Done,
    Failed(Failure),
    Started {
        prestarted: bool,
    },
    Exited(Exit),
    Reading,
    Connected,
    /// It is followed by this many bytes of JSON, as data.
    Item {
        length: usize,
    },
    Usage(Usage),
    Bare(bool),
    Used {
        bytes: u64,
    },
}

/// Counts since the sandbox last started from its files.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    pub cpu_us: u64,
    /// Moves, up or down, by about what is read from the disks or written to them.
    pub disk_traffic: u64,
    pub oom_kills: u64,
    /// Whether this agent measures and limits execs. That of a sandbox paused under format 1 does not.
    pub has_meter: bool,
    /// Whether it runs services and takes mounts, which that agent does not either.
    pub has_services: bool,
    /// Whether a process runs that has asked not to be paused.
    pub is_kept_awake: bool,
}

/// What makes a clone an individual.
#[derive(Debug, Serialize, Deserialize)]
pub struct Renewal {
    pub hostname: String,
    pub machine_id: String,
    pub boot_id: String,
    pub entropy: [u8; 32],
    pub unix_ms: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Prestart {
    pub context: Context,
    pub languages: Vec<Language>,
    /// Python modules to import.
    pub preload: Vec<String>,
    /// Whether each process may spend CPU time now, on a trial run, to answer sooner later.
    #[serde(default)]
    pub rehearse: bool,
    /// Whether to leave out the process that waits for a command other than `languages`.
    #[serde(default)]
    pub only_languages: bool,
}

/// Who runs a program, where, and with which variables beyond the account's own.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Context {
    /// `name` or `uid`, with an optional `:group`.
    pub user: String,
    pub working_dir: String,
    pub env: Env,
    /// Certificates, in PEM, that the program must trust besides the sandbox's own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trust: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Exec {
    /// Chosen by the host, to name this exec from another connection.
    pub id: u64,
    pub program: Program,
    pub context: Context,
    /// Whether input frames follow. If not, the program reads end-of-file at once.
    pub stdin: bool,
    pub terminal: Option<WindowSize>,
    pub timeout_ms: Option<u64>,
    /// The exec is the gateway's own, so it leaves pre-started processes alone.
    #[serde(rename = "rehearsal")]
    pub is_internal: bool,
    /// The host's clock, by which a microVM corrects its drift.
    pub unix_ms: u64,
    #[serde(default)]
    pub manner: Manner,
    #[serde(default)]
    pub limits: Limits,
    /// Their contents follow in this order, as data frames ahead of any input.
    #[serde(default)]
    pub attachments: Vec<Attachment>,
}

impl Exec {
    /// Describes a program that the agent starts by itself, with no input and no limits.
    pub fn new(program: Program, context: Context) -> Self {
        Self {
            id: 0,
            program,
            context,
            stdin: false,
            terminal: None,
            timeout_ms: None,
            is_internal: false,
            unix_ms: 0,
            manner: Manner::default(),
            limits: Limits::default(),
            attachments: Vec::new(),
        }
    }
}

/// A file that replaces any of its name, and goes when the program ends.
#[derive(Debug, Serialize, Deserialize)]
pub struct Attachment {
    /// This is relative to the working directory.
    pub path: String,
    pub mode: u32,
    pub size: u64,
}

/// What the caller knows that lets a program be run better.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Manner {
    /// All of the input follows at once, so code can be given it as a file.
    pub has_whole_input: bool,
    /// Somebody reads the output as it comes.
    pub is_watched: bool,
    /// Nobody named the working directory, so it is made again if it has been deleted.
    pub has_default_dir: bool,
    /// The timeout leaves out the time that the program waits for a core or a disk.
    pub excuses_waiting: bool,
    /// Standard error goes to standard output.
    pub merges_output: bool,
    /// The sandbox is not idle while anything that the program started still runs.
    pub keeps_awake: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Program {
    Shell(String),
    Argv(Vec<String>),
    Code {
        language: Language,
        code: String,
        #[serde(default)]
        args: Vec<String>,
    },
    /// Writes the working directory to standard output as a tar archive.
    Pack,
    /// Reads a tar archive from standard input into the working directory.
    Unpack,
    Build(BuildTask),
    Desktop(crate::desktop::Task),
    Contents(crate::contents::Task),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BuildTask {
    /// Writes a line to standard error once it has looked at the working directory. At the end of
    /// standard input it kills every other program, and writes what has changed as an OCI layer.
    Changes {
        /// Paths that do not count, with all that they hold.
        except: Vec<String>,
    },
    /// Removes whatever is at `path`. With a `folder`'s owner and mode, it makes an empty one.
    Clear { path: String, folder: Option<(String, u32)> },
    /// Unpacks the tar archive on standard input.
    Copy(CopyTask),
    /// Unless there is one.
    AddUser { name: String, sudo: bool },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CopyTask {
    /// A folder, which is created if need be, or else the new name of the one file.
    pub destination: String,
    pub is_one_file: bool,
    /// This owner is used in place of those in the archive.
    pub owner: Option<String>,
    pub mode: Option<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Language {
    Python,
    Javascript,
    Bash,
    /// Python on an IPython kernel. Only for a pool to start ahead.
    Ipython,
    /// These three are only for cells, which run on a Jupyter kernel.
    Typescript,
    R,
    Java,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct WindowSize {
    pub cols: u16,
    pub rows: u16,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Exit {
    /// This is the code that a shell reports, so 128 plus the signal's number for a killed process.
    pub code: i32,
    pub timed_out: bool,
    /// Whether the program, or a process that it started, was killed for memory.
    pub out_of_memory: bool,
    /// The sandbox's count of such kills, of any process, as the program started and as it ended.
    #[serde(default)]
    pub oom_kills: (u64, u64),
    /// The signal that ended it.
    pub signal: Option<i32>,
    pub limit: Option<Limit>,
    /// This is `None` for a job, and from an agent that has no meter.
    pub cost: Option<Cost>,
}

impl Exit {
    /// The processes that were killed for memory while the program ran.
    pub fn killed_for_memory(self) -> u64 {
        let (before, after) = self.oom_kills;
        after.saturating_sub(before).max(self.out_of_memory.into())
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct WriteFile {
    pub path: String,
    /// The owner of a new file and of new parent folders.
    pub user: String,
    /// Whether to reach the disk before answering.
    pub durable: bool,
    /// Whether to fail, with `Exists`, if anything has that name.
    #[serde(default)]
    pub only_new: bool,
    pub mode: Option<u32>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub kind: FailureKind,
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FailureKind {
    NotFound,
    /// This is only for an upload that must not replace anything.
    Exists,
    DiskFull,
    /// A disk may have lost a write.
    DiskFailed,
    /// The sandbox is at its limit of processes, memory or descriptors.
    Exhausted,
    #[serde(other)]
    Invalid,
}

impl Failure {
    pub fn invalid(message: impl Into<String>) -> Self {
        Self { kind: FailureKind::Invalid, message: message.into() }
    }
}
