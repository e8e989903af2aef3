//! Sandboxes that are Firecracker microVMs, restored from their template's snapshot.

mod api;
mod jail;
mod kernel;
mod pages;
mod support;
mod template;
mod vm;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use tokio::sync::OnceCell;

pub use self::support::{Settings, Tools};
use self::vm::Vm;
use crate::host::OnHost;
use crate::restore::{self, Restorer, Woken};
use crate::saved::{self, MANIFEST, Manifest};
use crate::{
    Backend, Host, Image, Machine, Phases, Prepared, Process, Sandboxes, Spawn, Started, blocking,
};

pub(crate) struct Firecracker {
    host: Arc<Host>,
    tools: Arc<Tools>,
    /// The folder with the unpacked kernel and its initramfs.
    boot_files: OnceCell<crate::Scratch>,
}

impl Firecracker {
    pub fn new(host: Arc<Host>, tools: Tools) -> Self {
        tools.caveats().for_each(|caveat| tracing::warn!("{caveat}"));
        Self { host, tools: Arc::new(tools), boot_files: OnceCell::new() }
    }

    async fn kernel_folder(&self) -> Result<PathBuf> {
        let (tools, folder) = (self.tools.clone(), self.host.scratch());
        let agent = self.host.agent_binary;
        let unpack = || blocking(move || kernel::unpack(&tools, agent, &folder).map(|()| folder));
        Ok(self.boot_files.get_or_try_init(unpack).await?.to_path_buf())
    }

    /// Boots the disk in the sandbox's folder.
    async fn boot(&self, id: &str, image: &Image) -> Result<Vm> {
        let boot_files = self.kernel_folder().await?;
        let vm = Vm::launch(self, id, image, false, Some(boot_files)).await?;
        match vm.boot(image, &self.tools.boot_args).await {
            Ok(()) => Ok(vm),
            Err(error) => Err(vm.abandon(error).await),
        }
    }

    async fn clone_template(
        &self,
        id: &str,
        image: &Image,
        background: bool,
        from: &Path,
    ) -> Result<Vm> {
        let mut phases = Phases::new(&image.name);
        let (host, name, snapshot) = (self.host.clone(), id.to_owned(), from.to_owned());
        blocking(move || {
            host.create_folder(&name)?;
            saved::clone_files(&snapshot, &host.dir(&name))
        })
        .await?;
        phases.finish("disk");
        let vm = Vm::launch(self, id, image, background, None).await?;
        let restore = async {
            vm.load().await?;
            if background {
                vm.preload(from).await?;
            }
            phases.finish("launch");
            vm.go_on().await?;
            phases.finish("agent");
            Ok(())
        };
        match restore.await {
            Ok(()) => Ok(vm),
            Err(error) => Err(vm.abandon(error).await),
        }
    }
}

#[async_trait]
impl Restorer for Firecracker {
    async fn load(&self, id: &str, image: &Image, manifest: Manifest) -> Result<Woken> {
        let dir = self.host.dir(id);
        // Reading the memory to check it also brings it into the page cache.
        let check = blocking(move || manifest.check(&dir));
        let (checked, vm) = tokio::join!(check, Vm::launch(self, id, image, false, None));
        let vm = match (vm, checked) {
            (Ok(vm), Ok(())) => vm,
            (Ok(vm), Err(error)) => return Err(vm.abandon(error).await),
            (Err(error), checked) => return Err(checked.err().unwrap_or(error)),
        };
        if let Err(error) = vm.load().await {
            return Ok(Woken::Rejected(vm.abandon(error).await));
        }
        match vm.go_on().await {
            Ok(()) => Ok(Woken::Running(Arc::new(vm))),
            Err(error) => Err(vm.abandon(error).await),
        }
    }

    async fn boot_files(&self, id: &str, image: &Image) -> Result<Arc<dyn Machine>> {
        Ok(Arc::new(self.boot(id, image).await?))
    }

    async fn try_restore(&self, image: &Image) -> Result<()> {
        template::try_restore(self, image).await
    }
}

struct Template {
    backend: Arc<Firecracker>,
    image: Image,
    snapshot: PathBuf,
}

#[async_trait]
impl Prepared for Template {
    async fn spawn(&self, id: &str, how: Spawn) -> Result<Arc<dyn Machine>> {
        let Self { backend, image, snapshot } = self;
        let clone = backend.clone_template(id, image, how.background, snapshot);
        Ok(Arc::new(backend.host.start_new(id, clone).await?))
    }
}

impl OnHost for Firecracker {
    fn host(&self) -> &Arc<Host> {
        &self.host
    }
}

#[async_trait]
impl Backend for Firecracker {
    fn name(&self) -> &'static str {
        "firecracker"
    }

    fn saves_memory(&self) -> bool {
        true
    }

    fn fingerprint(&self) -> Option<&str> {
        Some(&self.tools.fingerprint)
    }

    fn shares_host_files(&self) -> bool {
        false
    }

    async fn prepare(self: Arc<Self>, image: &Image) -> Result<Arc<dyn Prepared>> {
        template::prepare(&self, image).await?;
        let snapshot = template::snapshot_dir(&self, image);
        Ok(Arc::new(Template { backend: self, image: image.clone(), snapshot }))
    }

    async fn start_blank(&self, id: &str, image: &Image) -> Result<Arc<dyn Machine>> {
        Ok(Arc::new(self.host.start_new(id, template::boot_blank(self, id, image)).await?))
    }

    async fn restore(&self, id: &str, image: &Image) -> Result<Started> {
        restore::start_again(self, id, image).await
    }

    async fn adopt(&self, id: &str) -> Result<Option<Arc<dyn Machine>>> {
        let Some(process) = Process::adopt(&self.host, id) else { return Ok(None) };
        // With a manifest, it has not run since it was saved, and the saved copy will do.
        if process.dir.join(MANIFEST).exists() {
            return Ok(None);
        }
        let vm = Vm::new(process, &self.tools);
        vm.recover().await?;
        vm.limit_writes();
        Ok(Some(Arc::new(vm)))
    }

    async fn tend(&self) {
        self.host.space.watch().await;
    }
}
