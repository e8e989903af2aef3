//! Where sandboxes run, by the kernel's account and not the gateways'.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::harness::{Gateway, eventually, host};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Absent,
    /// By the watchdog. A pause, or a copy for an upload, still counts as running.
    Frozen,
    Running,
}

/// The cgroup of each host.
#[derive(Clone)]
pub struct Places(Vec<PathBuf>);

impl Places {
    pub fn of(hosts: &[Gateway]) -> Self {
        let root = |gateway: &Gateway| {
            let note =
                fs::read(gateway.data().join("cgroups.json")).expect("a note of its cgroups");
            let note: Value = serde_json::from_slice(&note).unwrap();
            PathBuf::from(note["unified"].as_str().expect("a cgroup"))
        };
        Self(hosts.iter().map(root).collect())
    }

    pub fn state(&self, host: usize, id: &str) -> State {
        let cgroup = self.0[host].join(id).join("run");
        let is_told_to_freeze = |cgroup: &Path| read(cgroup, "cgroup.freeze").trim() == "1";
        // Read first: whoever kills a frozen sandbox may thaw it next.
        let is_frozen = is_told_to_freeze(&self.0[host].join(id));
        match read(&cgroup, "cgroup.procs").lines().flat_map(str::parse).any(can_run) {
            false => State::Absent,
            true if is_frozen => State::Frozen,
            true => State::Running,
        }
    }

    pub fn hosts_where(&self, id: &str, state: State) -> Vec<usize> {
        (0..self.0.len()).filter(|host| self.state(*host, id) == state).collect()
    }

    pub async fn becomes(&self, host: usize, id: &str, wanted: State) {
        eventually(&format!("{id} to be {wanted:?} on host {host}"), async || {
            let state = self.state(host, id);
            if state == wanted { Ok(()) } else { Err(format!("{state:?}")) }
        })
        .await
    }
}

fn read(cgroup: &Path, file: &str) -> String {
    fs::read_to_string(cgroup.join(file)).unwrap_or_default()
}

/// A process that was killed stays in its cgroup for a while, but runs none of its own code.
fn can_run(pid: u32) -> bool {
    const SIGKILL: u64 = 1 << 8;
    let is_doomed = ["SigPnd", "ShdPnd"].iter().any(|field| {
        let pending = host::status(pid, field).and_then(|mask| u64::from_str_radix(&mask, 16).ok());
        pending.is_none_or(|mask| mask & SIGKILL != 0)
    });
    const PF_EXITING: u64 = 4;
    let stat = host::proc_file(pid, "stat");
    let flags = stat.rsplit(") ").next().and_then(|fields| fields.split(' ').nth(6)?.parse().ok());
    !is_doomed && flags.is_some_and(|flags: u64| flags & PF_EXITING == 0)
}
