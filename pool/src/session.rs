//! One call's use of an awake sandbox.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt, stream};
use serde::de::DeserializeOwned;
use simmer_common::{Error, Result};
use simmer_protocol::services::{Entry, FileCall, Service};
use simmer_protocol::{Context, Env, Exit, WRITEBACK_STEP, WriteFile, absolute};
use simmer_runtime::agent::{self, AgentError, Command, Event, File, Input, Running, Signaller};
use simmer_runtime::{Machine, Resources, bulk_throttle, spans};
use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::activation::{Activation, record};

/// Output past what a buffered reply can hold.
const BULK: usize = 8 << 20;

/// What an exec sets for itself.
#[derive(Debug, Clone, Default)]
pub struct Overrides {
    pub user: Option<String>,
    pub working_dir: Option<String>,
    pub env: Env,
}

/// A session's hold on its sandbox, which ends when the session does.
pub trait Tenure: Send + Sync {
    /// Whether the sandbox outlives the session.
    fn is_lasting(&self) -> bool;

    /// This is called as each program starts.
    fn note_exec(&self) {}

    /// Takes the number of the sandbox's processes that have been killed for memory so far.
    fn note_oom_kills(&self, _count: u64) {}
}

pub struct Session {
    pub activation: Activation,
    pub resources: Resources,
    /// The key of the sandbox's template.
    pub template: String,
    pub defaults: Context,
    pub machine: Arc<dyn Machine>,
    /// A pause, a snapshot or a delete cancels this.
    pub interrupt: CancellationToken,
    pub arrived: Instant,
    pub tenure: Box<dyn Tenure>,
}

impl Session {
    pub fn context(&self, overrides: Overrides) -> Context {
        let Context { user, working_dir, mut env, trust } = self.defaults.clone();
        env.extend(overrides.env);
        let user = overrides.user.unwrap_or(user);
        Context { user, working_dir: overrides.working_dir.unwrap_or(working_dir), env, trust }
    }

    /// A pause cuts calls off, because a frozen sandbox would leave them hanging.
    pub(crate) async fn interruptible<T, E: From<Error>>(
        &self,
        work: impl Future<Output = std::result::Result<T, E>>,
    ) -> std::result::Result<T, E> {
        tokio::select! {
            biased;
            () = self.interrupt.cancelled() => Err(Error::Interrupted.into()),
            done = work => done,
        }
    }

    /// Calls a service of the agent that answers with one item or none.
    pub async fn ask<T: DeserializeOwned>(&self, service: Service) -> Result<T> {
        self.interruptible(async { Ok(self.machine.agent().ask(service, None).await?) }).await
    }

    /// Calls a service of the agent that takes data.
    pub async fn send(&self, service: Service, data: &[u8]) -> Result<()> {
        self.interruptible(async { Ok(self.machine.agent().ask(service, Some(data)).await?) }).await
    }

    pub async fn exec(
        self: Arc<Self>,
        mut command: Command,
        input: Option<mpsc::Receiver<Input>>,
    ) -> Result<Execution> {
        command.manner.has_default_dir |= command.context.working_dir == self.defaults.working_dir;
        let span = spans::Execution::begin(self.machine.id());
        let start = async { Ok::<_, Error>(self.machine.agent().exec(command, input).await?) };
        let mut running = self.interruptible(start).await?;
        self.tenure.note_exec();
        if !self.tenure.is_lasting() {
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
        self.upload(
            WriteFile {
                path,
                user,
                durable: self.tenure.is_lasting(),
                only_new: false,
                mode: None,
            },
            content,
        )
        .await
    }

    /// Writes a file for a program that is about to run. A relative path starts at its working directory.
    pub async fn place(&self, file: &File, context: &Context) -> Result<()> {
        let path = absolute(&context.working_dir, &file.path);
        let request = WriteFile {
            path,
            user: context.user.clone(),
            durable: false,
            only_new: false,
            mode: file.mode,
        };
        self.upload(request, stream::iter([Ok::<_, Error>(file.content.clone())])).await.map(drop)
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
        self.upload(
            WriteFile { path, user, durable: self.tenure.is_lasting(), only_new: true, mode: None },
            content,
        )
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
            if self.tenure.is_lasting() && unflushed >= WRITEBACK_STEP {
                unflushed = 0;
                let machine = self.machine.clone();
                tokio::spawn(async move { machine.release_disk_cache().await });
            }
        });
        self.interruptible(self.machine.agent().write_file(request, content)).await
    }

    /// A connection to a port on the sandbox's loopback. Keep the session while it is in use.
    pub async fn dial(&self, port: u16) -> Result<UnixStream> {
        self.interruptible(async { Ok(self.machine.agent().dial(port).await?) }).await
    }

    /// Resolves when the sandbox is paused or deleted.
    pub async fn interrupted(&self) {
        self.interrupt.cancelled().await;
    }

    /// Reads a file into memory. `None` if it is larger than `most`.
    pub async fn read_whole(&self, path: String, most: usize) -> Result<Option<Bytes>> {
        self.interruptible(async {
            let (mut file, mut all) = (self.machine.agent().read_file(path).await?, Vec::new());
            while let Some(chunk) = file.next().await? {
                all.extend_from_slice(&chunk);
                if all.len() > most {
                    return Ok(None);
                }
            }
            Ok(Some(all.into()))
        })
        .await
    }

    pub async fn read_file(self, path: String) -> Result<Download> {
        let open = async { Ok::<_, Error>(self.machine.agent().read_file(path).await?) };
        Ok(Download { file: self.interruptible(open).await?, session: self })
    }
}

/// Dropped before its exit, this ends the program and everything that it started.
pub struct Execution {
    running: Running,
    pub session: Arc<Session>,
    printed: usize,
    /// Kept while the disks are checked.
    exit: Option<Exit>,
    span: spans::Execution,
}

impl Execution {
    /// This is safe to cancel.
    pub async fn next(&mut self) -> Result<Event> {
        let Self { running, session, printed, exit, span } = self;
        if *printed > BULK {
            bulk_throttle::give_way().await;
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
        let event = session.interruptible(next).await;
        if let Ok(Event::Exit(exit)) = &event {
            span.exited(exit, running.prestarted);
            session.tenure.note_oom_kills(exit.oom_kills.1);
        }
        if let Ok(Event::Stdout(data) | Event::Stderr(data)) = &event
            && std::mem::replace(printed, printed.saturating_add(data.len())) == 0
        {
            let Session { template, activation, arrived, .. } = &**session;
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
        self.session.interruptible(async { Ok(self.file.next().await?) }).await
    }
}
