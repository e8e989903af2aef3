//! One build, and what its steps have to work with.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use simmer_common::{KeyedLocks, Tasks};
use simmer_egress::Egress;
use simmer_runtime::agent::service::CommandFailed;
use simmer_runtime::{Backend, blocking};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::log::Log;
use super::record::{BuildRecord, BuildStatus, TemplateRecord};
use super::settings::ImageSettings;
use super::temporary::MemoryBudget;
use crate::{Catalog, Settings, Stack};

/// A build as its readers see it, whether it runs or has ended.
pub struct Build {
    pub(crate) record: Mutex<BuildRecord>,
    pub log: Log,
    pub(crate) cancel: CancellationToken,
}

impl Build {
    pub fn view(&self) -> BuildRecord {
        self.record.lock().clone()
    }

    pub fn status(&self) -> BuildStatus {
        self.record.lock().status
    }

    /// Returns once the build has stopped, or had ended anyway.
    pub async fn cancel(&self) {
        self.cancel.cancel();
        self.log.closed().await;
    }
}

/// What all builds share.
pub struct Tools {
    pub backend: Arc<dyn Backend>,
    pub catalog: Arc<Catalog>,
    pub egress: Arc<Egress>,
    pub memory: Arc<dyn MemoryBudget>,
    pub images: ImageSettings,
    pub data_dir: PathBuf,
    pub tasks: Tasks,
    /// Each running build holds one of these.
    pub lanes: Semaphore,
    /// A layer's key is locked while the layer is being made.
    pub making: KeyedLocks,
}

/// What other hosts have built. A key names a recipe, and running that again could give other files under it.
#[async_trait::async_trait]
pub trait Peers: Send + Sync {
    /// Makes sure that this host has a version, whether or not it is current, if any host has made it.
    async fn fetch(&self, _key: &str, _version: &str) -> simmer_common::Result<()> {
        Ok(())
    }

    /// Does the same for a layer. Layers must not be collected meanwhile.
    async fn fetch_layer(&self, _key: &str) -> simmer_common::Result<()> {
        Ok(())
    }
}

pub struct Job {
    pub peers: Arc<dyn Peers>,
    pub tools: Arc<Tools>,
    pub build: Arc<Build>,
    pub template: TemplateRecord,
    /// The template's name in the catalog.
    pub key: String,
    pub is_admin: bool,
    pub used_layers: Mutex<BTreeSet<String>>,
}

impl Job {
    /// Adds a layer with what every sandbox expects.
    pub async fn completed(&self, stack: &Stack, settings: &Settings) -> Result<Stack, Failure> {
        let (catalog, stack) = (self.tools.catalog.clone(), stack.clone());
        let workdir = settings.prestart().context.working_dir;
        blocking(move || catalog.completed(stack, &workdir)).await.or_fail("build_failed")
    }

    /// Notes the layers for the next build.
    pub fn keep_layers(&self, stack: &Stack) {
        let mut used = self.used_layers.lock();
        used.extend(stack.iter().cloned());
        self.build.record.lock().stack = used.iter().cloned().collect();
    }
}

pub struct Failure {
    pub code: &'static str,
    pub detail: String,
}

impl Failure {
    pub fn cancelled() -> Self {
        Self { code: "build_failed", detail: "cancelled".into() }
    }

    pub fn new(code: &'static str, error: impl Into<anyhow::Error>) -> Self {
        let error = error.into();
        match error.downcast_ref() {
            Some(CommandFailed { command: "start_cmd", cause }) => {
                Self { code: "start_cmd_failed", detail: cause.clone() }
            }
            Some(CommandFailed { cause, .. }) => {
                Self { code: "ready_cmd_failed", detail: cause.clone() }
            }
            None => Self { code, detail: format!("{error:#}") },
        }
    }
}

pub trait OrFail<T> {
    fn or_fail(self, code: &'static str) -> Result<T, Failure>;
}

impl<T, E: Into<anyhow::Error>> OrFail<T> for Result<T, E> {
    fn or_fail(self, code: &'static str) -> Result<T, Failure> {
        self.map_err(|error| Failure::new(code, error))
    }
}
