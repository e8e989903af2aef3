//! A sandbox's first process on the host, its agent or its VMM, with the group around it.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::fs::Advice;
use rustix::process::{Pid, PidfdFlags, WaitId, WaitIdOptions, pidfd_open, waitid};
use rustix::thread::{ThreadNameSpaceType, move_into_thread_name_spaces};
use serde::{Deserialize, Serialize};
use simmer_protocol::launch::Job;
use tokio::io::unix::AsyncFd;

use crate::cgroup::Cgroup;
use crate::group::Group;
use crate::network::Wiring;
use crate::saved::{DISK, WORKSPACE};
use crate::{Host, blocking, helper};

/// Names a running sandbox for the next gateway. It need not survive a reboot.
pub const NOTE: &str = "machine.json";

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Note {
    pub pid: i32,
    pub id_base: u32,
    /// The loop device under each of its mounted images.
    pub disk: Option<PathBuf>,
    pub workspace: Option<PathBuf>,
    /// Of a VMM, which may be older than the one that is installed now.
    pub fingerprint: Option<String>,
}

impl Note {
    pub fn read(dir: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(dir.join(NOTE)).ok()?).ok()
    }

    pub fn write(&self, dir: &Path) -> Result<()> {
        let draft = dir.join("machine.draft");
        fs::write(&draft, serde_json::to_vec(self)?)
            .and_then(|()| fs::rename(&draft, dir.join(NOTE)))
            .with_context(|| format!("cannot write {NOTE}"))
    }
}

pub struct Process {
    pub(crate) host: Arc<Host>,
    pub(crate) id: String,
    pub(crate) dir: PathBuf,
    pub(crate) group: Group,
    pub(crate) note: parking_lot::Mutex<Note>,
    pub(crate) wiring: parking_lot::Mutex<Option<Wiring>>,
    pidfd: AsyncFd<File>,
}

impl Process {
    fn open(host: &Arc<Host>, id: &str, note: Note) -> Result<Self> {
        let pid = Pid::from_raw(note.pid).context("not a process id")?;
        let pidfd = simmer_sys::watch(pidfd_open(pid, PidfdFlags::empty())?)?;
        let (dir, group) = (host.dir(id), host.group(id));
        let (host, note, wiring) = (host.clone(), note.into(), None.into());
        Ok(Self { host, id: id.into(), dir, group, note, wiring, pidfd })
    }

    /// Runs a job that starts the sandbox `id`.
    pub(crate) async fn launch(host: &Arc<Host>, id: &str, id_base: u32, job: Job) -> Result<Self> {
        let agent = host.agent.clone();
        let outcome = blocking(move || helper::run(&agent, &job)).await?;
        let note = |pid| Note { pid, id_base, disk: outcome.device, ..Note::default() };
        let process = outcome.pid.map(|pid| Self::open(host, id, note(pid))).transpose()?;
        match (process, outcome.failure) {
            (Some(process), None) => Ok(process),
            (Some(process), Some(failure)) => Err(process.abandon(failure).await),
            (None, failure) => Err(failure.context("the helper started nothing")?),
        }
    }

    pub(crate) fn adopt(host: &Arc<Host>, id: &str) -> Option<Self> {
        let note = Note::read(&host.dir(id))?;
        let pid = note.pid;
        // Checked after opening, so that a recycled process id cannot slip in between.
        Self::open(host, id, note).ok().filter(|process| process.group.holds(pid))
    }

    /// From here on the next gateway adopts this sandbox, if it has a record, and does not kill it.
    pub(crate) async fn announce(&self) -> Result<()> {
        let (note, dir) = (self.note.lock().clone(), self.dir.clone());
        blocking(move || note.write(&dir)).await
    }

    pub fn has_ended(&self) -> bool {
        let mut poll = [rustix::event::PollFd::new(&self.pidfd, rustix::event::PollFlags::IN)];
        rustix::event::poll(&mut poll, Some(&Default::default())).is_ok_and(|ready| ready > 0)
    }

    pub async fn ended(&self) {
        let _ = self.pidfd.readable().await;
        // An adopted process is not our child, and has been reaped for us.
        let _ = waitid(
            WaitId::PidFd(self.pidfd.as_fd()),
            WaitIdOptions::EXITED | WaitIdOptions::NOHANG,
        );
    }

    /// Runs `work` in the process's network namespace, on a thread that then ends, so that nothing
    /// else can find itself in there.
    pub(crate) async fn in_network<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (pidfd, (done, result)) =
            (self.pidfd.get_ref().try_clone()?, tokio::sync::oneshot::channel());
        std::thread::Builder::new().spawn(move || {
            let entered = move_into_thread_name_spaces(pidfd.as_fd(), ThreadNameSpaceType::NETWORK);
            let _ = done.send(entered.map_err(Into::into).and_then(|()| work()));
        })?;
        result.await?.context("cannot set up the sandbox's network")
    }

    /// Starts writing out its disk images, and drops the host's copy of what is written already.
    pub fn release_disk_cache(&self) -> impl Future<Output = Result<()>> + use<> {
        let images = [DISK, WORKSPACE].map(|name| self.dir.join(name));
        blocking(move || {
            let mut images = images.iter().flat_map(File::open);
            Ok(images
                .try_for_each(|image| rustix::fs::fadvise(image, 0, None, Advice::DontNeed))?)
        })
    }

    /// Stops or continues every process in the sandbox.
    pub fn set_frozen(&self, frozen: bool) -> Result<()> {
        self.group.set_frozen(frozen)
    }

    /// Bytes that the host has given it, and bytes of page cache beyond those.
    pub fn memory(&self) -> Option<(u64, u64)> {
        self.group.memory()
    }

    pub fn is_frozen(&self) -> bool {
        self.group.is_frozen()
    }

    /// A background sandbox gets the CPU only when no other sandbox wants it.
    pub fn set_background(&self, background: bool) -> Result<()> {
        self.group.set_background(background)
    }

    /// Does `work` with the sandbox frozen or not, then leaves it as it was.
    pub(crate) async fn with_frozen<T>(
        &self,
        frozen: bool,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let before = self.is_frozen();
        self.set_frozen(frozen)?;
        let result = work.await;
        if !self.has_ended() {
            self.set_frozen(before)?;
        }
        result
    }

    pub async fn until_still(&self) -> Result<()> {
        for _ in 0..10_000 {
            if self.group.cgroup().is_none_or(Cgroup::is_still) {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        bail!("the sandbox did not freeze")
    }

    /// Ends the sandbox, and keeps its files.
    pub async fn stop(&self) -> Result<()> {
        let wiring = self.wiring.lock().take();
        let group = self.group.clone();
        blocking(move || {
            group.kill();
            drop(wiring);
            Ok(())
        })
        .await?;
        self.ended().await;
        self.host.clear(&self.id).await
    }

    /// Stops a sandbox that failed to start, and hands back the cause.
    pub(crate) async fn abandon(&self, cause: anyhow::Error) -> anyhow::Error {
        match self.stop().await {
            Ok(()) => cause,
            Err(error) => cause.context(format!("and it would not stop: {error:#}")),
        }
    }
}
