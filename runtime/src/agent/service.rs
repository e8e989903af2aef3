//! A template's `start_cmd`, and the commands around it.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use simmer_protocol::{Context, Program, Reply, Request};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{Agent, Command, Event, REPLY_TIMEOUT, Result, Running};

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
}

#[derive(Debug, thiserror::Error)]
#[error("{command} failed: {cause}")]
pub struct CommandFailed {
    pub command: &'static str,
    pub cause: String,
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

    pub(crate) async fn start_service(
        self: &Arc<Self>,
        service: &Service,
        context: &Context,
        within: Duration,
    ) -> std::result::Result<(), CommandFailed> {
        let start_failed = |cause| CommandFailed { command: "start_cmd", cause };
        let crashed = async {
            if let Some(script) = &service.start_cmd {
                let mut tail = Tail::default();
                let ended = async {
                    let mut running = self.exec(aside(script, context, None), None).await?;
                    running.detach();
                    tail.follow(&mut running).await
                };
                match ended.await {
                    // It may have left a daemon.
                    Ok(0) => {}
                    Ok(code) => {
                        return start_failed(tail.after(format_args!("it exited with {code}")));
                    }
                    Err(error) => return start_failed(error.to_string()),
                }
            }
            std::future::pending().await
        };
        let (mut last, within) = (String::new(), service.ready_within.unwrap_or(within));
        let ready = timeout(within, self.until_ready(service, context, &mut last));
        let is_ready = tokio::select! {
            biased;
            failure = crashed => return Err(failure),
            ready = service.give_up.run_until_cancelled(ready) => ready == Some(Ok(())),
        };
        let cause = format!("it did not succeed in {} s: {last}", within.as_secs());
        if is_ready { Ok(()) } else { Err(CommandFailed { command: "ready_cmd", cause }) }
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
            let Ok(Reply::Usage(simmer_protocol::Usage { cpu_us, .. })) =
                self.call(&Request::Usage, REPLY_TIMEOUT).await
            else {
                return;
            };
            if before.replace(cpu_us).is_some_and(|before| cpu_us.saturating_sub(before) < 2000) {
                return;
            }
        }
    }
}
