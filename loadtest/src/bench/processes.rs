//! What `/proc` says about single processes. Sizes are in bytes.

use std::collections::{BTreeSet, HashMap};
use std::fs;

use anyhow::Context;

use super::host;

struct Stat {
    parent: u32,
    cpu_ticks: u64,
}

/// `roots` and all their descendants.
pub fn trees(roots: impl IntoIterator<Item = u32>) -> anyhow::Result<BTreeSet<u32>> {
    let mut children = HashMap::<u32, Vec<u32>>::new();
    for entry in fs::read_dir("/proc")? {
        if let Ok(pid) = entry?.file_name().to_string_lossy().parse()
            && let Some(stat) = stat(pid)
        {
            children.entry(stat.parent).or_default().push(pid);
        }
    }
    let (mut found, mut pending) = (BTreeSet::new(), Vec::from_iter(roots));
    while let Some(pid) = pending.pop() {
        found.insert(pid);
        pending.extend(children.remove(&pid).unwrap_or_default());
    }
    Ok(found)
}

/// `None` if the process has ended.
pub fn pss(pid: u32) -> Option<f64> {
    host::bytes(&fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).ok()?, "Pss")
}

pub fn total_pss(pids: &BTreeSet<u32>) -> f64 {
    pids.iter().copied().filter_map(pss).fold(0.0, |total, pss| total + pss)
}

/// CPU time of all their threads, without that of their children.
pub fn cpu_seconds(pids: impl IntoIterator<Item = u32>) -> f64 {
    host::seconds(pids.into_iter().filter_map(stat).map(|stat| stat.cpu_ticks).sum())
}

/// The resident size of a process, from a starting point on.
pub struct RssWatch {
    pid: u32,
    pub before: f64,
}

impl RssWatch {
    pub fn start(pid: u32) -> anyhow::Result<Self> {
        // Resets the kernel's high-water mark, which misses no peak as sampling would.
        fs::write(format!("/proc/{pid}/clear_refs"), "5").context("cannot reset the peak RSS")?;
        Ok(Self { pid, before: status(pid, "VmRSS")? })
    }

    pub fn peak(&self) -> anyhow::Result<f64> {
        Ok(status(self.pid, "VmHWM")?.max(self.before))
    }
}

fn status(pid: u32, name: &str) -> anyhow::Result<f64> {
    let text = fs::read_to_string(format!("/proc/{pid}/status"))?;
    host::bytes(&text, name).with_context(|| format!("process {pid} has ended"))
}

fn stat(pid: u32) -> Option<Stat> {
    let text = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let text = String::from_utf8_lossy(&text);
    // The name before it may itself hold spaces and brackets.
    let fields: Vec<_> = text.rsplit_once(") ")?.1.split(' ').collect();
    let number = |index: usize| fields.get(index)?.parse::<u64>().ok();
    Some(Stat { parent: number(1)? as u32, cpu_ticks: number(11)? + number(12)? })
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_child_counts_until_it_ends() {
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let (ours, theirs) = (trees([std::process::id()]).unwrap(), trees([child.id()]).unwrap());
        assert!(ours.contains(&child.id()));
        assert_eq!(theirs, BTreeSet::from([child.id()]));
        assert!(total_pss(&theirs) > 0.0);
        child.wait().unwrap();
        assert_eq!(pss(child.id()), None);
    }
}
