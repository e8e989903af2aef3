//! Where the suite runs: the backend, the scratch space and how long to wait.

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};
use std::{env, fs, process};

pub use super::runner::{skip, skip_part};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Backend {
    Namespace,
    Gvisor,
    Firecracker,
}

impl Backend {
    pub fn name(self) -> &'static str {
        match self {
            Self::Namespace => "namespace",
            Self::Gvisor => "gvisor",
            Self::Firecracker => "firecracker",
        }
    }
}

pub fn backend() -> Backend {
    match env::var("SIMMER_TEST_BACKEND").as_deref() {
        Err(_) | Ok("namespace") => Backend::Namespace,
        Ok("gvisor") => Backend::Gvisor,
        Ok("firecracker") => Backend::Firecracker,
        Ok(other) => panic!("SIMMER_TEST_BACKEND names no backend: {other}"),
    }
}

pub fn emulated() -> bool {
    env::var("SIMMER_TEST_EMULATED").is_ok_and(|value| value == "1")
}

/// How often to repeat something. Under emulation it is `short` unless `SIMMER_TEST_FULL=1`,
/// since the full counts take longer there than all the rest.
pub fn rounds(full: u64, short: u64) -> u64 {
    if !emulated() || env::var("SIMMER_TEST_FULL").is_ok_and(|value| value == "1") {
        return full;
    }
    skip_part(&format!("{} of {full} rounds; SIMMER_TEST_FULL=1 runs them all", full - short));
    short
}

/// How long anything may take before it counts as never.
pub fn patience() -> Duration {
    Duration::from_secs(if emulated() { 400 } else { 40 })
}

/// Whether this is the `wanted` backend. Announces the skip if not.
pub fn only_on(wanted: Backend) -> bool {
    if backend() != wanted {
        skip(&format!("needs the {} backend", wanted.name()));
    }
    backend() == wanted
}

/// Whether this is any backend but `unfit`. Announces the skip if not.
pub fn not_on(unfit: Backend, why: &str) -> bool {
    if backend() == unfit {
        skip(&format!("on {}, {why}", unfit.name()));
    }
    backend() != unfit
}

/// Whether sandboxes have `feature`, which gVisor lacks. Announces the skipped part if not.
pub fn has_linux(feature: &str) -> bool {
    if backend() == Backend::Gvisor {
        skip_part(&format!("gVisor has no {feature}"));
    }
    backend() != Backend::Gvisor
}

/// Polls until `check` is `Ok`. Its last `Err` describes what was seen instead.
pub async fn eventually<T>(what: &str, mut check: impl AsyncFnMut() -> Result<T, String>) -> T {
    let deadline = Instant::now() + patience();
    loop {
        match check().await {
            Ok(value) => return value,
            Err(seen) => assert!(Instant::now() < deadline, "gave up waiting for {what}: {seen}"),
        }
        tokio::time::sleep(Duration::from_millis(if emulated() { 250 } else { 25 })).await;
    }
}

/// This run's folder. Statics are never dropped, so the next run removes it.
pub(super) static RUN_DIR: LazyLock<PathBuf> = LazyLock::new(|| {
    assert!(rustix::process::geteuid().is_root(), "the conformance suite needs root");
    let base = env::var_os("SIMMER_TEST_DIR").map_or("/var/tmp/simmer-test".into(), PathBuf::from);
    fs::create_dir_all(&base).unwrap();
    let base = base.canonicalize().unwrap();
    for entry in fs::read_dir(&base).unwrap().flatten() {
        let name = entry.file_name();
        let Some(pid) = name.to_str().and_then(|name| name.strip_prefix("run-")?.parse().ok())
        else {
            continue;
        };
        if pid == process::id() || !super::host::is_alive(pid) {
            sweep(&entry.path());
        }
    }
    let dir = base.join(format!("run-{}", process::id()));
    fs::create_dir_all(&dir).unwrap();
    dir
});

/// Removes an earlier run, and the sandboxes that it left if it was killed.
fn sweep(run_dir: &Path) {
    let entries = fs::read_dir(run_dir).into_iter().flatten().flatten();
    let mut folders = entries.map(|entry| entry.path().join("data")).filter(|data| data.exists());
    if folders.all(|data| super::command::purge(&data).code == Some(0)) {
        let _ = fs::remove_dir_all(run_dir);
    }
}

/// An empty folder, removed on drop. Its name is short because socket paths grow from it.
pub struct Scratch(PathBuf);

impl Scratch {
    pub fn new() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let path = RUN_DIR.join(NEXT.fetch_add(1, Ordering::Relaxed).to_string());
        fs::create_dir_all(&path).unwrap();
        Self(path)
    }
}

impl Deref for Scratch {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}
