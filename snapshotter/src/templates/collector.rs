//! Keeping builds' contexts for a while, and removing the files that no template needs.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use simmer_runtime::blocking;
use tokio::sync::{Notify, RwLock, RwLockReadGuard};

use super::index::TemplateIndex;
use crate::{Catalog, context};

const EVERY: Duration = Duration::from_secs(30);
/// This is long enough for the members of a replaced pool to have gone.
const SETTLE: Duration = Duration::from_secs(1);
const UNUSED_CONTEXT: Duration = Duration::from_secs(3600);

pub struct Collector {
    catalog: Arc<Catalog>,
    index: Arc<TemplateIndex>,
    /// Whoever adds layers holds this for reading, and a collection holds it for writing.
    layers: RwLock<()>,
    /// When each context's layer was last uploaded.
    contexts: Mutex<HashMap<String, Instant>>,
    wanted: Notify,
}

impl Collector {
    pub fn new(catalog: Arc<Catalog>, index: Arc<TemplateIndex>) -> Arc<Self> {
        let (layers, contexts, wanted) = Default::default();
        Arc::new(Self { catalog, index, layers, contexts, wanted })
    }

    /// No layer is removed while the guard is held.
    pub async fn keep_layers(&self) -> RwLockReadGuard<'_, ()> {
        self.layers.read().await
    }

    pub fn collect_soon(&self) {
        self.wanted.notify_one();
    }

    pub(super) async fn add_context(&self, key: String, archive: File) -> anyhow::Result<()> {
        let (_storing, layers) = (self.keep_layers().await, self.catalog.layers.clone());
        self.contexts.lock().insert(key.clone(), Instant::now());
        blocking(move || context::store(&layers, &key, archive)).await
    }

    /// Start this only once every sandbox and snapshot holds its version.
    pub async fn run(self: Arc<Self>) {
        loop {
            if let Err(error) = self.collect().await {
                tracing::error!(error = format!("{error:#}"), "cannot remove unused templates");
            }
            let _ = tokio::time::timeout(EVERY, self.wanted.notified()).await;
            tokio::time::sleep(SETTLE).await;
        }
    }

    async fn collect(&self) -> anyhow::Result<()> {
        let catalog = self.catalog.clone();
        blocking(move || catalog.collect_versions()).await?;
        let Ok(_alone) = self.layers.try_write() else { return Ok(()) };
        let mut wanted: HashSet<String> = {
            let mut contexts = self.contexts.lock();
            contexts.retain(|_, at| at.elapsed() < UNUSED_CONTEXT);
            contexts.keys().cloned().collect()
        };
        for entry in self.index.all_entries() {
            wanted.extend(entry.record.lock().context_layers());
            wanted.extend(entry.latest().into_iter().flat_map(|build| build.view().stack));
        }
        let catalog = self.catalog.clone();
        blocking(move || catalog.collect_layers(wanted)).await
    }
}
