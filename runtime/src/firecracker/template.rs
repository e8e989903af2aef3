//! A template's base drive and snapshot.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::vm::Vm;
use super::{Firecracker, Tools, pages};
use crate::overlay::{MERGED, with_overlay};
use crate::process::InProcess;
use crate::template_snapshot::{self, in_new_sandbox, in_snapshot};
use crate::{Control, Image, Sandboxes, blocking, disk};

/// Built once for a version and never again, because saved memory caches its blocks.
pub fn base_drive(image: &Image) -> PathBuf {
    image.dir.join("firecracker/base.ext4")
}

pub fn snapshot_dir(backend: &Firecracker, image: &Image) -> PathBuf {
    let Tools { kernel, boot_args, .. } = &*backend.tools;
    template_snapshot::folder(image, "firecracker", (kernel, boot_args))
}

async fn ensure_base(backend: &Firecracker, image: &Image) -> Result<()> {
    let [root] = &image.layers[..] else { bail!("the template needs the namespace backend") };
    let (base, lowers) = (base_drive(image), root.lowers.clone());
    if base.exists() {
        return Ok(());
    }
    let [draft, upper, spare] = [(); 3].map(|()| backend.host.scratch());
    blocking(move || {
        if let [root] = &lowers[..] {
            return build_base(root, &draft, &base);
        }
        fs::create_dir(&*upper)?;
        with_overlay(&upper, &lowers, &spare, || build_base(Path::new(MERGED), &draft, &base))
    })
    .await
}

/// Boots the image on an empty disk.
pub(super) async fn boot_blank(backend: &Firecracker, id: &str, image: &Image) -> Result<Vm> {
    ensure_base(backend, image).await?;
    let (host, name, disk_mib) = (backend.host.clone(), id.to_owned(), image.resources.disk_mib);
    blocking(move || host.create(&name, disk_mib)).await?;
    backend.boot(id, image).await
}

pub async fn prepare(backend: &Firecracker, image: &Image) -> Result<()> {
    ensure_base(backend, image).await?;
    let target = snapshot_dir(backend, image);
    if template_snapshot::is_current(&backend.host, &target, &backend.tools.fingerprint).await {
        return Ok(());
    }
    tracing::info!(template = image.name, "booting the template to snapshot it");
    let draft = backend.host.scratch();
    fs::create_dir(&*draft)?;
    let (host, to) = (&backend.host, &*draft);
    let take = async |id: String| {
        template_snapshot::take(host, &boot_blank(backend, &id, image).await?, image, to).await
    };
    in_new_sandbox(host, take).await?;
    in_new_sandbox(host, |id| record_pages(backend, id, image, to)).await?;
    blocking(move || template_snapshot::install(&draft, &target)).await
}

pub(super) async fn try_restore(backend: &Firecracker, image: &Image) -> Result<()> {
    let from = &snapshot_dir(backend, image);
    let restore =
        async |id: String| backend.clone_template(&id, image, false, from).await?.stop().await;
    prepare(backend, image).await?;
    in_new_sandbox(&backend.host, restore).await
}

fn build_base(root: &Path, draft: &Path, base: &Path) -> Result<()> {
    let (mut bytes, mut inodes, mut folders) = (0, 0, vec![root.to_owned()]);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder)? {
            let (path, metadata) = entry.and_then(|entry| Ok((entry.path(), entry.metadata()?)))?;
            bytes += metadata.size().next_multiple_of(4096) + 1024;
            inodes += 1;
            if metadata.is_dir() {
                folders.push(path);
            }
        }
    }
    let (size_mib, inodes) = ((bytes >> 20) * 5 / 4 + 64, (inodes + 1024).to_string());
    disk::format(draft, size_mib, Some(root), &["-O", "^has_journal", "-N", &inodes])?;
    fs::set_permissions(draft, fs::Permissions::from_mode(0o444))?;
    fs::create_dir_all(base.parent().context("no parent")?)?;
    disk::commit(draft, base)
}

async fn record_pages(backend: &Firecracker, id: String, image: &Image, of: &Path) -> Result<()> {
    let vm = backend.clone_template(&id, image, false, of).await?;
    let record = async {
        template_snapshot::rehearse(&vm, &in_snapshot(&image.prestart)).await?;
        pages::record(vm.process().file.lock().pid, of)
    };
    record.await.and(vm.stop().await)
}
