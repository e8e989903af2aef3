//! Jobs that the agent binary does on the host, as a short-lived single-threaded helper.
//!
//! Forking the gateway itself would copy its page tables and stall its threads. The helper
//! reads one [`Job`] from standard input and prints one [`Report`] per line. Its standard error is a
//! socket, over which it gets the descriptors that the job names and gives back those that it makes.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{Prestart, Renewal};

/// How many user and group ids a namespace sandbox owns.
pub const ID_RANGE: u32 = 65536;

/// This limit is for each sandbox. The host's kernel has one table of them, with 3,072 places by
/// default.
pub const MAX_TERMINALS: u32 = 32;

/// The host group that may start a process in a slot's cgroup. Only zygotes are in it.
pub const ZYGOTE_GROUP: u32 = 0x7fff_0000;

/// The folders of a blank disk: an upper and a work folder for each possible [`Layer`].
pub const DISK_FOLDERS: [&str; 4] = ["root", "root.work", "usr", "usr.work"];

/// The host's end of the network card of a sandbox that has its own kernel.
pub const TAP: &str = "tap0";

/// The folders from which `runsc` reads a checkpoint, and to which it writes one.
pub const TO_RESTORE: &str = "restore";
pub const SAVED: &str = "saved";
/// These two are as a gVisor sandbox's supervisor sees them.
pub const GVISOR_SHARED: &str = "/shared";
pub const GVISOR_LOG: &str = "/log";

/// Names a volume's drive in a microVM, and its folder among those that are shared with gVisor.
pub fn volume_name(slot: Option<usize>) -> String {
    slot.map_or("workspace".into(), |slot| format!("slot{slot}"))
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Job {
    /// Starts a namespace sandbox.
    Sandbox(Sandbox),
    /// Starts one for a gateway that has no root.
    Rootless(Rootless),
    /// Starts a program in a cgroup and an empty network namespace, with output to `log`.
    Confine { cgroup: Placement, argv: Vec<String>, log: PathBuf },
    /// Mounts a gVisor sandbox's root, and leaves its supervisor running.
    Gvisor(Gvisor),
    /// Runs `runsc` in a gVisor sandbox's namespaces. Takes a descriptor for its supervisor.
    Runsc(Runsc),
    /// Mounts a workspace image on `target`, in the mount namespace of `pid`.
    Attach { pid: i32, image: PathBuf, target: String },
    /// Gives back a new user namespace. It is nested in the one that the job is given, if any.
    Users(Users),
    /// Mounts a slot's root and leaves its launcher running. Takes the slot's user namespace, and
    /// the socket on which the launcher takes orders.
    ///
    /// An [`Order`] comes with a socket for the new agent and whatever else it names.
    /// The agent sends [`Report::Ready`] on its socket, and then takes a connection
    /// from each message there. The launcher answers once the sandbox has ended and the slot is
    /// empty again, and exits if it cannot show that.
    Launcher(Resident),
    /// Starts a zygote. Takes the user namespace in which its slots' are nested, the socket on which
    /// it takes orders, and a pipe for what it prints.
    ///
    /// It first sends `R` once it is ready, or `E` and the reason why it cannot be forked.
    Zygote(Resident),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Users {
    /// The user to whom the kernel charges the namespace's quotas, as the parent namespace sees it.
    pub owner: u32,
    /// The map is for users and groups alike, in the format of `uid_map`.
    pub map: String,
    /// How many namespaces share the owner's quotas with this one. It gets an equal part.
    pub shared_by: u32,
}

/// Has a launcher start a sandbox.
#[derive(Debug, Serialize, Deserialize)]
pub struct Order {
    pub renewal: Renewal,
    /// Whether the gateway has been in the last sandbox's network namespace, which then goes.
    pub was_wired: bool,
    /// Which descriptors follow the agent's socket.
    pub has_zygote: bool,
    pub has_node_snapshot: bool,
}

/// A process that outlasts the sandboxes that it starts.
#[derive(Debug, Serialize, Deserialize)]
pub struct Resident {
    pub sandbox: Sandbox,
    pub prestart: Prestart,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Sandbox {
    /// The sandbox's folder on the host.
    pub dir: PathBuf,
    /// Names within `dir`.
    pub disk: String,
    pub socket: String,
    pub layers: Vec<Layer>,
    pub hostname: String,
    /// The host id of the sandbox's root user.
    pub id_base: u32,
    pub vcpu: u32,
    pub memory_mib: u32,
    pub cgroup: Placement,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Gvisor {
    pub sandbox: Sandbox,
    pub pids: u32,
    pub runsc: PathBuf,
    /// Names the folder within the sandbox's that holds [`TO_RESTORE`] and [`SAVED`].
    pub checkpoints: String,
    /// Whether it starts a new agent, and restores none.
    pub boots: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Runsc {
    Boot(Placement),
    /// Removes `manifest` first, since the disks stop fitting the memory as soon as programs run.
    Restore {
        cgroup: Placement,
        manifest: PathBuf,
    },
    /// Writes a checkpoint. Even if that fails, the sandbox is left paused.
    Save,
    Resume,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Rootless {
    /// The sandbox's folder on the host.
    pub dir: PathBuf,
    /// Names within `dir`: a folder that holds [`DISK_FOLDERS`], the agent's socket, and a file
    /// for the agent's birth mark.
    pub files: String,
    pub socket: String,
    pub birth: String,
    pub layers: Vec<Layer>,
    pub hostname: String,
    pub memory_mib: u32,
    pub pids: u32,
}

/// A copy-on-write mount over read-only host folders.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Layer {
    /// `root`, or the name of a folder in the root.
    pub name: String,
    /// Topmost first.
    pub lowers: Vec<PathBuf>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Placement {
    /// The cgroup v2 folder in which the process is born.
    pub unified: PathBuf,
    /// The `tasks` files of cgroup v1 controllers.
    pub legacy: Vec<PathBuf>,
    /// A file with an `oom_kill N` line.
    pub oom_counter: PathBuf,
    /// Whether the helper should yield the CPU, since no request is waiting for it.
    pub background: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// A process that is now the gateway's child.
    Pid(i32),
    /// Another child, which serves that one's view of `/proc` and `/sys`.
    ViewPid(i32),
    /// A loop device that the job attached.
    Device(PathBuf),
    /// Comes with a descriptor for the agent's process.
    Ready,
    /// This has the `errno` too, if a system call was the cause.
    Failed { message: String, errno: Option<i32> },
}
