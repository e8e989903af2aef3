//! The host's side of the agent protocol.
//!
//! The agent is untrusted: every frame has a bound, and every wait a deadline.

mod connection;
mod dial;
mod disks;
mod exec;
mod feed;
mod files;
pub mod service;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use simmer_protocol::{
    Context, Failure, FailureKind, Frame, Prestart, Program, Renewal, Reply, Request, Usage,
    unix_ms,
};

use self::connection::Connection;
pub(crate) use self::connection::{Endpoint, connect_unix};
pub(crate) use self::disks::FreeBlocks;
pub use self::exec::{Command, Event, File, Input, Running, Signaller};
pub use self::feed::{Feed, Piece};
pub use self::files::Download;
use crate::Volume;

/// How long an agent may take to answer, which a full disk or a spinning neighbour stretches.
pub(crate) const REPLY_TIMEOUT: Duration = Duration::from_secs(60);
/// Importing large libraries takes minutes on a loaded host.
pub(crate) const PRESTART_PATIENCE: Duration = Duration::from_secs(600);

#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    #[error("{}", .0.message)]
    Refused(Failure),
    #[error("the sandbox stopped answering: {0}")]
    Lost(String),
}

impl From<std::io::Error> for AgentError {
    fn from(error: std::io::Error) -> Self {
        Self::Lost(error.to_string())
    }
}

type Result<T> = std::result::Result<T, AgentError>;

pub struct Agent {
    endpoint: Endpoint,
    idle: Mutex<Idle>,
    doubts_disk: AtomicBool,
    has_lost_write: AtomicBool,
}

#[derive(Default)]
struct Idle {
    connection: Option<Connection>,
    /// Counts resets, so that a connection from before one is not kept.
    generation: u64,
}

pub(crate) fn hostname(id: &str) -> String {
    format!("sandbox-{}", &id[..8])
}

/// `same_boot` keeps the boot id that the sandbox had when its memory was last restored.
pub(crate) fn renewal(id: &str, same_boot: bool) -> Renewal {
    Renewal {
        hostname: hostname(id),
        machine_id: id.replace('-', ""),
        boot_id: if same_boot { id.into() } else { uuid::Uuid::new_v4().to_string() },
        entropy: rand::random(),
        unix_ms: unix_ms(),
    }
}

async fn within<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| AgentError::Lost(format!("no answer in {limit:?}"));
    tokio::time::timeout(limit, work).await.map_err(late)?
}

fn unexpected_reply() -> AgentError {
    AgentError::Lost("its answer made no sense".into())
}

impl Agent {
    pub(crate) fn new(endpoint: Endpoint) -> Arc<Self> {
        let (idle, doubts_disk, has_lost_write) = Default::default();
        Arc::new(Self { endpoint, idle, doubts_disk, has_lost_write })
    }

    /// The error for a frame that is not the one expected.
    fn unexpected(&self, frame: Option<Frame<Reply>>) -> AgentError {
        match frame {
            Some(Frame::Message(Reply::Failed(mut failure))) => {
                if failure.kind == FailureKind::DiskFailed {
                    self.doubt_disk();
                }
                failure.message.truncate(failure.message.floor_char_boundary(8192));
                AgentError::Refused(failure)
            }
            Some(_) => unexpected_reply(),
            None => AgentError::Lost("the connection closed".into()),
        }
    }

    pub(crate) fn doubt_disk(&self) {
        self.doubts_disk.store(true, Relaxed);
    }

    /// The kernel reports a lost write only once.
    pub(crate) fn note_lost_write(&self) {
        self.has_lost_write.store(true, Relaxed);
        self.doubt_disk();
    }

    pub(crate) fn has_lost_write(&self) -> bool {
        self.has_lost_write.load(Relaxed)
    }

    /// Whether a call has met a disk that may have failed, since this was last asked.
    pub fn take_disk_doubt(&self) -> bool {
        self.doubts_disk.swap(false, Relaxed)
    }

    /// Sends a request on the open connection, or on a new one if that is in use.
    async fn open(&self, request: &Request) -> Result<Connection> {
        let (idle, generation) = {
            let mut idle = self.idle.lock();
            (idle.connection.take(), idle.generation)
        };
        let mut connection = match idle {
            Some(connection) => connection,
            None => Connection::open(&self.endpoint, generation).await?,
        };
        connection.writer.message(request).await?;
        Ok(connection)
    }

    fn keep(&self, mut connection: Connection) {
        connection.reader.shrink();
        let mut idle = self.idle.lock();
        if connection.generation == idle.generation {
            idle.connection.get_or_insert(connection);
        }
    }

    /// Forgets connections that a snapshot has broken.
    pub(crate) fn reset(&self) {
        let mut idle = self.idle.lock();
        *idle = Idle { connection: None, generation: idle.generation + 1 };
    }

    /// Sends a request that has one reply.
    pub async fn call(&self, request: &Request, limit: Duration) -> Result<Reply> {
        within(limit, async {
            let mut connection = self.open(request).await?;
            match connection.reader.next().await? {
                Some(Frame::Message(
                    reply @ (Reply::Done | Reply::Usage(_) | Reply::Used { .. } | Reply::Bare(_)),
                )) => {
                    self.keep(connection);
                    Ok(reply)
                }
                other => Err(self.unexpected(other)),
            }
        })
        .await
    }

    /// A connection that is made while a guest is being restored can go unanswered.
    pub(crate) async fn answers(&self) -> bool {
        self.call(&Request::Ping, Duration::from_secs(3)).await.is_ok()
    }

    pub(crate) async fn tell(&self, request: &Request) -> Result<()> {
        self.call(request, REPLY_TIMEOUT).await.map(drop)
    }

    pub(crate) async fn renew(&self, id: &str, same_boot: bool) -> Result<()> {
        // Connecting first keeps its time out of the clock that we send.
        if let Endpoint::Vsock(_) = self.endpoint {
            self.tell(&Request::Ping).await?;
        }
        self.tell(&Request::Renew(renewal(id, same_boot))).await
    }

    pub(crate) async fn mount(&self, Volume { slot, path, .. }: &Volume) -> Result<()> {
        self.tell(&Request::Mount { slot: *slot, path: path.clone() }).await
    }

    /// An agent that does not answer costs only the memory that it would have freed.
    pub async fn drop_spares(&self) {
        let _ = self.call(&Request::DropSpares, Duration::from_secs(5)).await;
    }

    /// Gives its counters, and what it can do.
    pub async fn usage(&self) -> Result<Usage> {
        match self.call(&Request::Usage, REPLY_TIMEOUT).await? {
            Reply::Usage(usage) => Ok(usage),
            _ => Err(unexpected_reply()),
        }
    }

    pub(crate) async fn prestart(&self, prestart: &Prestart) -> Result<()> {
        self.call(&Request::Prestart(prestart.clone()), PRESTART_PATIENCE).await.map(drop)
    }

    /// Readies a pool member. A new sandbox has looked up no path and touched none of the
    /// agent's code, so a rehearsal pays for that before a request would. It also installs `trust`.
    pub async fn warm(self: &Arc<Self>, prestart: &Prestart, trust: Option<String>) -> Result<()> {
        if prestart.rehearse || trust.is_some() {
            let context = Context { trust, ..prestart.context.clone() };
            let command = Command::new(Program::Shell(":".into()), context);
            self.try_out(Command { is_internal: true, ..command }).await?;
        }
        self.prestart(prestart).await
    }

    /// Runs a program only for the pages that it touches. One that the template lacks is skipped.
    pub(crate) async fn try_out(self: &Arc<Self>, command: Command) -> Result<()> {
        let command = Command { timeout: Some(REPLY_TIMEOUT), ..command };
        match self.exec(command, None).await {
            Ok(mut running) => while !matches!(running.next().await?, Event::Exit(_)) {},
            Err(AgentError::Refused(_)) => self.tell(&Request::Ping).await?,
            Err(lost) => return Err(lost),
        }
        Ok(())
    }
}
