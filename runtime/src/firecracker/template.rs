//! A template's base drive and snapshot.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use simmer_protocol::{Language, Prestart, Program};

use super::vm::Vm;
use super::{Firecracker, Tools, pages};
use crate::agent::Command;
use crate::agent::service::FIRST_START;
use crate::overlay::{MERGED, with_overlay};
use crate::process::InProcess;
use crate::saved::{self, Manifest};
use crate::{Control, Image, Machine, Sandboxes, blocking, disk};

/// Built once for a version and never again, because saved memory caches its blocks.
pub fn base_drive(image: &Image) -> PathBuf {
    image.dir.join("firecracker/base.ext4")
}

/// Named after the settings that are baked into it.
pub fn snapshot_dir(backend: &Firecracker, image: &Image) -> PathBuf {
    let Tools { kernel, boot_args, .. } = &*backend.tools;
    let settings =
        (&image.resources, in_snapshot(&image.prestart), &image.service, kernel, boot_args);
    let hash = xxhash_rust::xxh64::xxh64(&serde_json::to_vec(&settings).unwrap_or_default(), 0);
    image.dir.join(format!("firecracker/{hash:016x}"))
}

fn agent_version(backend: &Firecracker) -> String {
    format!("{:016x}", xxhash_rust::xxh64::xxh64(backend.host.agent_binary, 0))
}

/// Node cannot be made to reseed its generators, so each clone starts its own.
fn in_snapshot(prestart: &Prestart) -> Prestart {
    let mut prestart = prestart.clone();
    prestart.languages.retain(|language| *language == Language::Python);
    prestart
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
    let existing = target.clone();
    let fits = |manifest: Manifest| {
        manifest.fingerprint.as_ref() == Some(&backend.tools.fingerprint)
            && manifest.agent == Some(agent_version(backend))
    };
    if blocking(move || saved::verify(&existing)).await.is_ok_and(fits) {
        return Ok(());
    }
    tracing::info!(template = image.name, "booting the template to snapshot it");
    let draft = backend.host.scratch();
    fs::create_dir(&*draft)?;
    in_new_sandbox(backend, |id| take_snapshot(backend, id, image, &draft)).await?;
    in_new_sandbox(backend, |id| record_pages(backend, id, image, &draft)).await?;
    blocking(move || {
        // Clones of older snapshots hold their own links to the files that they use.
        let folders = fs::read_dir(target.parent().context("no parent")?)?.flatten();
        folders
            .map(|e| e.path())
            .filter(|path| path.is_dir())
            .try_for_each(|old| disk::remove(&old))?;
        disk::commit(&draft, &target)
    })
    .await
}

pub(super) async fn try_restore(backend: &Firecracker, image: &Image) -> Result<()> {
    let from = &snapshot_dir(backend, image);
    let restore =
        async |id: String| backend.clone_template(&id, image, false, from).await?.stop().await;
    prepare(backend, image).await?;
    in_new_sandbox(backend, restore).await
}

async fn in_new_sandbox<F: Future<Output = Result<()>>>(
    backend: &Firecracker,
    work: impl FnOnce(String) -> F,
) -> Result<()> {
    let id = uuid::Uuid::new_v4().to_string();
    let done = work(id.clone()).await;
    done.and(backend.host.destroy(&id).await)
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

fn trial(language: Language) -> Program {
    Program::Code { language, code: "1".into(), args: Vec::new() }
}

async fn take_snapshot(backend: &Firecracker, id: String, image: &Image, to: &Path) -> Result<()> {
    let vm = boot_blank(backend, &id, image).await?;
    let take = async {
        vm.agent().start_service(&image.service, &image.prestart.context, FIRST_START).await?;
        // What these read stays in the guest's page cache, and so is shared by every clone.
        let Prestart { context, languages, .. } = &image.prestart;
        for program in languages.iter().copied().map(trial).chain([Program::Shell(":".into())]) {
            vm.agent().try_out(Command::new(program, context.clone())).await?;
        }
        vm.agent().prestart(&in_snapshot(&image.prestart)).await?;

        vm.snapshot(to).await?;
        let manifest = Manifest::read(to)?.context("no manifest")?;
        Manifest { agent: Some(agent_version(backend)), ..manifest }.seal(to, &[])
    };
    take.await.and(vm.stop().await)
}

async fn record_pages(backend: &Firecracker, id: String, image: &Image, of: &Path) -> Result<()> {
    let vm = backend.clone_template(&id, image, false, of).await?;
    let record = async {
        let Prestart { context, languages, .. } = in_snapshot(&image.prestart);
        for program in languages.into_iter().map(trial).chain([Program::Shell("echo".into())]) {
            vm.agent().try_out(Command::new(program, context.clone())).await?;
        }
        pages::record(vm.process().file.lock().pid, of)
    };
    record.await.and(vm.stop().await)
}
