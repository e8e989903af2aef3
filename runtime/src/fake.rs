//! A backend for unit tests. Its machines are values, and their agents agree to everything.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Result, bail};
use async_trait::async_trait;
use parking_lot::Mutex;
use simmer_protocol::{Exit, Frame, FrameReader, FrameWriter, MAX_REQUEST, Reply, Request};
use simmer_sys::passing;
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio_util::sync::CancellationToken;

use crate::agent::Endpoint;
use crate::saved::{self, Manifest};
use crate::{
    Agent, Backend, Control, EgressSockets, Image, Lifetime, Machine, Prepared, Sandboxes, Scratch,
    Spawn, Started, disk,
};

pub struct Fake {
    data_dir: PathBuf,
    machines: Mutex<Vec<Arc<FakeMachine>>>,
    /// While this is set, every start fails with it.
    pub failure: Mutex<Option<&'static str>>,
}

impl Fake {
    pub fn new(data_dir: &Path) -> Result<Arc<Self>> {
        ["sandboxes", "scratch"].iter().try_for_each(|it| fs::create_dir_all(data_dir.join(it)))?;
        let (machines, failure) = Default::default();
        Ok(Arc::new(Self { data_dir: data_dir.into(), machines, failure }))
    }

    /// Every machine that has been started, oldest first.
    pub fn machines(&self) -> Vec<Arc<FakeMachine>> {
        self.machines.lock().clone()
    }

    fn running(&self, id: &str) -> Option<Arc<FakeMachine>> {
        self.machines().into_iter().find(|machine| machine.id == id && !machine.has_ended())
    }

    fn start(&self, id: &str, lifetime: Lifetime) -> Result<Arc<dyn Machine>> {
        if let Some(failure) = *self.failure.lock() {
            bail!(failure);
        }
        let (dir, (ours, theirs)) = (self.dir(id), passing::pair()?);
        fs::create_dir_all(&dir)?;
        File::options().create(true).append(true).open(dir.join(saved::DISK))?;
        let ended = CancellationToken::new();
        tokio::spawn(ended.clone().run_until_cancelled_owned(serve(theirs)));
        let agent = Agent::new(Endpoint::Passing(simmer_sys::watch(ours)?));
        let frozen = AtomicBool::new(false);
        let machine = Arc::new(FakeMachine {
            id: id.into(),
            lifetime,
            dir,
            agent,
            frozen,
            is_bare: false.into(),
            ended,
        });
        self.machines.lock().push(machine.clone());
        Ok(machine)
    }
}

async fn serve(socket: OwnedFd) -> Result<()> {
    rustix::io::ioctl_fionbio(&socket, true)?;
    let socket = simmer_sys::watch(socket)?;
    let receive = || socket.async_io(Interest::READABLE, |file: &File| passing::receive(file));
    let mut connections = tokio::task::JoinSet::new();
    while let Some(stream) = receive().await?.descriptors.pop() {
        connections.spawn(answer(UnixStream::from_std(stream.into())?));
    }
    Ok(())
}

async fn answer(stream: UnixStream) -> Result<()> {
    let (reader, writer) = stream.into_split();
    let (mut reader, mut writer) =
        (FrameReader::new(reader, MAX_REQUEST), FrameWriter::new(writer));
    while let Some(frame) = reader.next().await? {
        match frame {
            Frame::Message(Request::Exec(_)) => {
                writer.message(&Reply::Started { prestarted: false }).await?;
                writer.message(&Reply::Exited(Exit::default())).await?;
            }
            Frame::Message(Request::Usage) => {
                writer.message(&Reply::Usage(Default::default())).await?
            }
            // Input for an operation that has its own answer.
            Frame::Message(Request::WriteFile(_) | Request::CloseStdin | Request::Resize(_))
            | Frame::Data(_)
            | Frame::Stderr(_) => {}
            Frame::Message(_) => writer.message(&Reply::Done).await?,
        }
    }
    Ok(())
}

#[async_trait]
impl Sandboxes for Fake {
    fn dir(&self, id: &str) -> PathBuf {
        self.data_dir.join("sandboxes").join(id)
    }

    fn scratch(&self) -> Scratch {
        Scratch::within(&self.data_dir.join("scratch"))
    }

    fn list(&self) -> Result<BTreeSet<String>> {
        let entries = fs::read_dir(self.dir(""))?.flatten();
        Ok(entries.map(|entry| entry.file_name().to_string_lossy().into()).collect())
    }

    fn memory_used(&self) -> u64 {
        0
    }

    async fn clear(&self, id: &str) -> Result<()> {
        match self.running(id) {
            Some(machine) => machine.stop().await,
            None => Ok(()),
        }
    }

    async fn destroy(&self, id: &str) -> Result<()> {
        self.clear(id).await?;
        disk::remove(&self.dir(id))
    }

    fn close(&self) {}
}

#[async_trait]
impl Backend for Fake {
    fn name(&self) -> &'static str {
        "fake"
    }

    fn saves_memory(&self) -> bool {
        false
    }

    fn shares_host_files(&self) -> bool {
        false
    }

    fn has_one_call_sandboxes(&self) -> bool {
        true
    }

    async fn prepare(self: Arc<Self>, _: &Image) -> Result<Arc<dyn Prepared>> {
        Ok(self)
    }

    async fn start_blank(&self, id: &str, _: &Image) -> Result<Arc<dyn Machine>> {
        self.start(id, Lifetime::Lasting)
    }

    async fn restore(&self, id: &str, image: &Image) -> Result<Started> {
        Ok(Started::from_files(self.start(id, Lifetime::Lasting)?, image).await)
    }

    async fn adopt(&self, id: &str) -> Result<Option<Arc<dyn Machine>>> {
        Ok(self.running(id).map(|machine| machine as _))
    }
}

#[async_trait]
impl Prepared for Fake {
    async fn spawn(&self, id: &str, how: Spawn) -> Result<Arc<dyn Machine>> {
        self.start(id, how.lifetime)
    }
}

pub struct FakeMachine {
    pub lifetime: Lifetime,
    /// Whether a test says that it runs nothing.
    pub is_bare: AtomicBool,
    id: String,
    dir: PathBuf,
    agent: Arc<Agent>,
    frozen: AtomicBool,
    ended: CancellationToken,
}

impl FakeMachine {
    fn check_lasting(&self) -> Result<()> {
        anyhow::ensure!(self.lifetime == Lifetime::Lasting, "it is for one call");
        Ok(())
    }
}

#[async_trait]
impl Control for FakeMachine {
    fn id(&self) -> &str {
        &self.id
    }

    fn has_ended(&self) -> bool {
        self.ended.is_cancelled()
    }

    async fn ended(&self) {
        self.ended.cancelled().await;
    }

    fn set_frozen(&self, frozen: bool) -> Result<()> {
        self.frozen.store(frozen, Relaxed);
        Ok(())
    }

    fn is_frozen(&self) -> bool {
        self.frozen.load(Relaxed)
    }

    async fn until_still(&self) -> Result<()> {
        Ok(())
    }

    fn set_background(&self, _: bool) -> Result<()> {
        Ok(())
    }

    fn memory(&self) -> Option<(u64, u64)> {
        None
    }

    fn cpu_time(&self) -> std::time::Duration {
        Default::default()
    }

    async fn prepare_network(&self) -> Result<()> {
        Ok(())
    }

    async fn open_network(&self) -> Result<EgressSockets> {
        bail!("a fake has no network")
    }

    async fn release_disk_cache(&self) -> Result<()> {
        Ok(())
    }

    async fn stop(&self) -> Result<()> {
        self.ended.cancel();
        Ok(())
    }

    async fn destroy(&self) -> Result<()> {
        self.ended.cancel();
        disk::remove(&self.dir)
    }
}

#[async_trait]
impl Machine for FakeMachine {
    fn agent(&self) -> &Arc<Agent> {
        &self.agent
    }

    async fn make_durable(&self) -> Result<()> {
        self.check_lasting()
    }

    async fn attach(&self, volume: &crate::Volume) -> Result<()> {
        self.check_lasting()?;
        Ok(fs::hard_link(&volume.image, self.dir.join(saved::WORKSPACE))?)
    }

    async fn flush(&self) -> Result<()> {
        self.check_lasting()
    }

    async fn is_bare(&self) -> bool {
        self.is_bare.load(Relaxed)
    }

    async fn hibernate(&self) -> Result<()> {
        self.check_lasting()
    }

    async fn snapshot(&self, to: &Path) -> Result<()> {
        self.copy_disks(to).await?;
        saved::seal_snapshot(to, Manifest::default())
    }

    async fn copy_disks(&self, to: &Path) -> Result<()> {
        self.check_lasting()?;
        saved::copy_to(&self.dir, &saved::disks_in(to))
    }

    async fn copy_workspace(&self, to: &Path) -> Result<()> {
        disk::copy(&self.dir.join(saved::WORKSPACE), to)
    }
}
