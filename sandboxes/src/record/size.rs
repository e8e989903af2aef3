//! The size that an owner has asked for, where that is not the template's.

use serde::{Deserialize, Serialize};
use simmer_common::Result;
use simmer_runtime::Resources;
use simmer_snapshotter::Settings;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Size {
    pub vcpu: Option<u32>,
    pub memory_mib: Option<u32>,
    pub disk_mib: Option<u32>,
}

impl Size {
    /// It has the same ranges as a template's.
    pub fn check(self) -> Result<Self> {
        let Self { vcpu, memory_mib, disk_mib } = self;
        Settings { vcpu, memory_mib, disk_mib, ..Settings::default() }.check()?;
        Ok(self)
    }

    pub(crate) fn or(self, earlier: Self) -> Self {
        Self {
            vcpu: self.vcpu.or(earlier.vcpu),
            memory_mib: self.memory_mib.or(earlier.memory_mib),
            disk_mib: self.disk_mib.or(earlier.disk_mib),
        }
    }

    /// Gives the size of a new sandbox.
    pub(crate) fn over(self, usual: Resources) -> Resources {
        Resources {
            vcpu: self.vcpu.unwrap_or(usual.vcpu),
            memory_mib: self.memory_mib.unwrap_or(usual.memory_mib),
            disk_mib: self.disk_mib.unwrap_or(usual.disk_mib),
            ..usual
        }
    }

    /// This is `over` for a sandbox that has a disk, which never shrinks.
    pub(crate) fn over_disk(self, usual: Resources, disk_mib: u32) -> Resources {
        let wanted = self.over(usual);
        Resources { disk_mib: wanted.disk_mib.max(disk_mib), ..wanted }
    }
}
