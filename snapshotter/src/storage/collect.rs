//! Deleting whole scopes.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use simmer_protocol::unix_ms;

use super::Storage;

impl Storage {
    /// The names one level below `kind`.
    pub async fn scopes(&self, kind: &str) -> Result<Vec<String>> {
        self.bucket.folders(kind).await
    }

    /// For a scope whose record has been deleted.
    pub async fn remove(self: &Arc<Self>, scope: &str) -> Result<()> {
        let objects = self.bucket.list(scope).await?;
        self.delete(objects.into_iter().map(|(name, _)| name).collect()).await
    }

    /// This is for a scope that has no record. A recent object may be of an upload that will get
    /// one.
    pub async fn remove_if_older(self: &Arc<Self>, scope: &str, age: Duration) -> Result<()> {
        let objects = self.bucket.list(scope).await?;
        if objects.iter().any(|(_, at_ms)| at_ms + age.as_millis() as u64 > unix_ms()) {
            return Ok(());
        }
        self.delete(objects.into_iter().map(|(name, _)| name).collect()).await
    }
}
