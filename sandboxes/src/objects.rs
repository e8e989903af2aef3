//! Object storage, which a host need not have.

use std::path::PathBuf;
use std::sync::Arc;

use simmer_common::{Error, Result, Tasks};
use simmer_runtime::{Backend, Scratch};
use simmer_snapshotter::{Blob, Storage};

pub struct Objects {
    pub storage: Option<Arc<Storage>>,
    pub backend: Arc<dyn Backend>,
    pub tasks: Tasks,
}

impl Objects {
    pub fn required(&self) -> Result<&Arc<Storage>> {
        let missing =
            || Error::Unavailable("its files are in object storage: start with --storage".into());
        self.storage.as_ref().ok_or_else(missing)
    }

    /// Uploads files that never change. Gives `None` if there is no object storage.
    pub async fn keep(
        &self,
        scope: &str,
        files: Vec<(&'static str, PathBuf)>,
    ) -> Result<Option<Blob>> {
        let Some(storage) = &self.storage else { return Ok(None) };
        Ok(Some(storage.upload(scope, files, None).await?.blob))
    }

    /// Gives a new folder with the upload's files.
    pub async fn download(&self, blob: &Blob) -> Result<Scratch> {
        let draft = self.backend.scratch();
        self.required()?.download(blob, &draft).await?;
        Ok(draft)
    }

    /// Deletes a scope's objects in the background. What this misses is collected later.
    pub fn discard(&self, scope: String, after: impl Future<Output: Send> + Send + 'static) {
        let Some(storage) = self.storage.clone() else { return };
        self.tasks.spawn(async move {
            let _held = after.await;
            if let Err(error) = storage.remove(&scope).await {
                tracing::warn!(
                    scope,
                    error = format!("{error:#}"),
                    "cannot delete from storage yet"
                );
            }
        });
    }
}
