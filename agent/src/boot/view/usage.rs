//! A sandbox's size, and what its cgroups say that it uses.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::time::{ClockId, clock_gettime};
use simmer_protocol::launch::Sandbox;

/// The periods of the three load averages, in seconds.
const LOAD_PERIODS: [f64; 3] = [60.0, 300.0, 900.0];

#[derive(Clone)]
pub struct Usage {
    pub cpus: u32,
    /// It is never shown more CPUs than this.
    pub most_cpus: u32,
    pub total_bytes: u64,
    /// The sandbox's folder in each hierarchy, cgroup v2's first.
    cgroups: Vec<PathBuf>,
    /// A slot's cgroup also counts the sandboxes that it had before this one.
    cpu_before: [u64; 2],
    loads: [f64; 3],
    /// The time and the CPU seconds when `loads` was last brought up to date.
    sampled: (f64, f64),
}

/// All figures are in bytes.
pub struct Memory {
    pub free: u64,
    pub available: u64,
    pub cached: u64,
    pub shared: u64,
    pub anonymous: u64,
    pub active_file: u64,
    pub inactive_file: u64,
}

/// The host's, since processes' start times count from its boot.
pub fn uptime() -> f64 {
    let now = clock_gettime(ClockId::Boottime);
    now.tv_sec as f64 + now.tv_nsec as f64 / 1e9
}

/// The number after the first of `names` that starts a line.
pub fn field(text: &str, names: &[&str]) -> u64 {
    let rows = text.lines().filter_map(|line| line.split_once(' '));
    rows.filter(|(name, _)| names.contains(name)).find_map(|it| it.1.parse().ok()).unwrap_or(0)
}

impl Usage {
    pub fn of(sandbox: &Sandbox) -> Self {
        let files = [&sandbox.cgroup.unified].into_iter().chain(&sandbox.cgroup.legacy);
        let on_host = rustix::thread::sched_getaffinity(None).map_or(1, |cpus| cpus.count());
        Self {
            cpus: sandbox.vcpu.min(on_host),
            most_cpus: on_host.min(32),
            total_bytes: u64::from(sandbox.memory_mib) << 20,
            cgroups: files.filter_map(|file| file.parent()).map(Path::to_owned).collect(),
            cpu_before: [0; 2],
            loads: [0.0; 3],
            sampled: (uptime(), 0.0),
        }
    }

    /// The usage of the sandbox that `pid` is in, if that is another. A zygote's children ask its server.
    pub fn of_other(&self, pid: u32) -> Option<Self> {
        let own = self.cgroups.first()?;
        let listed = fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
        let path = listed.lines().find_map(|line| line.strip_prefix("0::"))?;
        let root = own.parent()?.file_name()?;
        let id = Path::new(path).iter().skip_while(|name| *name != root).nth(1)?;
        let cgroups = self.cgroups.iter().map(|folder| folder.with_file_name(id)).collect();
        let mut other = (!own.ends_with(id)).then(|| Self { cgroups, ..self.clone() })?;
        other.restart();
        Some(other)
    }

    /// Takes up a resize.
    pub fn follow_limits(&mut self) {
        let first = |names| self.read(names).split_whitespace().next()?.parse::<u64>().ok();
        let [quota, bytes] =
            [&["cpu.max", "cpu.cfs_quota_us"], &["memory.max", "memory.limit_in_bytes"]]
                .map(|it| first(it));
        self.cpus = quota.map_or(self.cpus, |us| (us.div_ceil(100_000) as u32).min(self.most_cpus));
        self.total_bytes = bytes.unwrap_or(self.total_bytes);
    }

    pub fn restart(&mut self) {
        self.cpu_before = [0; 2];
        (self.cpu_before, self.loads, self.sampled) = (self.cpu(), [0.0; 3], (uptime(), 0.0));
    }

    /// The first of these files that any hierarchy has.
    fn read(&self, names: &[&str]) -> String {
        let paths = names.iter().flat_map(|name| self.cgroups.iter().map(move |it| it.join(name)));
        paths.flat_map(fs::read_to_string).next().unwrap_or_default()
    }

    pub fn threads(&self) -> u64 {
        self.read(&["pids.current"]).trim().parse().unwrap_or(0)
    }

    pub fn used_bytes(&self) -> u64 {
        let used = self.read(&["memory.current", "memory.usage_in_bytes"]).trim().parse();
        used.unwrap_or(0).min(self.total_bytes)
    }

    pub fn memory(&self) -> Memory {
        let (free, stat) = (self.total_bytes - self.used_bytes(), self.read(&["memory.stat"]));
        let [active_file, inactive_file] =
            ["active_file", "inactive_file"].map(|it| field(&stat, &[it]));
        Memory {
            free,
            available: (free + active_file + inactive_file).min(self.total_bytes),
            cached: field(&stat, &["file", "cache"]).min(self.total_bytes - free),
            shared: field(&stat, &["shmem"]),
            anonymous: field(&stat, &["anon", "rss"]),
            active_file,
            inactive_file,
        }
    }

    /// Microseconds in user mode and in the kernel.
    pub fn cpu(&self) -> [u64; 2] {
        let stat = self.read(&["cpu.stat"]);
        let since = |name, before| field(&stat, &[name]).saturating_sub(before);
        [since("user_usec", self.cpu_before[0]), since("system_usec", self.cpu_before[1])]
    }

    /// Averages of the CPUs in use. They move only when somebody asks, so an idle sandbox costs nothing.
    pub fn loads(&mut self) -> [f64; 3] {
        let now = (uptime(), self.cpu().iter().sum::<u64>() as f64 / 1e6);
        let before = std::mem::replace(&mut self.sampled, now);
        let elapsed = (now.0 - before.0).max(1e-6);
        let busy = (now.1 - before.1).max(0.0) / elapsed;
        for (load, period) in self.loads.iter_mut().zip(LOAD_PERIODS) {
            *load += (busy - *load) * (1.0 - (-elapsed / period).exp());
        }
        self.loads
    }
}
