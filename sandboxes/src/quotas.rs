//! Adding up what a team keeps, to hold it to its quotas of memory and disk.

use std::sync::Arc;

use simmer_common::Result;
use simmer_pool::{Amount, Ledger, Owner, Reservation, Slot};

use crate::directory::{Directory, Query};
use crate::snapshot_index::SnapshotIndex;

pub struct QuotaKeeper {
    pub ledger: Arc<Ledger>,
    pub directory: Arc<dyn Directory>,
    pub snapshots: Arc<SnapshotIndex>,
}

impl QuotaKeeper {
    pub fn take_slot(&self, owner: &Owner) -> Result<Slot> {
        self.ledger.take_slot(&owner.team_id, owner.quotas.sandboxes)
    }

    /// Gives `None` if the team has no such quota.
    pub async fn reserve(&self, owner: &Owner, wanted: Amount) -> Result<Option<Reservation>> {
        self.ledger.reserve(owner, wanted, self.held_by(&owner.team_id)).await
    }

    async fn held_by(&self, team_id: &str) -> Result<Amount> {
        let mut held = Amount::default();
        for sandbox in self.directory.sandboxes(team_id, &Query::default()).await? {
            held = held + sandbox.read(|record, _| Amount::of_sandbox(&record.resources()));
        }
        for workspace in self.directory.workspaces(team_id, 0, usize::MAX).await? {
            let versions =
                workspace.record.versions.iter().map(|it| Amount::of_file(it.size_bytes));
            held =
                held + Amount::of_file(u64::from(workspace.record.size_mib) << 20) + versions.sum();
        }
        Ok(held
            + self
                .snapshots
                .list(team_id, None)
                .iter()
                .map(|it| Amount::of_file(it.size_bytes))
                .sum())
    }
}
