//! Sandboxes that are Firecracker microVMs, restored from their template's snapshot.

mod api;
mod jail;
mod kernel;
mod pages;
mod support;
mod template;
mod vm;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use async_trait::async_trait;
use tokio::sync::OnceCell;

pub use self::support::{Settings, Tools};
use self::vm::Vm;
use crate::host::OnHost;
use crate::saved::{self, Damaged, MANIFEST, MEMORY, Manifest, SHARED_MEMORY, STATE};
use crate::{
    Backend, Host, Image, Machine, Phases, Prepared, Process, Sandboxes, Spawn, Started, blocking,
    disk,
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

    async fn boot_files(&self) -> Result<PathBuf> {
        let (tools, folder) = (self.tools.clone(), self.host.scratch());
        let agent = self.host.agent_binary;
        let unpack = || blocking(move || kernel::unpack(&tools, agent, &folder).map(|()| folder));
        Ok(self.boot_files.get_or_try_init(unpack).await?.to_path_buf())
    }

    /// Boots the disk in the sandbox's folder.
    async fn boot(&self, id: &str, image: &Image) -> Result<Vm> {
        let boot_files = self.boot_files().await?;
        let dir = self.host.dir(id);
        blocking(move || {
            [MANIFEST, MEMORY, SHARED_MEMORY]
                .iter()
                .try_for_each(|name| disk::remove(&dir.join(name)))?;
            disk::sync(&dir)
        })
        .await?;
        let vm = Vm::launch(self, id, image, false, Some(boot_files)).await?;
        match vm.boot(&image.resources, &self.tools.boot_args).await {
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

    /// Restores the memory that the sandbox's folder holds, if it holds any.
    async fn wake(&self, id: &str, image: &Image) -> Result<Woken> {
        let dir = self.host.dir(id);
        let Some(manifest) = Manifest::read(&dir)? else { return Ok(Woken::NothingSaved) };
        if manifest.fingerprint.as_ref() != Some(&self.tools.fingerprint) {
            return Ok(Woken::Incompatible);
        }
        if ![MEMORY, SHARED_MEMORY].iter().any(|name| dir.join(name).exists()) {
            return Err(Damaged(MEMORY.into()).into());
        }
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
            Ok(()) => Ok(Woken::Running(Box::new(vm))),
            Err(error) => Err(vm.abandon(error).await),
        }
    }

    async fn start_again(&self, id: &str, image: &Image) -> Result<Started> {
        let mut woken = self.wake(id, image).await;
        if let Ok(Woken::Rejected(_)) = woken {
            // A load also needs memory, KVM and devices. Only a host that has them blames the files.
            template::try_restore(self, image).await.context("this host restores no snapshot")?;
            woken = self.wake(id, image).await;
        }
        let warning = match woken {
            Ok(Woken::Running(vm)) => {
                return Ok(Started {
                    machine: Arc::new(*vm),
                    memory_preserved: true,
                    warning: None,
                });
            }
            Ok(Woken::NothingSaved) => None,
            Ok(Woken::Incompatible) => {
                Some("its memory was saved under another Firecracker, CPU or host kernel".into())
            }
            Ok(Woken::Rejected(error)) => {
                tracing::error!(sandbox = id, error = format!("{error:#}"), "a restore failed");
                Some(self.set_aside(id, Damaged(STATE.into()).into()).await?)
            }
            Err(error) if error.is::<Damaged>() => Some(self.set_aside(id, error).await?),
            Err(error) => return Err(error),
        };
        let machine = Arc::new(self.boot(id, image).await?);
        let started = Started::from_files(machine, image).await;
        Ok(Started { warning: warning.or(started.warning), ..started })
    }

    /// Gives the warning for the sandbox's owner.
    async fn set_aside(&self, id: &str, cause: anyhow::Error) -> Result<String> {
        self.host.clear(id).await?;
        let (dir, name) = (self.host.dir(id), format!("damaged-{}", simmer_protocol::unix_ms()));
        fs::create_dir(dir.join(&name))?;
        for file in [MEMORY, STATE, MANIFEST].iter().filter(|file| dir.join(file).exists()) {
            fs::rename(dir.join(file), dir.join(&name).join(file))?;
        }
        Ok(format!("{cause}; it is kept in the sandbox's folder as {name}"))
    }
}

enum Woken {
    Running(Box<Vm>),
    NothingSaved,
    Incompatible,
    /// By Firecracker, though the files are whole.
    Rejected(anyhow::Error),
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

    async fn start_build(&self, id: &str, image: &Image) -> Result<Arc<dyn Machine>> {
        Ok(Arc::new(self.host.start_new(id, template::boot_blank(self, id, image)).await?))
    }

    async fn restore(&self, id: &str, image: &Image) -> Result<Started> {
        self.start_again(id, image).await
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
