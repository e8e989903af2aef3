//! A template's `start_cmd`, and the commands around it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use simmer_protocol::supervision::{Call, Report, Restart, START_CMD, Unit};
use simmer_protocol::{Context, Program, Usage, services};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{Agent, Command, Event, Result, Running};

pub const FIRST_START: Duration = Duration::from_secs(600);
/// A request is waiting, and the sandbox's owner may have broken the service.
pub const RESTART: Duration = Duration::from_secs(60);
const HOOK_WITHIN: Duration = Duration::from_secs(30);
/// With no `ready_cmd`, a process that never rests counts as ready after this many looks.
const MAX_LOOKS: u32 = 100;
const KEPT_OUTPUT: usize = 2048;

#[derive(Debug, Clone, Default, Serialize)]
pub struct Service {
    pub start_cmd: Option<String>,
    pub ready_cmd: Option<String>,
    /// This applies in place of the usual limits on the wait for it to be ready.
    #[serde(skip)]
    pub ready_within: Option<Duration>,
    /// Ends that wait.
    #[serde(skip)]
    pub give_up: CancellationToken,
    /// Whether one start goes without it. The template's snapshot still has it.
    #[serde(skip)]
    pub is_skipped: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("{command} failed: {cause}")]
pub struct CommandFailed {
    pub command: &'static str,
    pub cause: String,
}

fn start_failed(cause: String) -> CommandFailed {
    CommandFailed { command: "start_cmd", cause }
}

/// The last of a program's output.
#[derive(Default)]
pub struct Tail(Vec<u8>);

impl Tail {
    pub fn push(&mut self, data: &[u8]) {
        self.0.extend(data);
        self.0.drain(..self.0.len().saturating_sub(KEPT_OUTPUT));
    }

    /// `what` happened, and then what the program had said.
    pub fn after(&self, what: impl std::fmt::Display) -> String {
        match String::from_utf8_lossy(&self.0).trim() {
            "" => what.to_string(),
            text => format!("{what}; its last output was:\n{text}"),
        }
    }

    async fn follow(&mut self, running: &mut Running) -> Result<i32> {
        loop {
            match running.next().await? {
                Event::Stdout(data) | Event::Stderr(data) => self.push(&data),
                Event::Exit(exit) => return Ok(exit.code),
            }
        }
    }
}

/// Leaves the waiting interpreters for the first real exec.
fn aside(script: &str, context: &Context, timeout: Option<Duration>) -> Command {
    Command {
        is_internal: true,
        timeout,
        ..Command::new(Program::Shell(script.into()), context.clone())
    }
}

impl Agent {
    /// Fails with why, unless the command exits 0.
    async fn succeed(self: &Arc<Self>, command: Command) -> std::result::Result<(), String> {
        let mut tail = Tail::default();
        match async { tail.follow(&mut self.exec(command, None).await?).await }.await {
            Ok(0) => Ok(()),
            Ok(code) => Err(tail.after(format_args!("it exited with {code}"))),
            Err(error) => Err(error.to_string()),
        }
    }

    pub async fn run_claim_cmd(
        self: &Arc<Self>,
        script: &str,
        context: &Context,
    ) -> std::result::Result<(), CommandFailed> {
        let ran = self.succeed(aside(script, context, Some(HOOK_WITHIN))).await;
        ran.map_err(|cause| CommandFailed { command: "claim_cmd", cause })
    }

    pub async fn supervise<T: DeserializeOwned>(self: &Arc<Self>, call: Call) -> Result<T> {
        self.ask(services::Service::Supervise(call), None).await
    }

    /// Resolves, with the cause, if the template's command fails. It may exit with 0, and leave a daemon.
    async fn start_cmd_fails(self: &Arc<Self>) -> Result<String> {
        let (mut seen, mut tail) = (BTreeMap::new(), Tail::default());
        loop {
            let reports: BTreeMap<String, Report> =
                self.supervise(Call::Report(seen.clone())).await?;
            for (name, Report { cursor, status, log }) in reports {
                if name == START_CMD {
                    tail.push(log.as_bytes());
                    if let Some(exit) = status.last_exit.filter(|exit| exit.code != 0) {
                        return Ok(tail.after(format_args!("it exited with {}", exit.code)));
                    }
                    seen.insert(name, cursor);
                }
            }
            sleep(Duration::from_millis(10)).await;
        }
    }

    pub async fn start_service(
        self: &Arc<Self>,
        service: &Service,
        context: &Context,
        within: Duration,
    ) -> std::result::Result<(), CommandFailed> {
        if service.is_skipped {
            return Ok(());
        }
        let Some(command) = service.start_cmd.clone() else {
            return self.await_ready(service, context, within).await;
        };
        let (context, restart) = (context.clone(), Restart::OnFailure);
        let unit = Unit {
            command,
            context,
            has_default_dir: false,
            restart,
            keep_awake: false,
            revision: 0,
        };
        let set = Call::Set([(START_CMD.into(), unit.clone())].into(), Default::default());
        self.supervise::<()>(set).await.map_err(|error| start_failed(error.to_string()))?;
        self.await_started(service, &unit.context, within).await
    }

    /// Waits until the service is ready, or its command has failed.
    pub async fn await_started(
        self: &Arc<Self>,
        service: &Service,
        context: &Context,
        within: Duration,
    ) -> std::result::Result<(), CommandFailed> {
        tokio::select! {
            biased;
            cause = self.start_cmd_fails() => Err(start_failed(cause.unwrap_or_else(|error| error.to_string()))),
            ready = self.await_ready(service, context, within) => ready,
        }
    }

    async fn await_ready(
        self: &Arc<Self>,
        service: &Service,
        context: &Context,
        within: Duration,
    ) -> std::result::Result<(), CommandFailed> {
        let (mut last, within) = (String::new(), service.ready_within.unwrap_or(within));
        let ready = timeout(within, self.until_ready(service, context, &mut last));
        let cause = match service.give_up.run_until_cancelled(ready).await {
            Some(Ok(())) => return Ok(()),
            Some(Err(_)) => format!("it did not succeed in {} s: {last}", within.as_secs()),
            None => "a shutdown or a cancelled build ended the wait for it".into(),
        };
        Err(CommandFailed { command: "ready_cmd", cause })
    }

    async fn until_ready(
        self: &Arc<Self>,
        service: &Service,
        context: &Context,
        last: &mut String,
    ) {
        if let Some(script) = &service.ready_cmd {
            let mut wait = Duration::from_millis(10);
            while let Err(cause) = self.succeed(aside(script, context, None)).await {
                *last = cause;
                sleep(wait).await;
                wait = (wait * 3 / 2).min(Duration::from_secs(2));
            }
        } else if service.start_cmd.is_some() {
            self.until_quiet().await;
        }
    }

    async fn until_quiet(&self) {
        let mut before = None;
        for _ in 0..MAX_LOOKS {
            sleep(Duration::from_millis(100)).await;
            let Ok(Usage { cpu_us, .. }) = self.usage().await else { return };
            if before.replace(cpu_us).is_some_and(|before| cpu_us.saturating_sub(before) < 2000) {
                return;
            }
        }
    }
}
