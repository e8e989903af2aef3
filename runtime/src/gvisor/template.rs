//! A template's snapshot, and the sandboxes that are restored from it.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use tokio::sync::RwLock;

use super::Gvisor;
use crate::template_snapshot::{self, in_new_sandbox};
use crate::{Image, Machine, Prepared, Sandboxes, Spawn, blocking, disk};

pub struct Template {
    backend: Gvisor,
    image: Image,
    snapshot: PathBuf,
    /// Counts how often the snapshot has been taken anew. It is held while that is read.
    retakes: RwLock<u64>,
}

impl Template {
    pub async fn prepare(backend: &Gvisor, image: &Image) -> Result<Self> {
        let snapshot = template_snapshot::folder(image, "gvisor", ());
        let template =
            Self { backend: backend.clone(), image: image.clone(), snapshot, retakes: 0.into() };
        let Gvisor { host, tools } = backend;
        if !template_snapshot::is_current(host, &template.snapshot, &tools.fingerprint).await {
            template.take_snapshot().await?;
        }
        Ok(template)
    }

    async fn take_snapshot(&self) -> Result<()> {
        let Self { backend, image, .. } = self;
        tracing::info!(template = image.name, "booting the template to snapshot it");
        let (host, draft, target) = (&backend.host, backend.scratch(), self.snapshot.clone());
        fs::create_dir(&*draft)?;
        let to = &*draft;
        let take = async |id: String| {
            template_snapshot::take(host, &backend.boot_blank(&id, image).await?, image, to).await
        };
        in_new_sandbox(host, take).await?;
        blocking(move || template_snapshot::install(&draft, &target)).await
    }

    pub async fn try_restore(&self) -> Result<()> {
        let how = Spawn::new(crate::Lifetime::Lasting, false);
        self.spawn(&uuid::Uuid::new_v4().to_string(), how).await?.destroy().await
    }
}

#[async_trait]
impl Prepared for Template {
    async fn spawn(&self, id: &str, how: Spawn) -> Result<Arc<dyn Machine>> {
        let clone = async || {
            let retakes = self.retakes.read().await;
            let Self { backend, image, snapshot, .. } = self;
            (backend.clone_template(id, image, how.background, snapshot).await, *retakes)
        };
        // gVisor refuses a snapshot once a file that it has open has changed.
        let seen = match clone().await {
            (Err(error), seen) if self.image.can_change() && !disk::is_full(&error) => seen,
            (cloned, _) => return Ok(Arc::new(cloned?)),
        };
        let mut retakes = self.retakes.write().await;
        if *retakes == seen {
            self.take_snapshot().await?;
            *retakes += 1;
        }
        drop(retakes);
        Ok(Arc::new(clone().await.0?))
    }
}
