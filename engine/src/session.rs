//! One call's use of an awake sandbox.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use simmer_protocol::services::{Entry, FileCall, Service};
use simmer_protocol::{Context, Env, Exit, WRITEBACK_STEP, WriteFile};
use simmer_runtime::agent::{self, AgentError, Command, Event, Input, Running, Signaller};
use simmer_runtime::{Machine, Resources, right_of_way, spans};
use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::lasting::{Call, Place};
use crate::quotas::Reservation;
use crate::team::Slot;
use crate::warm::Member;
use crate::{Error, Result};

/// Output past what a buffered reply can hold.
const BULK: usize = 8 << 20;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Source {
    Warm,
    Cold,
    Resume,
    Active,
}

impl Source {
    pub fn name(self) -> &'static str {
        match self {
            Self::Warm => "warm",
            Self::Cold => "cold",
            Self::Resume => "resume",
            Self::Active => "active",
        }
    }
}

/// How a sandbox came to be ready for a call.
#[derive(Debug, Clone, Copy)]
pub struct Activation {
    pub source: Source,
    pub took: Duration,
    pub woken_from: Option<Place>,
    pub memory_preserved: Option<bool>,
    /// The time of the upload that it started from, if its host was lost.
    pub recovered_from_ms: Option<u64>,
}

impl Activation {
    pub(crate) fn new(source: Source) -> Self {
        Self {
            source,
            took: Duration::ZERO,
            woken_from: None,
            memory_preserved: None,
            recovered_from_ms: None,
        }
    }

    /// Stops the clock that started when the request `arrived`.
    pub(crate) fn finish(self, template: &str, arrived: Instant) -> Self {
        let took = arrived.elapsed();
        record("simmer_activation_seconds", template, self.source, took);
        spans::activation(template, self.source.name(), took, self.woken_from.map(Place::name));
        Self { took, ..self }
    }
}

fn record(histogram: &'static str, template: &str, source: Source, took: Duration) {
    metrics::histogram!(histogram, "template" => template.to_owned(), "source" => source.name())
        .record(took);
}

/// What an exec sets for itself.
#[derive(Debug, Clone, Default)]
pub struct Overrides {
    pub user: Option<String>,
    pub working_dir: Option<String>,
    pub env: Env,
}

/// What ends with a session.
pub(crate) enum Hold {
    /// The sandbox itself.
    Ephemeral { _member: Member, _slot: Slot, _reserved: Option<Reservation> },
    /// A lasting sandbox's reason to stay awake.
    Lasting(Call),
}

pub struct Session {
    pub activation: Activation,
    pub resources: Resources,
    pub(crate) template: String,
    pub(crate) defaults: Context,
    pub(crate) machine: Arc<dyn Machine>,
    pub(crate) interrupt: CancellationToken,
    pub(crate) arrived: Instant,
    pub(crate) hold: Hold,
}

impl Session {
    pub fn context(&self, overrides: Overrides) -> Context {
        let Context { user, working_dir, mut env, trust } = self.defaults.clone();
        env.extend(overrides.env);
        let user = overrides.user.unwrap_or(user);
        Context { user, working_dir: overrides.working_dir.unwrap_or(working_dir), env, trust }
    }

    pub fn sandbox_id(&self) -> &str {
        self.machine.id()
    }

    fn is_lasting(&self) -> bool {
        matches!(self.hold, Hold::Lasting(_))
    }

    /// A pause cuts calls off, because a frozen sandbox would leave them hanging.
    pub(crate) async fn guard<T, E: From<Error>>(
        &self,
        work: impl Future<Output = std::result::Result<T, E>>,
    ) -> std::result::Result<T, E> {
        tokio::select! {
            biased;
            () = self.interrupt.cancelled() => Err(Error::Interrupted.into()),
            done = work => done,
        }
    }

    pub async fn exec(
        self,
        mut command: Command,
        input: Option<mpsc::Receiver<Input>>,
    ) -> Result<Execution> {
        command.manner.has_default_dir = command.context.working_dir == self.defaults.working_dir;
        let span = spans::Execution::begin(self.machine.id());
        let start = async { Ok::<_, Error>(self.machine.agent().exec(command, input).await?) };
        let mut running = self.guard(start).await?;
        if !self.is_lasting() {
            running.detach(); // Destroying the sandbox ends it.
        }
        Ok(Execution { running, session: self, printed: 0, exit: None, span })
    }

    /// `user` owns a new file. Returns the size.
    pub async fn write_file<E: From<Error> + From<AgentError>>(
        &self,
        path: String,
        user: Option<String>,
        content: impl Stream<Item = std::result::Result<Bytes, E>>,
    ) -> std::result::Result<u64, E> {
        let user = user.unwrap_or_else(|| self.defaults.user.clone());
        self.upload(WriteFile { path, user, durable: self.is_lasting(), only_new: false }, content)
            .await
    }

    /// Like `write_file`, but fails with [`Error::Exists`] and replaces nothing.
    pub async fn create_file<E: From<Error> + From<AgentError>>(
        &self,
        path: String,
        content: impl Stream<Item = std::result::Result<Bytes, E>>,
    ) -> std::result::Result<u64, E> {
        // This spares the upload. The agent also refuses a file that appears during it.
        let look = Service::Files { user: "root".into(), path: path.clone(), call: FileCall::Stat };
        if self.ask::<Entry>(look).await.is_ok() {
            return Err(Error::Exists(format!("{path:?} exists")).into());
        }
        let user = self.defaults.user.clone();
        self.upload(WriteFile { path, user, durable: self.is_lasting(), only_new: true }, content)
            .await
    }

    async fn upload<E: From<Error> + From<AgentError>>(
        &self,
        request: WriteFile,
        content: impl Stream<Item = std::result::Result<Bytes, E>>,
    ) -> std::result::Result<u64, E> {
        let mut unflushed = 0;
        let content = content.inspect_ok(|chunk| {
            unflushed += chunk.len() as u64;
            if self.is_lasting() && unflushed >= WRITEBACK_STEP {
                unflushed = 0;
                let machine = self.machine.clone();
                tokio::spawn(async move { machine.release_disk_cache().await });
            }
        });
        self.guard(self.machine.agent().write_file(request, content)).await
    }

    /// A connection to a port on the sandbox's loopback. Keep the session while it is in use.
    pub async fn dial(&self, port: u16) -> Result<UnixStream> {
        self.guard(async { Ok(self.machine.agent().dial(port).await?) }).await
    }

    /// Resolves when the sandbox is paused or deleted.
    pub async fn interrupted(&self) {
        self.interrupt.cancelled().await;
    }

    pub async fn read_file(self, path: String) -> Result<Download> {
        let open = async { Ok::<_, Error>(self.machine.agent().read_file(path).await?) };
        Ok(Download { file: self.guard(open).await?, session: self })
    }
}

/// Dropped before its exit, this ends the program and everything that it started.
pub struct Execution {
    running: Running,
    pub session: Session,
    printed: usize,
    /// Kept while the disks are checked.
    exit: Option<Exit>,
    span: spans::Execution,
}

impl Execution {
    /// Safe to cancel.
    pub async fn next(&mut self) -> Result<Event> {
        let Self { running, session, printed, exit, span } = self;
        if *printed > BULK {
            right_of_way::give_way().await;
        }
        let next = async {
            let ended = match *exit {
                Some(ended) => ended,
                None => match running.next().await? {
                    Event::Exit(ended) => *exit.insert(ended),
                    output => return Ok(output),
                },
            };
            // Most programs never learn that a write of theirs was lost.
            if ended.code == 0 && session.machine.was_host_full_since(session.arrived) {
                session.machine.flush().await?;
            }
            Ok::<_, Error>(Event::Exit(ended))
        };
        let event = session.guard(next).await;
        if let Ok(Event::Exit(exit)) = &event {
            span.exited(exit, running.prestarted);
            if let Hold::Lasting(call) = &session.hold {
                call.note_oom_kills(exit.oom_kills.1);
            }
        }
        if let Ok(Event::Stdout(data) | Event::Stderr(data)) = &event
            && std::mem::replace(printed, printed.saturating_add(data.len())) == 0
        {
            let Session { template, activation, arrived, .. } = session;
            record("simmer_first_output_seconds", template, activation.source, arrived.elapsed());
        }
        event
    }

    pub fn prestarted(&self) -> bool {
        self.running.prestarted
    }

    pub fn signaller(&self) -> Signaller {
        self.running.signaller()
    }
}

impl Drop for Execution {
    fn drop(&mut self) {
        // A pause keeps processes.
        if self.session.interrupt.is_cancelled() {
            self.running.detach();
        }
    }
}

pub struct Download {
    file: agent::Download,
    session: Session,
}

impl Download {
    pub fn into_session(self) -> Session {
        self.session
    }
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        self.session.guard(async { Ok(self.file.next().await?) }).await
    }
}
