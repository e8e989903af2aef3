//! A gateway process that the benchmark owns.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use rustix::process::{Pid, Signal, kill_process};

use super::folder::DataFolder;
use super::pace::{LONGEST_WAIT, Pace};
use super::workload::Workload;
use crate::client::{self, Client};
use crate::outcome::Outcome;

/// This is longer than the gateway's own limit on draining.
const LONGEST_STOP: Duration = Duration::from_secs(90);

/// Dropping it stops the process, and then purges its folder.
pub struct Gateway {
    pub client: Client,
    process: Process,
    pub folder: DataFolder,
}

struct Process {
    child: Child,
    log: PathBuf,
    kept_log: PathBuf,
}

impl Gateway {
    /// Returns once the pool is full. The log is moved to `kept_log` at the end.
    pub async fn start(folder: DataFolder, kept_log: PathBuf, pace: &Pace) -> anyhow::Result<Self> {
        // One for all, since a host that joins a cluster with another replaces it.
        static KEY: LazyLock<String> =
            LazyLock::new(|| format!("bench-{:032x}", rand::random::<u128>()));
        let key = KEY.as_str();
        let log = folder.path().with_extension("log");
        let child = folder
            .command(&["serve", "--listen", "127.0.0.1:0"])?
            .env("SIMMER_API_KEY", key)
            .stdout(Stdio::null())
            .stderr(File::create(&log)?)
            // Ctrl-C must reach only the benchmark, which then stops things in order.
            .process_group(0)
            .spawn()
            .context("cannot start a gateway")?;
        let mut process = Process { child, log, kept_log };

        let mut wait = pace.wait_for("the gateway to listen");
        let url = loop {
            match fs::read_to_string(folder.path().join("url")) {
                Ok(url) if !url.is_empty() => break url,
                _ => process.ensure_alive()?,
            }
            wait.again().await?;
        };
        let client = Client::new(&url, Some(key), LONGEST_WAIT)?;
        let mut wait = pace.wait_for("the gateway to be ready");
        while client::call(client.get(&["ready"])).await.is_err() {
            process.ensure_alive()?;
            ensure_pools_work(&client.pools().await.unwrap_or_default())?;
            wait.again().await?;
        }
        let gateway = Self { client, process, folder };
        gateway.refilled(pace).await?;
        Ok(gateway)
    }

    pub fn pid(&self) -> u32 {
        self.process.child.id()
    }

    /// The agent or the VMM of a sandbox.
    pub fn sandbox_pid(&self, id: &str) -> anyhow::Result<u32> {
        #[derive(serde::Deserialize)]
        struct Machine {
            pid: u32,
        }
        let path = self.folder.path().join("sandboxes").join(id).join("machine.json");
        let text = fs::read(&path).with_context(|| format!("cannot read {path:?}"))?;
        let machine: Machine =
            serde_json::from_slice(&text).with_context(|| format!("{path:?} has no pid"))?;
        Ok(machine.pid)
    }

    /// The value of one series, such as `name{label="value"}`. One that has had no event is 0.
    pub async fn metric(&self, series: &str) -> anyhow::Result<f64> {
        Ok(self.client.metric(series).await?.unwrap_or(0.0))
    }

    /// Waits until the pool is full and nothing is starting.
    pub async fn refilled(&self, pace: &Pace) -> anyhow::Result<()> {
        let mut wait = pace.wait_for("the pool to refill");
        loop {
            let pools = self.client.pools().await?;
            if pools.iter().all(|pool| pool.starting == 0 && pool.ready >= pool.target) {
                return Ok(());
            }
            ensure_pools_work(&pools)?;
            wait.again().await?;
        }
    }

    /// Also waits for teardown, which no route shows.
    pub async fn settle(&self, pace: &Pace) -> anyhow::Result<()> {
        self.refilled(pace).await?;
        pace.quiet(Duration::from_millis(500)).await.map(drop)
    }

    /// An operation that runs a new program in a fresh sandbox.
    pub fn fresh(&self, workload: Workload) -> impl Fn(u64) -> BoxFuture<'static, Outcome> + use<> {
        let client = self.client.clone();
        move |serial| {
            let client = client.clone();
            async move { Ok(client.exec(&["run"], &workload.program(serial), None).await?.into()) }
                .boxed()
        }
    }
}

fn ensure_pools_work(pools: &[client::Pool]) -> anyhow::Result<()> {
    match pools.iter().filter(|pool| pool.ready < pool.target).find_map(|p| p.error.as_ref()) {
        Some(error) => bail!("the pool does not fill: {error}"),
        None => Ok(()),
    }
}

impl Process {
    fn ensure_alive(&mut self) -> anyhow::Result<()> {
        let Some(status) = self.child.try_wait()? else { return Ok(()) };
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        let last = log.lines().last().unwrap_or_default();
        bail!("the gateway ended ({status}), see {:?}: {last}", self.kept_log)
    }

    fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.is_running() {
            let _ = kill_process(Pid::from_child(&self.child), Signal::TERM);
        }
        let start = Instant::now();
        while self.is_running() {
            if start.elapsed() > LONGEST_STOP {
                eprintln!("warning: killing a gateway that did not stop, see {:?}", self.kept_log);
                let _ = self.child.kill();
                let _ = self.child.wait();
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        if let Err(error) = fs::copy(&self.log, &self.kept_log).and(fs::remove_file(&self.log)) {
            eprintln!("warning: cannot keep {:?}: {error}", self.kept_log);
        }
    }
}
