//! The snapshot from which a template's sandboxes are restored, on a backend that saves memory.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use serde::Serialize;
use simmer_protocol::{Language, Prestart, Program};

use crate::agent::Command;
use crate::agent::service::FIRST_START;
use crate::saved::{self, Manifest};
use crate::{Host, Image, Machine, Sandboxes, blocking, disk};

/// It is named after the template's settings, and the backend's, that are baked into it.
pub fn folder(image: &Image, backend: &str, own_settings: impl Serialize) -> PathBuf {
    let settings = (&image.resources, in_snapshot(&image.prestart), &image.service, own_settings);
    let hash = xxhash_rust::xxh64::xxh64(&serde_json::to_vec(&settings).unwrap_or_default(), 0);
    image.dir.join(format!("{backend}/{hash:016x}"))
}

fn agent_version(host: &Host) -> String {
    format!("{:016x}", xxhash_rust::xxh64::xxh64(host.agent_binary, 0))
}

/// Node cannot be made to reseed its generators, so each clone starts its own.
pub fn in_snapshot(prestart: &Prestart) -> Prestart {
    let mut prestart = prestart.clone();
    prestart.languages.retain(|language| *language == Language::Python);
    prestart
}

/// Whether the snapshot is whole, has today's agent, and can be restored here.
pub async fn is_current(host: &Host, folder: &Path, fingerprint: &str) -> bool {
    let folder = folder.to_owned();
    blocking(move || saved::verify(&folder)).await.is_ok_and(|manifest| {
        manifest.fingerprint.as_deref() == Some(fingerprint)
            && manifest.agent == Some(agent_version(host))
    })
}

pub async fn in_new_sandbox<F: Future<Output = Result<()>>>(
    host: &Arc<Host>,
    work: impl FnOnce(String) -> F,
) -> Result<()> {
    let id = uuid::Uuid::new_v4().to_string();
    let done = work(id.clone()).await;
    done.and(host.destroy(&id).await)
}

/// Runs a trivial program in each language, and a shell.
pub async fn rehearse(machine: &dyn Machine, prestart: &Prestart) -> Result<()> {
    let trial = |language| Program::Code { language, code: "1".into(), args: Vec::new() };
    let programs = prestart.languages.iter().copied().map(trial);
    for program in programs.chain([Program::Shell("echo".into())]) {
        machine.agent().try_out(Command::new(program, prestart.context.clone())).await?;
    }
    Ok(())
}

/// Readies a machine that has just booted, snapshots it into `to`, and stops it.
pub async fn take(host: &Host, machine: &dyn Machine, image: &Image, to: &Path) -> Result<()> {
    let take = async {
        let (agent, prestart) = (machine.agent(), &image.prestart);
        agent.start_service(&image.service, &prestart.context, FIRST_START).await?;
        // What these read stays in a microVM's page cache, and so is shared by every clone.
        rehearse(machine, prestart).await?;
        agent.prestart(&in_snapshot(prestart)).await?;

        machine.snapshot(to).await?;
        let manifest = Manifest::read(to)?.context("no manifest")?;
        Manifest { agent: Some(agent_version(host)), ..manifest }.seal(to, &[])
    };
    take.await.and(machine.stop().await)
}

/// Puts a finished snapshot in the place of the template's others.
pub fn install(draft: &Path, target: &Path) -> Result<()> {
    let parent = target.parent().context("no parent")?;
    fs::create_dir_all(parent)?;
    // Clones of older snapshots hold their own links to the files that they use.
    let older = fs::read_dir(parent)?.flatten().map(|entry| entry.path());
    older.filter(|path| path.is_dir()).try_for_each(|old| disk::remove(&old))?;
    disk::commit(draft, target)
}
