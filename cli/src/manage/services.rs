//! `simmer service` and `schedule`

use std::io::Write;

use anyhow::Result;
use reqwest::Method;
use serde_json::{Value, json};

use super::{Args, Call};
use crate::client::{self, escaped};
use crate::remote::route;
use crate::variables::Variables;

const SERVICE: &str = "name status restarts last_exit.exit_code started_at command";
const SCHEDULE: &str = "name cron timezone next_at runs.0.started_at runs.0.exit_code command";

#[derive(clap::Args)]
pub struct Named {
    /// A tenant's key, or a sandbox's id
    sandbox: String,
    name: String,
}

impl Named {
    async fn path(&self, gateway: &client::Args, kind: &str) -> String {
        format!("{}/{kind}/{}", route(gateway, &self.sandbox).await, escaped(&self.name))
    }
}

#[derive(clap::Args)]
pub struct Invocation {
    #[command(flatten)]
    variables: Variables,
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<String>,
    #[arg(short, long)]
    user: Option<String>,
}

impl Invocation {
    fn body(self, mut more: Value) -> Result<Value> {
        (more["env"], more["working_dir"]) = (json!(self.variables.read()?), json!(self.workdir));
        more["user"] = json!(self.user);
        Ok(more)
    }
}

#[derive(clap::Subcommand)]
pub enum Service {
    /// Start a service, or replace it
    Set {
        #[command(flatten)]
        named: Named,
        /// A script for `sh -c`. The service start_cmd has the template's by default
        command: Option<String>,
        /// [default: on_failure]
        #[arg(long, value_parser = ["always", "on_failure", "never"])]
        restart: Option<String>,
        /// Hold off the idle pause while it runs
        #[arg(long)]
        keep_awake: bool,
        #[command(flatten)]
        invocation: Invocation,
    },
    /// List a sandbox's services, without waking it
    List { sandbox: String },
    /// Print a service's latest output, without waking its sandbox
    Logs {
        #[command(flatten)]
        named: Named,
        /// Go on printing
        #[arg(short, long)]
        follow: bool,
    },
    /// Stop a service, and forget it
    Delete(Named),
}

pub async fn service(Args { command, output }: Args<Service>) -> Result<()> {
    let gateway = &output.gateway;
    let call = match command {
        Service::Set { named, command, restart, keep_awake, invocation } => {
            let body = json!({"command": command, "restart": restart, "keep_awake": keep_awake});
            Call::new(Method::PUT, named.path(gateway, "services").await, SERVICE)
                .with(invocation.body(body)?)
        }
        Service::List { sandbox } => {
            Call::new(Method::GET, route(gateway, &sandbox).await + "/services", SERVICE)
        }
        Service::Delete(named) => {
            Call::new(Method::DELETE, named.path(gateway, "services").await, "")
        }
        Service::Logs { named, follow } => {
            let path = format!("{}/logs?follow={follow}", named.path(gateway, "services").await);
            let (mut log, mut stdout) =
                (gateway.call(Method::GET, &path, None).await?, std::io::stdout());
            while let Some(chunk) = log.chunk().await? {
                stdout.write_all(&chunk).and_then(|()| stdout.flush())?;
            }
            return Ok(());
        }
    };
    output.show(call).await
}

#[derive(clap::Subcommand)]
pub enum Schedule {
    /// Run a command at the times of a cron line
    Set {
        #[command(flatten)]
        named: Named,
        /// Such as '0 3 * * *'
        cron: String,
        /// A script for `sh -c`
        command: String,
        /// [default: UTC]
        #[arg(long, value_name = "ZONE")]
        timezone: Option<String>,
        /// [default: 3600]
        #[arg(long, value_name = "SECONDS")]
        timeout: Option<f64>,
        #[command(flatten)]
        invocation: Invocation,
    },
    /// List a sandbox's schedules
    List { sandbox: String },
    /// Show a schedule's last runs
    Runs(Named),
    /// Delete a schedule
    Delete(Named),
}

impl Schedule {
    pub async fn call(self, gateway: &client::Args) -> Result<Call> {
        Ok(match self {
            Self::Set { named, cron, command, timezone, timeout, invocation } => {
                let body = json!({"cron": cron, "command": command, "timezone": timezone, "timeout_s": timeout});
                Call::new(Method::PUT, named.path(gateway, "schedules").await, SCHEDULE)
                    .with(invocation.body(body)?)
            }
            Self::List { sandbox } => {
                Call::new(Method::GET, route(gateway, &sandbox).await + "/schedules", SCHEDULE)
            }
            Self::Runs(named) => {
                let columns = "due_at finished_at exit_code error stdout stderr";
                Call::new(Method::GET, named.path(gateway, "schedules").await, columns)
                    .listing("runs")
            }
            Self::Delete(named) => {
                Call::new(Method::DELETE, named.path(gateway, "schedules").await, "")
            }
        })
    }
}
