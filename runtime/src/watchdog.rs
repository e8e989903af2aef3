//! The process that freezes a host's lasting sandboxes when its lease runs out.
//!
//! It shares nothing with the gateway but a socket, on which it is told a deadline, so it acts
//! even if the gateway hangs or dies. It freezes the cgroup above the one that a pause freezes,
//! so neither can undo the other.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::time::{ClockId, clock_gettime};

use crate::cgroup::Cgroup;
use crate::disk;

/// Has an empty file for each sandbox to freeze.
const GUARDED: &str = "guarded";
const SOCKET: &str = "watchdog.sock";
const LOOK_EVERY: Duration = Duration::from_millis(250);
/// Once all is frozen, it ends if no gateway speaks for this long.
const LINGER: Duration = Duration::from_secs(5);

/// Unlike `Instant`, it is the same in every process, and counts a suspension of the host.
pub fn now() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default()
}

/// The gateway's end.
pub struct Watchdog {
    data_dir: PathBuf,
    /// Gives the socket a path that is short enough.
    folder: File,
    sender: UnixDatagram,
}

impl Watchdog {
    pub fn new(data_dir: &Path) -> Result<Self> {
        fs::create_dir_all(data_dir.join(GUARDED))?;
        let sender = UnixDatagram::unbound()?;
        sender.set_nonblocking(true)?;
        Ok(Self { data_dir: data_dir.into(), folder: File::open(data_dir)?, sender })
    }

    /// Lets sandboxes run until `deadline`. Starts a watchdog, unless an earlier one listens.
    pub fn allow_until(&self, deadline: Duration) -> Result<()> {
        let path = PathBuf::from(format!("/proc/self/fd/{}/{SOCKET}", self.folder.as_raw_fd()));
        let send = || self.sender.send_to(&(deadline.as_millis() as u64).to_le_bytes(), &path);
        match send() {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {}
            sent => return sent.map(drop).context("the watchdog does not listen"),
        }
        disk::remove(&path)?;
        let socket = UnixDatagram::bind(&path)?;
        send()?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0("simmer").arg("watchdog").arg(&self.data_dir).env_clear().process_group(0);
        command.stdin(OwnedFd::from(socket)).stdout(Stdio::null()).stderr(Stdio::null());
        let mut child = command.spawn().context("cannot start the watchdog")?;
        std::thread::Builder::new().spawn(move || child.wait())?;
        Ok(())
    }

    pub fn register(&self, id: &str) -> Result<()> {
        disk::create(&self.data_dir.join(GUARDED).join(id)).map(drop)
    }

    /// Call this only once the sandbox has stopped.
    pub fn unregister(&self, id: &str) {
        let _ = fs::remove_file(self.data_dir.join(GUARDED).join(id));
    }

    pub fn registered(&self) -> Vec<String> {
        registered(&self.data_dir)
    }
}

fn registered(data_dir: &Path) -> Vec<String> {
    let entries = fs::read_dir(data_dir.join(GUARDED)).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}

/// The watchdog's own life. Its standard input is the socket.
pub fn watch(data_dir: &Path) -> Result<()> {
    let _ = fs::write("/proc/self/oom_score_adj", "-1000");
    let _ = rustix::process::setpriority_process(None, -20);
    let socket = UnixDatagram::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let cgroups = Cgroup::noted(data_dir).context("the data folder has no cgroups")?;
    // The one before may have frozen them.
    let (mut deadline, mut heard, mut may_be_frozen) = (Duration::ZERO, now(), true);
    loop {
        let left = deadline.checked_sub(now()).filter(|left| !left.is_zero());
        socket.set_read_timeout(Some(left.unwrap_or(LOOK_EVERY).min(LOOK_EVERY)))?;
        let mut message = [0; 8];
        if socket.recv(&mut message).is_ok() {
            deadline = deadline.max(Duration::from_millis(u64::from_le_bytes(message)));
            heard = now();
        }
        let has_lapsed = now() >= deadline;
        if has_lapsed || may_be_frozen {
            registered(data_dir).iter().for_each(|id| cgroups.child(id).set_fenced(has_lapsed));
        }
        may_be_frozen = has_lapsed;
        if !data_dir.exists() || (has_lapsed && now() > heard.max(deadline) + LINGER) {
            return Ok(());
        }
    }
}
