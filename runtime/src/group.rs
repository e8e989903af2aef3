//! All of a sandbox's processes, to be frozen, measured and killed as one.

use std::io;
use std::time::Duration;

use anyhow::Result;

use crate::cgroup::Cgroup;
use crate::rootless::tree::Tree;

#[derive(Debug, Clone)]
pub enum Group {
    Cgroup(Cgroup),
    /// This is for a gateway that has no root.
    Tree(Tree),
}

impl Group {
    pub fn cgroup(&self) -> Option<&Cgroup> {
        match self {
            Self::Cgroup(cgroup) => Some(cgroup),
            Self::Tree(_) => None,
        }
    }

    /// Only a cgroup can be given its share of the CPU back, so only one ever yields it.
    pub fn set_background(&self, background: bool) -> Result<()> {
        self.cgroup().map_or(Ok(()), |cgroup| cgroup.set_background(background))
    }

    pub fn set_frozen(&self, frozen: bool) -> Result<()> {
        match self {
            Self::Cgroup(cgroup) => cgroup.set_frozen(frozen),
            Self::Tree(tree) => tree.set_frozen(frozen),
        }
    }

    pub fn is_frozen(&self) -> bool {
        match self {
            Self::Cgroup(cgroup) => cgroup.is_frozen(),
            Self::Tree(tree) => tree.is_frozen(),
        }
    }

    pub fn holds(&self, pid: i32) -> bool {
        match self {
            Self::Cgroup(cgroup) => cgroup.holds(pid),
            Self::Tree(tree) => tree.holds(pid),
        }
    }

    pub fn memory(&self) -> Option<(u64, u64)> {
        match self {
            Self::Cgroup(cgroup) => cgroup.memory(),
            Self::Tree(tree) => tree.memory(),
        }
    }

    pub fn cpu_time(&self) -> Duration {
        match self {
            Self::Cgroup(cgroup) => cgroup.cpu_time(),
            Self::Tree(tree) => tree.cpu_time(),
        }
    }

    pub fn kill(&self) {
        match self {
            Self::Cgroup(cgroup) => cgroup.kill(),
            Self::Tree(tree) => tree.kill(),
        }
    }

    /// Fails with `ResourceBusy` while a process remains.
    pub fn remove(&self) -> io::Result<()> {
        match self {
            Self::Cgroup(cgroup) => cgroup.remove(),
            Self::Tree(tree) => tree.remove(),
        }
    }
}
