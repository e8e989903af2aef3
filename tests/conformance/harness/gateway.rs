//! A gateway that cleans up after itself.

use std::fs::{self, File};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::{mem, thread};

use rustix::process::Signal;
use serde_json::{Value, json};
use toml::Table;

use super::command::{purge, simmer_at};
use super::{
    Api, Namespace, Sandbox, Scratch, Seed, backend, eventually, host, ordinary, seed, simmer,
    simmer_as_owner_of,
};

const ADMIN_KEY: &str = "conformance-admin-key-0123456789abcdef";

/// How to start a gateway. By default: the template `test`, a pool of one, no idle pausing.
#[derive(Default)]
pub struct Builder {
    settings: Table,
    flags: Vec<String>,
    env: Vec<(String, String)>,
    data: Option<PathBuf>,
    client: Option<reqwest::Client>,
    generated_key: bool,
    without_root: bool,
    seed: Seed,
    namespace: Option<Namespace>,
    binary: Option<PathBuf>,
}

impl Builder {
    /// A gateway of an ordinary user's, which has only the template `host`.
    pub fn without_root() -> Self {
        Self { without_root: true, ..Self::default() }
    }

    /// Lays TOML over the settings so far, key by key.
    pub fn config(mut self, toml: &str) -> Self {
        merge(&mut self.settings, toml.parse().unwrap());
        self
    }

    /// Keeps no sandbox warm, which saves starting those that the test would not use.
    pub fn no_pool(self) -> Self {
        self.config("templates.test = { min = 0, max = 0 }")
    }

    pub fn flags(mut self, flags: &[&str]) -> Self {
        self.flags.extend(flags.iter().map(|flag| flag.to_string()));
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Uses this data folder, new or not. Dropping the gateway purges it but does not remove it.
    pub fn data_dir(mut self, data: &Path) -> Self {
        self.data = Some(data.into());
        self
    }

    pub fn client(mut self, client: reqwest::Client) -> Self {
        self.client = Some(client);
        self
    }

    /// Lets the gateway make up its first key.
    pub fn generated_key(mut self) -> Self {
        self.generated_key = true;
        self
    }

    pub fn seed(mut self, seed: Seed) -> Self {
        self.seed = seed;
        self
    }

    /// Runs in this network namespace, and listens at this address there.
    pub fn inside(mut self, namespace: Namespace, listen: &str) -> Self {
        self.namespace = Some(namespace);
        self.flags(&["--listen", listen])
    }

    /// Prepares the folders and starts nothing.
    pub fn stopped(mut self) -> Gateway {
        let home = Scratch::new();
        let data = self.data.take().unwrap_or_else(|| home.join("data"));
        if self.without_root {
            ordinary::give(&[&home, &data])
        } else {
            self.seed.plant(&data)
        }
        let api = Api::new(self.client.take(), ADMIN_KEY);
        let mut gateway = Gateway { api, data, home: Some(home), plan: self, process: None };
        gateway.configure("");
        gateway
    }

    /// Starts the gateway and waits until its pools are full.
    pub async fn start(self) -> Gateway {
        let mut gateway = self.stopped();
        gateway.restart().await;
        gateway
    }
}

fn merge(base: &mut Table, over: Table) {
    for (key, value) in over {
        match (base.get_mut(&key), value) {
            (Some(toml::Value::Table(base)), toml::Value::Table(over)) => merge(base, over),
            (_, value) => drop(base.insert(key, value)),
        }
    }
}

/// A gateway with a data folder of its own. Derefs to an [`Api`] that holds the admin key.
///
/// Dropping it kills it and purges its sandboxes. If the test is failing, it prints the log first.
pub struct Gateway {
    api: Api,
    data: PathBuf,
    home: Option<Scratch>,
    plan: Builder,
    process: Option<Child>,
}

impl Gateway {
    pub fn builder() -> Builder {
        Builder::default().config(seed::SETTINGS)
    }

    pub async fn start() -> Self {
        Self::builder().start().await
    }

    /// A gateway with no pool, and its one sandbox.
    pub async fn with_sandbox() -> (Self, Sandbox) {
        let gateway = Self::builder().no_pool().start().await;
        let sandbox = gateway.create(json!({})).await;
        (gateway, sandbox)
    }

    pub fn data(&self) -> &Path {
        &self.data
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().expect("the gateway is stopped").id()
    }

    fn file(&self, name: &str) -> PathBuf {
        self.home.as_ref().expect("only drop takes the folder").join(name)
    }

    pub fn config_file(&self) -> PathBuf {
        self.file("simmer.toml")
    }

    /// Lays TOML over the settings, for the next start.
    pub fn configure(&mut self, toml: &str) {
        merge(&mut self.plan.settings, toml.parse().unwrap());
        fs::write(self.config_file(), self.plan.settings.to_string()).unwrap();
    }

    /// Replaces the flags, for the next start.
    pub fn set_flags(&mut self, flags: &[&str]) {
        self.plan.flags = flags.iter().map(|flag| flag.to_string()).collect();
    }

    /// For the next start. `None` is the binary under test.
    pub fn set_binary(&mut self, binary: Option<PathBuf>) {
        self.plan.binary = binary;
    }

    /// Everything logged so far, across restarts.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.file("log")).unwrap_or_default()).into()
    }

    /// A client command that is pointed at this gateway.
    pub fn cli(&self) -> Command {
        let mut command = simmer();
        command.env("SIMMER_URL", self.url()).env("SIMMER_API_KEY", self.key());
        command.env("SIMMER_DATA_DIR", &self.data);
        command
    }

    fn spawn(&mut self) {
        assert!(self.process.is_none(), "the gateway is still running");
        let _ = fs::remove_file(self.data.join("url"));
        let log = File::options().create(true).append(true).open(self.file("log")).unwrap();
        let _visit = self.plan.namespace.as_ref().map(Namespace::enter);
        let mut serve =
            self.plan.binary.as_deref().map_or_else(|| simmer_as_owner_of(&self.data), simmer_at);
        serve.arg("serve");
        if !self.plan.flags.iter().any(|flag| flag == "--listen") {
            serve.args(["--listen", "127.0.0.1:0"]);
        }
        if !self.plan.flags.iter().any(|flag| flag == "--backend") {
            serve.args(["--backend", backend().name()]);
        }
        serve.arg("--data-dir").arg(&self.data).arg("--config").arg(self.config_file());
        if !self.plan.generated_key {
            serve.env("SIMMER_API_KEY", ADMIN_KEY);
        }
        serve.args(&self.plan.flags).envs(self.plan.env.iter().cloned());
        self.process = Some(serve.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap());
    }

    /// Starts a stopped gateway and waits only until it listens.
    pub async fn listen(&mut self) {
        self.spawn();
        let url = eventually("the gateway to listen", async || {
            if let Some(status) = self.ended() {
                panic!("the gateway ended at start: {status}");
            }
            let url = fs::read_to_string(self.data.join("url")).unwrap_or_default();
            if url.is_empty() { Err("no url file".into()) } else { Ok(url) }
        })
        .await;
        self.api.point_at(url.trim().trim_end_matches('/'));
        if self.plan.generated_key {
            let key = fs::read_to_string(self.data.join("admin.key")).expect("a generated key");
            self.api = self.api.with_key(key.trim());
        }
    }

    /// Starts a stopped gateway and waits until it is ready. Existing handles follow it.
    pub async fn restart(&mut self) {
        self.listen().await;
        eventually("the gateway to be ready", async || {
            let reply = self.get("/ready").await;
            if reply.status == 200 { Ok(()) } else { Err(self.get("/pools").await.to_string()) }
        })
        .await;
    }

    /// Starts a stopped gateway that must refuse to run, and returns what it said.
    pub async fn refusal(&mut self) -> String {
        let earlier = self.log().len();
        self.spawn();
        let status = self.exit().await;
        assert!(!matches!(status.code(), None | Some(0 | 101)), "expected a refusal: {status}");
        self.log().split_off(earlier)
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill();
            let _ = process.wait();
        }
    }

    /// Sends SIGTERM and requires a clean exit.
    pub async fn terminate(&mut self) {
        host::signal(self.pid(), Signal::TERM);
        let status = self.exit().await;
        assert!(status.success(), "the gateway shut down with {status}");
    }

    /// Waits for the process to end.
    pub async fn exit(&mut self) -> ExitStatus {
        eventually("the gateway to exit", async || self.ended().ok_or("it runs".into())).await
    }

    fn ended(&mut self) -> Option<ExitStatus> {
        let status = self.process.as_mut()?.try_wait().unwrap()?;
        self.process = None;
        Some(status)
    }

    /// The names under `sandboxes/`, pool members included.
    pub fn sandbox_folders(&self) -> Vec<String> {
        host::names(&self.data.join("sandboxes"))
    }

    /// The names under `residents/`: one for each slot, and one for each group of slots.
    pub fn resident_folders(&self) -> Vec<String> {
        host::names(&self.data.join("residents"))
    }

    /// The gateway's launchers and zygotes that run this program.
    pub fn residents(&self, program: &str) -> Vec<u32> {
        let all = host::names(Path::new("/proc")).into_iter().flat_map(|name| name.parse());
        let is_one = |pid: &u32| {
            host::status(*pid, "PPid") == Some(self.pid().to_string())
                && host::proc_file(*pid, "cgroup").contains("/resident-")
                && host::proc_file(*pid, "cmdline").starts_with(program)
                && host::proc_file(*pid, "comm") != "simmer-view\n"
        };
        all.filter(is_one).collect()
    }

    /// The host process that holds a sandbox: its init, or its VMM.
    pub fn machine_pid(&self, id: &str) -> u32 {
        let path = self.data.join("sandboxes").join(id).join("machine.json");
        let text = fs::read_to_string(&path).unwrap_or_else(|error| panic!("{path:?}: {error}"));
        let machine: Value = serde_json::from_str(&text).unwrap();
        machine["pid"].as_u64().unwrap_or_else(|| panic!("no pid in {machine}")) as u32
    }
}

impl Deref for Gateway {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.api
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        self.kill();
        let log = self.log();
        let panicked = log.contains("panicked at");
        if thread::panicking() || panicked {
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(40)..].join("\n");
            note!("---- the gateway's log ends ----\n{tail}");
        }
        let purged = purge(&self.data);
        if purged.code != Some(0) {
            // Its records are the only way to find what is left.
            mem::forget(self.home.take());
            note!("keeping {:?}: {purged}", self.data);
        }
        if !thread::panicking() {
            assert!(!panicked, "the gateway panicked");
            purged.success();
        }
    }
}
