//! A session's use of the agent's services: jobs, files, watches and interpreter contexts.

use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use simmer_protocol::services::{Cell, CellEvent, KernelCall, KernelChoice, Service};
use simmer_protocol::{Env, Language};
use simmer_runtime::agent::{self, Agent, Piece};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::{Engine, Error, Result, Session};

/// How long past a cell's timeout the agent may take to end it.
const LATE: Duration = Duration::from_secs(60);

impl Session {
    /// For a service that answers with one item or none.
    pub async fn ask<T: DeserializeOwned>(&self, service: Service) -> Result<T> {
        self.guard(async { Ok(self.machine.agent().ask(service, None).await?) }).await
    }

    /// For a service that takes data.
    pub async fn send(&self, service: Service, data: &[u8]) -> Result<()> {
        self.guard(async { Ok(self.machine.agent().ask(service, Some(data)).await?) }).await
    }

    /// Gives the service's first item, and a feed of the rest.
    pub async fn follow<T: DeserializeOwned>(self, service: Service) -> Result<(T, Feed)> {
        let open = async { Ok::<_, Error>(self.machine.agent().follow(service, None).await?) };
        let (first, feed) = self.guard(open).await?;
        Ok((first, Feed { feed, session: self }))
    }

    /// Returns once the cell has its turn.
    pub async fn run_cell(
        self,
        kernel: KernelChoice,
        code: String,
        env: Env,
        timeout: Option<Duration>,
    ) -> Result<CellRun> {
        let (id, context) = (rand::random(), self.defaults.clone());
        let timeout_ms = timeout.map(|limit| limit.as_millis() as u64);
        let cell = Cell { id, kernel, code, context, env, timeout_ms };
        let (agent, paused) = (self.machine.agent().clone(), self.interrupt.clone());
        let unfinished = InterruptOnDrop { id, agent, paused, armed: true };
        let (first, feed) = self.follow(Service::Kernel(KernelCall::Run(cell))).await?;
        let deadline = timeout.map(|limit| Instant::now() + limit + LATE);
        Ok(CellRun { first: Some(first), feed, deadline, unfinished })
    }
}

impl Engine {
    /// What to ask a pool for, so that under traffic it goes on starting the kernels that it has.
    pub fn kernel_language(&self, team_id: &str, template: Option<&str>) -> Option<Language> {
        let name = template.map(String::from).or_else(|| self.default_template())?;
        let template = self.ready_pool(team_id, &name)?.template();
        template.image.prestart.languages.iter().copied().find(|it| *it == Language::Ipython)
    }
}

/// Dropping this ends nothing in the sandbox.
pub struct Feed {
    feed: agent::Feed,
    pub session: Session,
}

impl Feed {
    /// `None` at the end. Safe to cancel.
    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<Piece<T>>> {
        self.session.guard(async { Ok(self.feed.next().await?) }).await
    }

    /// After the last item, this frees the connection for another call.
    pub async fn finish(self) {
        let _ = self.session.guard(async { Ok::<_, Error>(self.feed.finish().await?) }).await;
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
