//! Sandboxes that run on gVisor's kernel, restored from their template's snapshot. The agent's
//! `boot` builds the place in which `runsc` runs.

mod checkpoint;
mod sentry;
mod support;
mod template;

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;

use self::sentry::{Sentry, Start};
pub use self::support::{Settings, Tools};
use self::template::Template;
use crate::host::OnHost;
use crate::mounted::{self, Mounted};
use crate::process::InProcess;
use crate::restore::{self, Restorer, Woken};
use crate::saved::{self, MANIFEST, Manifest};
use crate::{Backend, Host, Image, Machine, Phases, Prepared, Sandboxes, Started, blocking};

#[derive(Clone)]
pub(crate) struct Gvisor {
    host: Arc<Host>,
    tools: Arc<Tools>,
}

impl Gvisor {
    pub fn new(host: Arc<Host>, tools: Tools) -> Self {
        Self { host, tools: Arc::new(tools) }
    }

    async fn boot(&self, id: &str, image: &Image) -> Result<Sentry> {
        let (sentry, cgroup) = Sentry::launch(self, id, image, Start::Boot).await?;
        match sentry.boot(cgroup, &image.volumes).await {
            Ok(()) => Ok(sentry),
            Err(error) => Err(sentry.process().abandon(error).await),
        }
    }

    async fn boot_blank(&self, id: &str, image: &Image) -> Result<Sentry> {
        let (host, name, disk_mib) = (self.host.clone(), id.to_owned(), image.resources.disk_mib);
        blocking(move || host.create(&name, disk_mib)).await?;
        self.boot(id, image).await
    }

    /// On failure nothing is left of the sandbox.
    async fn clone_template(
        &self,
        id: &str,
        image: &Image,
        background: bool,
        from: &Path,
    ) -> Result<Sentry> {
        let (host, name, snapshot) = (self.host.clone(), id.to_owned(), from.to_owned());
        let start = async {
            let mut phases = Phases::new(&image.name);
            blocking(move || {
                host.create_folder(&name)?;
                saved::clone_files(&snapshot, &host.dir(&name))
            })
            .await?;
            phases.finish("disk");
            let (sentry, cgroup) =
                Sentry::launch(self, id, image, Start::Restore { background }).await?;
            let restore = async {
                sentry.load(cgroup).await?;
                phases.finish("launch");
                sentry.go_on().await?;
                phases.finish("agent");
                Ok(())
            };
            match restore.await {
                Ok(()) => Ok(sentry),
                Err(error) => Err(sentry.process().abandon(error).await),
            }
        };
        self.host.start_new(id, start).await
    }
}

#[async_trait]
impl Restorer for Gvisor {
    async fn load(&self, id: &str, image: &Image, manifest: Manifest) -> Result<Woken> {
        let dir = self.host.dir(id);
        // Reading the memory to check it also brings it into the page cache.
        let checked = dir.clone();
        let manifest = blocking(move || manifest.check(&checked).map(|()| manifest)).await?;
        let how = Start::Restore { background: false };
        let (sentry, cgroup) = Sentry::launch(self, id, image, how).await?;
        if let Err(error) = sentry.make_durable().await {
            return Err(sentry.process().abandon(error).await);
        }
        if let Err(error) = sentry.load(cgroup).await {
            let error = sentry.process().abandon(error).await;
            blocking(move || manifest.seal(&dir, &[])).await?;
            return Ok(Woken::Rejected(error));
        }
        match sentry.go_on().await {
            Ok(()) => Ok(Woken::Running(Arc::new(sentry))),
            Err(error) => Err(sentry.process().abandon(error).await),
        }
    }

    async fn boot_files(&self, id: &str, image: &Image) -> Result<Arc<dyn Machine>> {
        let sentry = self.boot(id, image).await?;
        match sentry.make_durable().await {
            Ok(()) => Ok(Arc::new(sentry)),
            Err(error) => Err(sentry.process().abandon(error).await),
        }
    }

    async fn try_restore(&self, image: &Image) -> Result<()> {
        Template::prepare(self, image).await?.try_restore().await
    }
}

impl OnHost for Gvisor {
    fn host(&self) -> &Arc<Host> {
        &self.host
    }
}

#[async_trait]
impl Backend for Gvisor {
    fn name(&self) -> &'static str {
        "gvisor"
    }

    fn saves_memory(&self) -> bool {
        true
    }

    fn fingerprint(&self) -> Option<&str> {
        Some(&self.tools.fingerprint)
    }

    fn shares_host_files(&self) -> bool {
        true
    }

    async fn prepare(self: Arc<Self>, image: &Image) -> Result<Arc<dyn Prepared>> {
        Ok(Arc::new(Template::prepare(&self, image).await?))
    }

    async fn start_blank(&self, id: &str, image: &Image) -> Result<Arc<dyn Machine>> {
        Ok(Arc::new(self.host.start_new(id, self.boot_blank(id, image)).await?))
    }

    async fn restore(&self, id: &str, image: &Image) -> Result<Started> {
        restore::start_again(self, id, image).await
    }

    async fn adopt(&self, id: &str) -> Result<Option<Arc<dyn Machine>>> {
        // With a manifest, it has not run since it was saved, and the saved copy will do.
        if self.host.dir(id).join(MANIFEST).exists() {
            return Ok(None);
        }
        let Some(mounted) = Mounted::adopt(&self.host, id) else { return Ok(None) };
        let sentry = Sentry::new(mounted, &self.tools);
        if sentry.is_unsettled() {
            sentry.process().with_frozen(false, sentry.go_on()).await?;
        }
        Ok(Some(Arc::new(sentry)))
    }

    async fn tend(&self) {
        mounted::tend(&self.host).await;
    }
}
