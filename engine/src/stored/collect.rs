//! Deleting the objects that a crash or an outage has left with no record.

use std::time::Duration;

use anyhow::Result;
use simmer_snapshotter::Storage;
use simmer_store::Document;

use crate::templates::{BuildRecord, VersionRecord};
use crate::{Engine, Record, Snapshot, workspaces};

const FIRST: Duration = Duration::from_secs(600);
const EVERY: Duration = Duration::from_secs(6 * 3600);
/// Far longer than any upload takes to get its record.
pub const GRACE: Duration = Duration::from_secs(86_400);

pub async fn keep_collecting(engine: &Engine) {
    tokio::time::sleep(FIRST).await;
    loop {
        if engine.is_lead()
            && let Err(error) = collect(engine).await
        {
            tracing::error!(error = format!("{error:#}"), "cannot collect unused objects");
        }
        tokio::time::sleep(EVERY).await;
    }
}

async fn collect(engine: &Engine) -> Result<()> {
    let storage = engine.storage()?;
    orphans::<Record>(engine, storage, "sandboxes").await?;
    orphans::<Snapshot>(engine, storage, "snapshots").await?;
    orphans::<workspaces::Record>(engine, storage, "workspaces").await?;
    if engine.cluster.is_none() {
        return Ok(());
    }
    orphans::<BuildRecord>(engine, storage, "builds").await?;
    orphans::<VersionRecord>(engine, storage, "templates").await?;
    // Layers go a round after their last version, so a build that has just reused one is seen.
    let (layers, versions) =
        (storage.scopes("layers").await?, engine.store.all::<VersionRecord>().await?);
    for key in
        layers.iter().filter(|key| !versions.iter().any(|it| it.parcel.layers.contains_key(*key)))
    {
        storage.remove_if_older(&format!("layers/{key}"), GRACE).await?;
    }
    engine.forget_unused_versions(GRACE).await?;
    engine.store.prune_changes().await
}

async fn orphans<D: Document>(
    engine: &Engine,
    storage: &std::sync::Arc<Storage>,
    kind: &str,
) -> Result<()> {
    for id in engine.store.missing::<D>(&storage.scopes(kind).await?).await? {
        storage.remove_if_older(&format!("{kind}/{id}"), GRACE).await?;
    }
    Ok(())
}
