//! Storing builds' contexts, and removing the files that no template needs.

use std::collections::HashSet;
use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use sha2::{Digest, Sha256};
use simmer_runtime::blocking;
use simmer_snapshotter::context;

use crate::{Engine, Error};

const EVERY: Duration = Duration::from_secs(30);
/// Long enough for the members of a replaced pool to have gone.
const SETTLE: Duration = Duration::from_secs(1);
const UNUSED_CONTEXT: Duration = Duration::from_secs(3600);

pub async fn keep_tidy(engine: Arc<Engine>) {
    loop {
        if let Err(error) = engine.collect().await {
            tracing::error!(error = format!("{error:#}"), "cannot remove unused templates");
        }
        let next = async {
            let _ = tokio::time::timeout(EVERY, engine.templates.untidy.notified()).await;
            tokio::time::sleep(SETTLE).await;
        };
        if engine.closing.run_until_cancelled(next).await.is_none() {
            return;
        }
    }
}

impl Engine {
    async fn collect(&self) -> anyhow::Result<()> {
        let catalog = self.catalog.clone();
        blocking(move || catalog.collect_versions()).await?;
        let Ok(_alone) = self.templates.layers_in_flux.try_write() else { return Ok(()) };
        let mut wanted: HashSet<String> = {
            let mut uploads = self.templates.uploads.lock();
            uploads.retain(|_, at| at.elapsed() < UNUSED_CONTEXT);
            uploads.keys().cloned().collect()
        };
        for entry in self.templates.entries.lock().values().flat_map(|own| own.values()) {
            wanted.extend(entry.record.lock().context_layers());
            wanted.extend(entry.latest().into_iter().flat_map(|build| build.view().stack));
        }
        let catalog = self.catalog.clone();
        blocking(move || catalog.collect_layers(wanted)).await
    }

    /// Returns its id, which is `id` if that is given, and else the archive's SHA-256.
    pub async fn store_context<E: From<Error>>(
        self: &Arc<Self>,
        team_id: &str,
        id: Option<String>,
        archive: impl Stream<Item = Result<Bytes, E>>,
    ) -> Result<String, E> {
        let mut file = self.catalog.layers.scratch_file().map_err(Error::from)?;
        let (mut archive, mut hash) = (std::pin::pin!(archive), Sha256::new());
        while let Some(chunk) = archive.next().await.transpose()? {
            hash.update(&chunk);
            file.write_all(&chunk).map_err(|error| Error::from(anyhow::Error::from(error)))?;
        }
        let id = id.unwrap_or_else(|| hex::encode(hash.finalize()));
        let key = context::key(team_id, &id);
        self.finish(|engine| async move {
            let (_storing, layers) =
                (engine.templates.layers_in_flux.read().await, engine.catalog.layers.clone());
            engine.templates.uploads.lock().insert(key.clone(), Instant::now());
            Ok(blocking(move || context::store(&layers, &key, file)).await?)
        })
        .await?;
        Ok(id)
    }
}
