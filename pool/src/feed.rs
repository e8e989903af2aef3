//! Following a service of the agent that answers in pieces: a job, a watch or a cell.

use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use simmer_common::{Error, Result};
use simmer_protocol::Env;
use simmer_protocol::services::{Cell, CellEvent, KernelCall, KernelChoice, Service};
use simmer_runtime::agent::{self, Agent, Piece};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::session::Session;

/// How long past a cell's timeout the agent may take to end it.
const LATE: Duration = Duration::from_secs(60);

/// Dropping this ends nothing in the sandbox.
pub struct Feed {
    feed: agent::Feed,
    pub session: Arc<Session>,
}

impl Feed {
    /// Gives the service's first item, and a feed of the rest.
    pub async fn open<T: DeserializeOwned>(
        session: impl Into<Arc<Session>>,
        service: Service,
    ) -> Result<(T, Self)> {
        let session = session.into();
        let open = async { Ok::<_, Error>(session.machine.agent().follow(service, None).await?) };
        let (first, feed) = session.interruptible(open).await?;
        Ok((first, Self { feed, session }))
    }

    /// `None` at the end. Safe to cancel.
    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<Piece<T>>> {
        self.session.interruptible(async { Ok(self.feed.next().await?) }).await
    }

    /// After the last item, this frees the connection for another call.
    pub async fn finish(self) {
        let _ =
            self.session.interruptible(async { Ok::<_, Error>(self.feed.finish().await?) }).await;
    }
}

/// Dropped before it has finished, this interrupts the cell, and the context keeps its state.
pub struct CellRun {
    first: Option<CellEvent>,
    feed: Feed,
    deadline: Option<Instant>,
    unfinished: InterruptOnDrop,
}

struct InterruptOnDrop {
    id: u64,
    agent: Arc<Agent>,
    paused: CancellationToken,
    armed: bool,
}

impl CellRun {
    /// Returns once the cell is about to run.
    pub async fn start(
        session: Arc<Session>,
        kernel: KernelChoice,
        code: String,
        env: Env,
        timeout: Option<Duration>,
    ) -> Result<Self> {
        let (id, context) = (rand::random(), session.defaults.clone());
        let timeout_ms = timeout.map(|limit| limit.as_millis() as u64);
        let cell = Cell { id, kernel, code, context, env, timeout_ms };
        let (agent, paused) = (session.machine.agent().clone(), session.interrupt.clone());
        let unfinished = InterruptOnDrop { id, agent, paused, armed: true };
        let (first, feed) = Feed::open(session, Service::Kernel(KernelCall::Run(cell))).await?;
        let deadline = timeout.map(|limit| Instant::now() + limit + LATE);
        Ok(Self { first: Some(first), feed, deadline, unfinished })
    }

    /// The last piece is [`CellEvent::Finished`]. Safe to cancel.
    pub async fn next(&mut self) -> Result<Piece<CellEvent>> {
        if let Some(first) = self.first.take() {
            return Ok(Piece::Item(first));
        }
        let lost = || Error::SandboxFailed("the interpreter did not finish the cell".into());
        let piece = match self.deadline {
            Some(at) if at <= Instant::now() => return Err(lost()),
            Some(at) => tokio::time::timeout_at(at, self.feed.next()).await.map_err(|_| lost())?,
            None => self.feed.next().await,
        };
        self.unfinished.armed = !matches!(piece, Ok(Some(Piece::Item(CellEvent::Finished { .. }))));
        piece?.ok_or_else(lost)
    }
}

impl Drop for InterruptOnDrop {
    fn drop(&mut self) {
        // A pause lets the cell go on.
        if let (true, Ok(runtime)) =
            (self.armed && !self.paused.is_cancelled(), tokio::runtime::Handle::try_current())
        {
            let (agent, call) = (self.agent.clone(), KernelCall::Interrupt { cell: self.id });
            runtime.spawn(async move { agent.ask::<()>(Service::Kernel(call), None).await });
        }
    }
}
