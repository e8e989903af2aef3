//! Encrypting the `env_vars` that an earlier release stored plain.

use std::sync::Arc;
use std::time::Duration;

use simmer_common::Result;
use simmer_store::Placed;

use crate::record::Record;
use crate::records::Records;
use crate::registry::Registry;
use crate::snapshots::Snapshots;

/// The JSON of a record that has plain variables contains this.
const PLAIN: &str = r#""env_vars":{""#;
const AGAIN_AFTER: Duration = Duration::from_secs(5);

/// Returns how many records it has changed.
async fn seal_some(records: &Records, registry: &Registry, snapshots: &Snapshots) -> Result<usize> {
    let mut outcomes = Vec::new();
    for sandbox in registry.all() {
        if sandbox.read(|record| record.env_vars.needs_sealing()) {
            outcomes.push(sandbox.save(|_| {}).await);
        }
    }
    for snapshot in snapshots.index.filter(|it| it.env_vars.needs_sealing()) {
        outcomes.push(snapshots.change(&snapshot.team_id, &snapshot.id, |_| {}).await.map(drop));
    }
    // Only PostgreSQL has records that no host owns.
    if records.store.address().is_some() {
        for Placed { document: mut record, .. } in
            records.store.unowned_with::<Record>(PLAIN).await?
        {
            records.seal(&record.team_id, &mut record.env_vars).await?;
            outcomes.push(Ok(records.store.save_unowned(&record).await?));
        }
    }
    let count = outcomes.len();
    outcomes
        .into_iter()
        .filter_map(Result::err)
        .find(|error| !error.is_gone())
        .map_or(Ok(count), Err)
}

pub async fn seal_what_was_stored(
    records: Arc<Records>,
    registry: Arc<Registry>,
    snapshots: Arc<Snapshots>,
) {
    let mut has_changed = false;
    loop {
        if records.ownership.may_seal() {
            match seal_some(&records, &registry, &snapshots).await {
                Ok(0) => break,
                Ok(_) => {
                    has_changed = true;
                    continue;
                }
                Err(error) => tracing::error!(%error, "cannot encrypt stored env_vars yet"),
            }
        }
        tokio::time::sleep(AGAIN_AFTER).await;
    }
    if has_changed {
        match records.store.scrub().await {
            Ok(()) => tracing::info!("encrypted the stored env_vars"),
            Err(error) => tracing::error!(%error, "old env_vars may remain in the database's file"),
        }
    }
}
