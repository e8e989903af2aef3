//! Starting a sandbox from its saved memory, or from its files if that cannot be used.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use async_trait::async_trait;

use crate::saved::{Damaged, MANIFEST, MEMORY, Manifest, SHARED_MEMORY, STATE};
use crate::{Backend, Image, Machine, Started, blocking, disk};

/// A backend that saves memory.
#[async_trait]
pub trait Restorer: Backend {
    /// Checks the saved files against `manifest`, and sets them running.
    async fn load(&self, id: &str, image: &Image, manifest: Manifest) -> Result<Woken>;

    /// Boots the disks in the sandbox's folder.
    async fn boot_files(&self, id: &str, image: &Image) -> Result<Arc<dyn Machine>>;

    /// Restores the template's snapshot, only to show that this host can.
    async fn try_restore(&self, image: &Image) -> Result<()>;
}

pub enum Woken {
    Running(Arc<dyn Machine>),
    NothingSaved,
    Incompatible,
    /// The backend would not load the files, though they are whole.
    Rejected(anyhow::Error),
}

async fn wake(backend: &impl Restorer, id: &str, image: &Image) -> Result<Woken> {
    let dir = backend.dir(id);
    let Some(manifest) = Manifest::read(&dir)? else { return Ok(Woken::NothingSaved) };
    if manifest.fingerprint.as_deref() != backend.fingerprint() {
        return Ok(Woken::Incompatible);
    }
    if ![MEMORY, SHARED_MEMORY].iter().any(|name| dir.join(name).exists()) {
        return Err(Damaged(MEMORY.into()).into());
    }
    backend.load(id, image, manifest).await
}

pub async fn start_again(backend: &impl Restorer, id: &str, image: &Image) -> Result<Started> {
    let mut woken = wake(backend, id, image).await;
    if let Ok(Woken::Rejected(_)) = woken {
        // A load also needs memory and devices. Only a host that has them blames the files.
        backend.try_restore(&image.as_pooled()).await.context("this host restores no snapshot")?;
        woken = wake(backend, id, image).await;
    }
    let warning = match woken {
        Ok(Woken::Running(machine)) => {
            return Ok(Started { machine, memory_preserved: true, warning: None });
        }
        Ok(Woken::NothingSaved) => None,
        Ok(Woken::Incompatible) => Some(format!(
            "its memory was saved under another version of {}, another CPU or another host kernel",
            backend.name()
        )),
        Ok(Woken::Rejected(_)) if image.can_change() => {
            backend.clear(id).await?;
            Some(
                "its memory could not be restored, probably since the host's files have changed"
                    .into(),
            )
        }
        Ok(Woken::Rejected(error)) => {
            tracing::error!(sandbox = id, error = format!("{error:#}"), "a restore failed");
            Some(set_aside(backend, id, Damaged(STATE.into()).into()).await?)
        }
        Err(error) if error.is::<Damaged>() => Some(set_aside(backend, id, error).await?),
        Err(error) => return Err(error),
    };
    let dir = backend.dir(id);
    blocking(move || forget_memory(&dir).and_then(|()| disk::sync(&dir))).await?;
    let started = Started::from_files(backend.boot_files(id, image).await?, image).await;
    Ok(Started { warning: warning.or(started.warning), ..started })
}

pub fn forget_memory(dir: &Path) -> Result<()> {
    [MANIFEST, MEMORY, SHARED_MEMORY, STATE]
        .iter()
        .try_for_each(|name| disk::remove(&dir.join(name)))
}

/// Gives the warning for the sandbox's owner.
async fn set_aside(backend: &impl Restorer, id: &str, cause: anyhow::Error) -> Result<String> {
    backend.clear(id).await?;
    let (dir, name) = (backend.dir(id), format!("damaged-{}", simmer_protocol::unix_ms()));
    fs::create_dir(dir.join(&name))?;
    for file in [MEMORY, STATE, MANIFEST].iter().filter(|file| dir.join(file).exists()) {
        fs::rename(dir.join(file), dir.join(&name).join(file))?;
    }
    Ok(format!("{cause}; it is kept in the sandbox's folder as {name}"))
}
