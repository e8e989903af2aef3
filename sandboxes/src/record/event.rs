//! The kinds of event, whose names are part of the API.

use serde_json::{Value, json};
use simmer_common::new_id;
use simmer_snapshotter::shown_name;
use simmer_store::Event;

use super::sandbox::Record;
use crate::clock::unix_ms;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum EventKind {
    Created,
    Paused,
    Resumed,
    Upgraded,
    UpgradeFailed,
    Resized,
    Snapshotted,
    OutOfMemory,
    ServiceExited,
    Recovered,
    Deleted,
}

impl EventKind {
    /// They are in the order of the variants.
    pub const NAMES: [&str; 11] = [
        "sandbox.created",
        "sandbox.paused",
        "sandbox.resumed",
        "sandbox.upgraded",
        "sandbox.upgrade_failed",
        "sandbox.resized",
        "sandbox.snapshotted",
        "sandbox.out_of_memory",
        "service.exited",
        "sandbox.recovered",
        "sandbox.deleted",
    ];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}

impl Record {
    pub(crate) fn event(&self, kind: EventKind, mut data: Value) -> Event {
        // Those who bill by the timeout hear of a sandbox when it may have gone.
        if self.timers.expiry.is_some() {
            let template = &self.template;
            data["sandbox"] = json!({
                "template": shown_name(&template.key), "version": template.version, "metadata": self.metadata,
                "vcpu": template.resources.vcpu, "memory_mib": template.resources.memory_mib,
                "started_ms": self.woke_ms.unwrap_or(self.created_us / 1000),
            });
        }
        Event {
            id: new_id(),
            at_ms: unix_ms() as i64,
            team_id: self.team_id.clone(),
            kind: kind.name().into(),
            sandbox_id: self.id.clone(),
            tenant: self.tenant.clone(),
            data,
        }
    }

    /// It is stored with the record's next write.
    pub(crate) fn add_event(&mut self, kind: EventKind, data: Value) {
        self.events.push(self.event(kind, data));
    }
}
