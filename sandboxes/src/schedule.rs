//! When each sandbox and workspace next needs attention, so that no timer has to visit them all.
//!
//! A deadline may be early. Whoever is woken by one works out the true time, and sets that.

use dashmap::DashSet;
use simmer_common::Deadlines;
use tokio::time::Instant;

#[derive(Default)]
pub struct Schedule {
    pub timers: Deadlines<String>,
    pub uploads: Deadlines<String>,
    /// Each key is a team's id and a workspace's name.
    pub workspaces: Deadlines<(String, String)>,
    /// The sandboxes that have a machine, and so hold memory.
    pub resident: DashSet<String>,
}

impl Schedule {
    /// Call this after any change that can bring a sandbox's deadlines forward.
    pub fn review(&self, id: &String) {
        self.timers.set(id, Instant::now());
        self.uploads.set(id, Instant::now());
    }

    pub fn forget(&self, id: &String) {
        self.timers.remove(id);
        self.uploads.remove(id);
        self.resident.remove(id);
    }
}
