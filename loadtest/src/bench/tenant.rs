//! One tenant, moved between states and called in each.

use std::time::Duration;

use anyhow::{Context, ensure};
use reqwest::Method;
use rustix::process::{Pid, Signal, kill_process};
use serde::Deserialize;
use serde_json::json;

use super::Bench;
use super::args::Backend;
use super::gateway::Gateway;
use super::series::Series;
use super::workload::Workload;
use crate::client::{self, Client};
use crate::measurement::Measurement;
use crate::outcome::{Failure, Outcome};
use crate::program::Program;

pub const ACTIVE: &str = "active";
pub const FROM_MEMORY: &str = "resume (memory)";
pub const FROM_DISK: &str = "resume (disk)";
const WRONG_SOURCE: &str = "wrong source";

pub struct Tenant<'a> {
    bench: &'a Bench,
    gateway: &'a Gateway,
    key: String,
}

#[derive(Deserialize)]
struct State {
    sandbox_id: String,
    status: String,
    paused_in: Option<String>,
}

/// Runs a program, and fails if the sandbox came from anywhere but `source`.
pub async fn exec_from(
    client: &Client,
    route: &[&str],
    program: &Program,
    source: &str,
) -> Outcome {
    let activation = client.exec(route, program, None).await?;
    if activation.label() != source {
        return Err(Failure::new(WRONG_SOURCE, format!("{}, not {source}", activation.label())));
    }
    // On `namespace`, only files go to storage.
    let should_keep = activation.woken_from.as_ref().is_some_and(|place| place != "storage");
    if should_keep && activation.memory_preserved == Some(false) {
        return Err(Failure::new(WRONG_SOURCE, "the wake lost the sandbox's memory"));
    }
    Ok(activation.into())
}

impl<'a> Tenant<'a> {
    /// Creates a tenant that has run `first`. It pauses after `idle_pause_s`, or for 0 never.
    pub async fn create(
        bench: &'a Bench,
        gateway: &'a Gateway,
        idle_pause_s: f64,
        first: &Program,
    ) -> anyhow::Result<Self> {
        let key = format!("{:016x}", rand::random::<u64>());
        let put = gateway.client.request(Method::PUT, &["tenants", &key]);
        client::call(put.json(&json!({ "idle_pause_seconds": idle_pause_s }))).await?;
        gateway.client.exec(&["tenants", &key, "exec"], first, None).await?;
        Ok(Self { bench, gateway, key })
    }

    pub async fn exec(&self, program: &Program, source: &str) -> Outcome {
        exec_from(&self.gateway.client, &["tenants", &self.key, "exec"], program, source).await
    }

    pub async fn pid(&self) -> anyhow::Result<u32> {
        self.gateway.sandbox_pid(&self.state().await?.sandbox_id)
    }

    pub async fn is_paused_in(&self, place: &str) -> anyhow::Result<bool> {
        let state = self.state().await?;
        Ok(state.status == "paused" && state.paused_in.as_deref() == Some(place))
    }

    pub async fn paused_in_memory(&self) -> anyhow::Result<()> {
        self.paused_in("memory", "a tenant to pause in memory").await
    }

    /// On the namespace backend only the gateway's `idle_to_disk` does this.
    pub async fn put_on_disk(&self) -> anyhow::Result<()> {
        if self.bench.args.backend != Backend::Namespace {
            let id = self.state().await?.sandbox_id;
            client::call(self.gateway.client.post(&["sandboxes", &id, "pause"])).await?;
        }
        self.paused_in("disk", "a tenant to go to disk").await
    }

    /// Kills the VMM of an active tenant, so that its next exec has to boot.
    pub async fn crash(&self) -> anyhow::Result<()> {
        ensure!(self.state().await?.status == ACTIVE, "the tenant to crash is not running");
        let pid = Pid::from_raw(self.pid().await?.try_into()?).filter(|pid| !pid.is_init());
        kill_process(pid.context("the tenant's record names no VMM")?, Signal::KILL)?;
        let mut wait = self.bench.pace.wait_for("the gateway to notice a dead VMM");
        while self.state().await?.status != "paused" {
            wait.again().await?;
        }
        Ok(())
    }

    pub async fn exec_after_crash(&self, program: &Program) -> Outcome {
        let route = ["tenants", &self.key, "exec"];
        let activation = self.gateway.client.exec(&route, program, None).await?;
        match activation.memory_preserved {
            Some(false) => Ok(activation.into()),
            _ => Err(Failure::new(WRONG_SOURCE, format!("{}, not a boot", activation.label()))),
        }
    }

    async fn paused_in(&self, place: &str, what: &'static str) -> anyhow::Result<()> {
        let mut wait = self.bench.pace.wait_for(what);
        while !self.is_paused_in(place).await? {
            wait.again().await?;
        }
        Ok(())
    }

    async fn state(&self) -> Result<State, Failure> {
        client::json(self.gateway.client.get(&["tenants", &self.key])).await
    }
}

/// Times `echo` on an active tenant and on one paused in memory, in turn.
pub async fn active_and_woken(
    bench: &Bench,
    gateway: &Gateway,
    pairs: u64,
) -> anyhow::Result<[Measurement; 2]> {
    let gap = Duration::from_millis(if bench.args.emulated { 250 } else { 40 });
    let first = Workload::Echo.program(0);
    let active = Tenant::create(bench, gateway, 0.0, &first).await?;
    let sleeper = Tenant::create(bench, gateway, gap.as_secs_f64(), &first).await?;
    gateway.settle(&bench.pace).await?;
    let mut series = [Series::default(), Series::default()];
    for serial in 0..pairs {
        let turns = [(&active, ACTIVE), (&sleeper, FROM_MEMORY)];
        for (series, (tenant, source)) in series.iter_mut().zip(turns) {
            // An idle CPU answers slowly, so both follow the same call and the same silence.
            sleeper.paused_in_memory().await?;
            bench.pace.sleep(gap).await?;
            series.time(tenant.exec(&Workload::Echo.program(serial), source)).await;
        }
    }
    Ok(series.map(Series::finish))
}
