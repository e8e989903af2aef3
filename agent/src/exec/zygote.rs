//! Having the template's zygote fork a Python into this sandbox.
//!
//! The zygote is sent descriptors and ids, and nothing of any request. Its child joins the sandbox,
//! gives up what every other process lacks, becomes the agent's child, and only then says that it is
//! ready for code. `sys/zygote` is the other end.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, test_kill_process};
use rustix::thread::CapabilitySet;
use simmer_sys::passing;
use tokio::io::AsyncReadExt;

use super::child::{Child, Ends};
use super::reaper::Reaper;
use crate::account::Account;

/// In the order in which they are joined.
const NAMESPACES: [&str; 7] = ["pid", "user", "mnt", "net", "ipc", "uts", "cgroup"];
/// As many as an order has room for.
const MAX_GROUPS: usize = 256;
/// After this a new interpreter is started instead.
const FORK_WITHIN: Duration = Duration::from_secs(5);

pub struct Zygote {
    pub socket: OwnedFd,
    /// The sandbox's cgroup v2 folder.
    pub cgroup: OwnedFd,
    /// The `tasks` files of its cgroup v1 controllers.
    pub tasks: Vec<OwnedFd>,
    /// Those that the sandbox's root has.
    pub capabilities: CapabilitySet,
}

impl Zygote {
    pub(super) async fn fork(
        self,
        account: &Account,
        rehearse: bool,
        reaper: &Reaper,
    ) -> io::Result<Child> {
        let (theirs, mut ours) = Ends::open(None)?;
        self.order(theirs, account, rehearse)?;
        // The child sends its process id in eight digits, and then the driver's `R`.
        let mut answer = [0; 9];
        tokio::time::timeout(FORK_WITHIN, ours.channel.read_exact(&mut answer)).await??;
        let pid = str::from_utf8(&answer[..8]).ok().and_then(|digits| digits.parse().ok());
        let pid = pid.and_then(Pid::from_raw).ok_or(io::ErrorKind::InvalidData)?;
        // If it has been reaped already, its exit would never be seen.
        test_kill_process(pid)?;
        Ok(Child::new(pid, 0, ours, reaper))
    }

    fn order(self, streams: [OwnedFd; 5], account: &Account, rehearse: bool) -> io::Result<()> {
        let folder =
            rustix::fs::open("/proc/self/ns", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let open = |name| rustix::fs::openat(&folder, name, OFlags::CLOEXEC, Mode::empty());
        let namespaces = NAMESPACES.into_iter().map(open).collect::<Result<Vec<_>, _>>()?;
        let descriptors =
            streams.iter().chain([&self.cgroup]).chain(&namespaces).chain(&self.tasks);
        let Account { uid, gid, groups, .. } = account;
        let kept = self.capabilities.bits();
        let fields = [rehearse.into(), kept as u32, (kept >> 32) as u32, *uid, *gid];
        let numbers = fields.into_iter().chain([groups.len() as u32]).chain(groups.iter().copied());
        let order: Vec<_> = numbers.flat_map(u32::to_ne_bytes).collect();
        if groups.len() > MAX_GROUPS {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let descriptors: Vec<_> = descriptors.map(AsFd::as_fd).collect();
        passing::send(&self.socket, &order, &descriptors)
    }
}
