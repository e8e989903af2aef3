//! Deleting the objects that a crash or an outage has left with no record.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use simmer_snapshotter::Storage;
use simmer_store::{Document, Store};

use crate::ownership::Ownership;
use crate::record::{Record, Snapshot, WorkspaceRecord};

const FIRST: Duration = Duration::from_secs(600);
const EVERY: Duration = Duration::from_secs(6 * 3600);
/// This is far longer than any upload takes to get its record.
pub const GRACE: Duration = Duration::from_secs(86_400);

/// Runs a collection now and then, while this host is the lead.
pub async fn keep_collecting<F: Future<Output = Result<()>>>(
    ownership: &dyn Ownership,
    collect: impl Fn() -> F,
) {
    tokio::time::sleep(FIRST).await;
    loop {
        if ownership.is_lead()
            && let Err(error) = collect().await
        {
            tracing::error!(error = format!("{error:#}"), "cannot collect unused objects");
        }
        tokio::time::sleep(EVERY).await;
    }
}

pub(crate) async fn collect(store: &Store, storage: &Arc<Storage>) -> Result<()> {
    remove::<Record>(store, storage, "sandboxes").await?;
    remove::<Snapshot>(store, storage, "snapshots").await?;
    remove::<WorkspaceRecord>(store, storage, "workspaces").await
}

/// Removes the scopes under `kind` that have no record of this type.
pub async fn remove<D: Document>(store: &Store, storage: &Arc<Storage>, kind: &str) -> Result<()> {
    for id in store.missing::<D>(&storage.scopes(kind).await?).await? {
        storage.remove_if_older(&format!("{kind}/{id}"), GRACE).await?;
    }
    Ok(())
}
