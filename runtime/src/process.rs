//! A sandbox's first process on the host, its agent, supervisor or VMM, with the group around it.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use rustix::event::{PollFd, PollFlags};
use rustix::fs::Advice;
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, pidfd_open, pidfd_send_signal, waitid,
};
use rustix::thread::{ThreadNameSpaceType, UnshareFlags, move_into_thread_name_spaces};
use simmer_protocol::launch::Job;
use tokio::io::unix::AsyncFd;

use crate::group::Group;
use crate::loop_disk::LoopDisks;
use crate::machine::and_stopped;
use crate::machine_file::MachineFile;
use crate::network::{self, UnboundSockets};
use crate::saved::{DISK, WORKSPACE};
use crate::space::{Volumes, Writer};
use crate::{Control, EgressSockets, Host, Sandboxes, blocking, disk, helper};

const START_PATIENCE: Duration = Duration::from_secs(120);

pub struct Process {
    pub(crate) host: Arc<Host>,
    pub(crate) id: String,
    pub(crate) dir: PathBuf,
    pub(crate) group: Group,
    pub(crate) file: parking_lot::Mutex<MachineFile>,
    pub(crate) unbound: parking_lot::Mutex<Option<UnboundSockets>>,
    was_network_entered: AtomicBool,
    writer: parking_lot::Mutex<Option<Arc<Writer>>>,
    pidfd: AsyncFd<File>,
    view: Option<AsyncFd<File>>,
}

fn open_pidfd(pid: i32) -> Result<OwnedFd> {
    Ok(pidfd_open(Pid::from_raw(pid).context("not a process id")?, PidfdFlags::empty())?)
}

impl Process {
    /// Gives a VMM's namespace the far end of its guest's network card.
    pub(crate) async fn add_tap(&self) -> Result<()> {
        let owner = self.file.lock().id_base;
        self.in_network(move || network::add_tap(owner)).await
    }

    fn open(host: &Arc<Host>, id: &str, note: MachineFile) -> Result<Self> {
        let view = note.view_pid.map(open_pidfd).transpose()?.map(simmer_sys::watch).transpose()?;
        let pidfd = open_pidfd(note.pid)?;
        Ok(Self { view, ..Self::new(host, id, note, pidfd)? })
    }

    pub(crate) fn descriptor(&self) -> Result<OwnedFd> {
        Ok(self.pidfd.get_ref().try_clone()?.into())
    }

    fn pidfds(&self) -> impl Iterator<Item = &AsyncFd<File>> {
        [&self.pidfd].into_iter().chain(&self.view)
    }

    fn new(host: &Arc<Host>, id: &str, note: MachineFile, pidfd: OwnedFd) -> Result<Self> {
        let (dir, group, pidfd) = (host.dir(id), host.group(id), simmer_sys::watch(pidfd)?);
        let (host, note, unbound) = (host.clone(), note.into(), None.into());
        Ok(Self {
            host,
            id: id.into(),
            dir,
            group,
            file: note,
            unbound,
            was_network_entered: false.into(),
            writer: None.into(),
            pidfd,
            view: None,
        })
    }

    /// The sandbox `id`, which this process has started in its own folder and cgroup.
    pub(crate) fn child(&self, id: &str, pidfd: OwnedFd) -> Result<Self> {
        Ok(Self {
            id: id.into(),
            ..Self::new(&self.host, &self.id, MachineFile::default(), pidfd)?
        })
    }

    /// Runs a job that starts the sandbox `id`.
    pub(crate) async fn launch(
        host: &Arc<Host>,
        id: &str,
        id_base: u32,
        job: Job,
        given: Vec<OwnedFd>,
    ) -> Result<Self> {
        let agent = host.agent.clone();
        let outcome = blocking(move || helper::run(&agent, &job, &given)).await?;
        let (view_pid, disk) = (outcome.view_pid, outcome.device);
        let note = |pid| MachineFile { pid, view_pid, id_base, disk, ..MachineFile::default() };
        let process = outcome.pid.map(|pid| Self::open(host, id, note(pid))).transpose()?;
        match (process, outcome.failure) {
            (Some(process), None) => Ok(process),
            (Some(process), Some(failure)) => Err(process.abandon(failure).await),
            (None, failure) => Err(failure.context("the helper started nothing")?),
        }
    }

    pub(crate) fn adopt(host: &Arc<Host>, id: &str) -> Option<Self> {
        let note = MachineFile::read(&host.dir(id))?;
        let (pid, view_pid) = (note.pid, note.view_pid);
        // Checked after opening, so that a recycled process id cannot slip in between.
        let process = Self::open(host, id, note).ok().filter(|it| it.group.holds(pid))?;
        let has_view = |pid| process.group.cgroup().is_some_and(|cgroup| cgroup.has_beside(pid));
        view_pid.is_none_or(has_view).then_some(process)
    }

    /// From here on the next gateway adopts this sandbox, if it has a record, and does not kill it.
    pub(crate) async fn write_machine_file(&self) -> Result<()> {
        let (note, dir) = (self.file.lock().clone(), self.dir.clone());
        blocking(move || note.write(&dir)).await
    }

    /// From here on its writes cannot fill the host's disk.
    pub(crate) fn limit_writes(&self, volumes: Arc<dyn Volumes>) {
        *self.writer.lock() = Some(self.host.space.admit(&self.dir, self.group.clone(), volumes));
    }

    /// The same, for the images that its note says are mounted.
    pub(crate) fn limit_loop_disks(&self) {
        let disks = self.file.lock().clone().loop_disks(&self.dir);
        self.limit_writes(Arc::new(LoopDisks::new(disks)));
    }

    /// Runs `work` in one of the process's namespaces, on a thread that then ends, so that nothing
    /// else can find itself in there.
    pub(crate) async fn in_namespace<T: Send + 'static>(
        &self,
        kind: ThreadNameSpaceType,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (pidfd, (done, result)) = (self.descriptor()?, tokio::sync::oneshot::channel());
        let enter = move || {
            if kind == ThreadNameSpaceType::MOUNT {
                simmer_sys::process::unshare(UnshareFlags::FS)?;
            }
            move_into_thread_name_spaces(pidfd.as_fd(), kind)?;
            work()
        };
        std::thread::Builder::new().spawn(move || drop(done.send(enter())))?;
        result.await?
    }

    pub(crate) async fn in_network<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.was_network_entered.store(true, SeqCst);
        let done = self.in_namespace(ThreadNameSpaceType::NETWORK, work).await;
        done.context("cannot set up the sandbox's network")
    }

    /// Gives the sandbox's folder its own name for a workspace's image, unless it has one.
    pub(crate) fn link_workspace(&self, image: &Path) -> Result<PathBuf> {
        let own = self.dir.join(WORKSPACE);
        if !own.exists() {
            std::fs::hard_link(image, &own)?;
        }
        Ok(own)
    }

    pub(crate) fn was_network_entered(&self) -> bool {
        self.was_network_entered.load(SeqCst)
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

    /// Polls a part of a sandbox that is starting.
    pub(crate) async fn wait_for<F: Future<Output = bool>>(
        &self,
        what: &str,
        step_ms: u64,
        is_up: impl Fn() -> F,
    ) -> Result<()> {
        let deadline = Instant::now() + START_PATIENCE;
        while !is_up().await {
            ensure!(!self.has_ended() && Instant::now() < deadline, "{what} did not come up");
            tokio::time::sleep(Duration::from_millis(step_ms)).await;
        }
        Ok(())
    }

    /// Short of room, the guest may have lost a write, and its memory would keep that failure.
    pub(crate) fn check_room_to_save(&self) -> Result<()> {
        let room = disk::Room::of(&self.dir)?;
        let unsaved = self.memory().map_or(0, |(used, _)| used);
        ensure!(room.free > room.floor / 2 + unsaved, disk::Full);
        Ok(())
    }

    /// Kills this process alone. If it is an agent, the kernel then kills the rest of its sandbox.
    pub(crate) async fn kill(&self) -> Result<()> {
        let _ = pidfd_send_signal(&self.pidfd, Signal::KILL);
        let Some(unbound) = self.unbound.lock().take() else { return Ok(()) };
        // Detaching a BPF program waits for an RCU grace period.
        Ok(tokio::task::spawn_blocking(|| drop(unbound)).await?)
    }

    /// Stops a sandbox that failed to start, and hands back the cause.
    pub(crate) async fn abandon(&self, cause: anyhow::Error) -> anyhow::Error {
        and_stopped(cause, self.stop().await)
    }
}

/// Gives a machine its side of [`Control`].
#[async_trait]
pub trait InProcess: Send + Sync {
    fn process(&self) -> &Process;

    /// Ends the sandbox, and gives back all that it holds but perhaps its files.
    async fn release(&self, keep_files: bool) -> Result<()> {
        let process = self.process();
        let (unbound, group) = (process.unbound.lock().take(), process.group.clone());
        *process.writer.lock() = None;
        blocking(move || {
            group.kill();
            drop(unbound);
            Ok(())
        })
        .await?;
        process.ended().await;
        let Process { host, id, .. } = process;
        if keep_files { host.clear(id).await } else { host.destroy(id).await }
    }
}

impl InProcess for Process {
    fn process(&self) -> &Process {
        self
    }
}

#[async_trait]
impl<T: InProcess> Control for T {
    fn id(&self) -> &str {
        &self.process().id
    }

    fn has_ended(&self) -> bool {
        let mut poll: Vec<_> =
            self.process().pidfds().map(|it| PollFd::new(it, PollFlags::IN)).collect();
        rustix::event::poll(&mut poll, Some(&Default::default())).is_ok_and(|ready| ready > 0)
    }

    async fn ended(&self) {
        let process = self.process();
        if let Some(view) = &process.view {
            tokio::select! {
                _ = process.pidfd.readable() => {}
                _ = view.readable() => {}
            }
            // A wait also ends when the runtime does, and sandboxes must outlive that.
            for pidfd in process.pidfds().filter(|_| self.has_ended()) {
                let _ = pidfd_send_signal(pidfd, Signal::KILL);
            }
        }
        for pidfd in process.pidfds() {
            let _ = pidfd.readable().await;
            // A process that was adopted, or that a launcher started, is not ours to reap.
            let _ =
                waitid(WaitId::PidFd(pidfd.as_fd()), WaitIdOptions::EXITED | WaitIdOptions::NOHANG);
        }
    }

    fn set_frozen(&self, frozen: bool) -> Result<()> {
        let Process { host, group, writer, .. } = self.process();
        if let Some(writer) = &*writer.lock() {
            host.space.set_frozen(writer, frozen);
        }
        group.set_frozen(frozen)
    }

    fn is_frozen(&self) -> bool {
        self.process().group.is_frozen()
    }

    async fn until_still(&self) -> Result<()> {
        let Some(cgroup) = self.process().group.cgroup().cloned() else { return Ok(()) };
        for round in 0..10_000 {
            if cgroup.is_still() {
                return Ok(());
            } else if round == 10 {
                let cgroup = cgroup.clone();
                blocking(move || cgroup.move_kernel_threads_aside()).await?;
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        bail!("the sandbox did not freeze")
    }

    fn set_background(&self, background: bool) -> Result<()> {
        self.process().group.set_background(background)
    }

    fn memory(&self) -> Option<(u64, u64)> {
        self.process().group.memory()
    }

    fn cpu_time(&self) -> Duration {
        self.process().group.cpu_time()
    }

    fn was_host_full_since(&self, then: Instant) -> bool {
        self.process().host.space.was_full_since(then)
    }

    async fn prepare_network(&self) -> Result<()> {
        let process = self.process();
        let unbound = process.in_network(UnboundSockets::open).await?;
        *process.unbound.lock() = Some(unbound);
        Ok(())
    }

    async fn open_network(&self) -> Result<EgressSockets> {
        let ready = self.process().unbound.lock().take();
        match ready {
            Some(unbound) => unbound.bind(),
            None => self.process().in_network(UnboundSockets::open).await?.bind(),
        }
    }

    async fn release_disk_cache(&self) -> Result<()> {
        let images = [DISK, WORKSPACE].map(|name| self.process().dir.join(name));
        blocking(move || {
            let mut images = images.iter().flat_map(File::open);
            Ok(images
                .try_for_each(|image| rustix::fs::fadvise(image, 0, None, Advice::DontNeed))?)
        })
        .await
    }

    async fn stop(&self) -> Result<()> {
        self.release(true).await
    }

    async fn destroy(&self) -> Result<()> {
        self.release(false).await
    }
}
