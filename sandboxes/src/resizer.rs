//! Changing a sandbox's CPUs, memory and disk.

use std::sync::Arc;

use serde_json::json;
use simmer_common::{Error, Result};
use simmer_pool::{Amount, Owner};

use crate::launcher::Launcher;
use crate::quotas::QuotaKeeper;
use crate::record::{EventKind, Record, Size};
use crate::registry::Registry;
use crate::sandbox::{LifecycleGuard, Sandbox};
use crate::state::Stage;

pub struct Resizer {
    pub(crate) registry: Arc<Registry>,
    pub(crate) launcher: Arc<Launcher>,
    pub(crate) quotas: Arc<QuotaKeeper>,
}

impl Resizer {
    /// It ends no process. What the backend cannot change at once waits for a start from files.
    pub async fn resize(
        self: &Arc<Self>,
        owner: &Owner,
        sandbox: &Arc<Sandbox>,
        size: Size,
    ) -> Result<()> {
        if sandbox.read(|record| size.or(record.size) == record.size) {
            return Ok(());
        }
        self.launcher.check_size(size)?;
        let (this, owner) = (self.clone(), owner.clone());
        let resize = move |sandbox: Arc<Sandbox>, mut lifecycle: LifecycleGuard| async move {
            let record = sandbox.record();
            let (size, now) = (size.or(record.size), record.template.resources);
            if size.disk_mib.is_some_and(|wanted| wanted < now.disk_mib)
                && size.disk_mib != record.size.disk_mib
            {
                return Err(Error::Invalid(format!(
                    "disk_mib: a disk only grows, and this has {} MiB",
                    now.disk_mib
                )));
            }
            let wanted = size.over_disk(now, now.disk_mib);
            let _reserved = this
                .quotas
                .reserve(&owner, Amount::of_growth(&record.resources(), &wanted))
                .await?;
            let ticket = lifecycle.admit_resized(&wanted).await?;
            let data = json!({"vcpu": wanted.vcpu, "memory_mib": wanted.memory_mib, "disk_mib": wanted.disk_mib});
            let event =
                (wanted != record.resources()).then(|| record.event(EventKind::Resized, data));
            let ask = |record: &mut Record| {
                record.size = size;
                record.events.extend(event.clone());
            };
            sandbox.save(ask).await?;
            this.registry.recount(&sandbox);
            if lifecycle.stage() == Stage::Stopped && !this.launcher.has_saved_memory(&sandbox.id) {
                return this.launcher.catch_up(&sandbox).await;
            }
            lifecycle.resize(ticket).await
        };
        sandbox.transition(resize).await
    }
}
