//! `simmer backup` and `restore`

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use simmer_runtime::disk;
use simmer_store::{DataDir, Membership, Store};

use crate::backends;
use crate::cluster::STORAGE_KEY;
use crate::config::{Config, Location};
use crate::{client, host, progress};

/// What only makes sense to the processes and cgroups of this boot, or is made again at start.
const LEFT_OUT: &str = "scratch residents cache mounts build-caches layers/drafts url cgroups.json cgroup-name simmer-agent \
    sandboxes/*/machine.json sandboxes/*/ids sandboxes/*/jail sandboxes/*/agent.sock \
    sandboxes/*/agent.pid sandboxes/*/frozen sandboxes/*/metered";

#[derive(clap::Args)]
pub struct Args {
    /// A tar archive, compressed with zstd
    file: PathBuf,
    #[command(flatten)]
    pub location: Location,
}

// A shell that has SIMMER_URL set must still back up the data folder that is here.
#[derive(clap::Args)]
#[command(mut_arg("url", |url| url.env(None).help("Another host's gateway [default: SIMMER_URL, if there is no data folder here]")))]
pub struct Backup {
    /// A tar archive, compressed with zstd
    file: PathBuf,
    #[command(flatten)]
    pub gateway: client::Args,
}

fn tar(folder: &Path) -> Command {
    let mut tar = simmer_snapshotter::storage::tar(folder);
    tar.arg("--file=-");
    tar
}

fn beside(path: &Path) -> Result<PathBuf> {
    Ok(std::path::absolute(path)?.parent().context("it has no folder")?.into())
}

pub async fn backup(Backup { file, mut gateway }: Backup) -> Result<()> {
    ensure!(!file.exists(), "{file:?} exists: name another file");
    let config = gateway.location.load()?;
    let is_here = config.data_dir.join("format").exists();
    if !is_here && gateway.location.data_dir.is_none() {
        gateway.url = gateway.url.or(std::env::var("SIMMER_URL").ok());
    }
    let is_remote = gateway.url.is_some();
    ensure!(is_remote || is_here, "{:?} is not a data folder", config.data_dir);
    match if is_remote { None } else { DataDir::try_open(&config.data_dir)? } {
        Some(dir) => of_stopped(dir, &config, &file).await?,
        None => of_running(&gateway, &file).await?,
    }
    println!("Wrote {}. It holds keys and secrets: keep it safe.", file.display());
    Ok(())
}

async fn of_running(gateway: &client::Args, file: &Path) -> Result<()> {
    let mut archive = gateway.call(reqwest::Method::POST, "/backup", None).await?;
    let (mut packer, bar) = (Packer::new(file)?, progress::bytes(None));
    while let Some(piece) =
        archive.chunk().await.context("the backup broke off; the gateway's log says why")?
    {
        packer.encoder.write_all(&piece)?;
        bar.inc(piece.len() as u64);
    }
    packer.commit(file)
}

async fn of_stopped(dir: DataDir, config: &Config, file: &Path) -> Result<()> {
    ensure!(
        !beside(file)?.canonicalize()?.starts_with(dir.path()),
        "the backup cannot go into the data folder"
    );
    ensure!(
        Membership::read(dir.path())?.is_none(),
        "this folder's records are in PostgreSQL: back up the database and the storage instead"
    );
    // This folds the write-ahead log into the database.
    let store = Store::open(dir.path()).await?;
    if store.setting(STORAGE_KEY).await?.is_some() {
        eprintln!(
            "warning: some sandboxes may be only in object storage: copy that too, before the gateway starts"
        );
    }
    let earlier = store.setting(backends::SETTING).await?;
    store.close().await;
    let choice = match earlier.as_deref() {
        // Its sandboxes are these, whatever a new start would pick.
        Some("namespace") => simmer_runtime::Choice::Namespace,
        _ => backends::choose(config, earlier).await?,
    };
    let opened = host::open(&dir, config, choice)?;
    // A gateway that was killed has left its sandboxes running.
    let mut running = Vec::new();
    let written = async {
        for id in opened.backend.list()? {
            let Some(machine) = opened.backend.adopt(&id).await?.filter(|it| !it.is_frozen())
            else {
                continue;
            };
            machine.flush().await?;
            machine.set_frozen(true)?;
            running.push(machine.clone());
            machine.until_still().await?;
            machine.flush().await?;
        }
        write_archive(dir.path(), file).with_context(|| format!("cannot write {file:?}"))
    };
    let written = written.await;
    running.iter().try_for_each(|machine| machine.set_frozen(false))?;
    written
}

/// Compresses into a file that gets its name only once it is whole.
struct Packer {
    draft: tempfile::TempPath,
    encoder: zstd::Encoder<'static, File>,
}

impl Packer {
    fn new(file: &Path) -> Result<Self> {
        let (file, draft) = tempfile::NamedTempFile::new_in(beside(file)?)?.into_parts();
        let mut encoder = zstd::Encoder::new(file, 1)?;
        encoder.include_checksum(true)?;
        Ok(Self { draft, encoder })
    }

    fn commit(self, file: &Path) -> Result<()> {
        self.encoder.finish()?;
        disk::commit(&self.draft, &std::path::absolute(file)?)
    }
}

fn write_archive(folder: &Path, file: &Path) -> Result<()> {
    let mut tar = tar(folder);
    tar.args(["--create", "--sparse", "--anchored", "--no-wildcards-match-slash"]);
    tar.args(LEFT_OUT.split(' ').map(|path| format!("--exclude=./{path}"))).arg(".");
    let mut tar = tar.stdout(Stdio::piped()).spawn().context("cannot run tar")?;
    let mut packer = Packer::new(file)?;
    let copied = io::copy(
        &mut progress::bytes(None).wrap_read(tar.stdout.take().context("no pipe")?),
        &mut packer.encoder,
    );
    let status = tar.wait()?;
    copied?;
    ensure!(status.success(), "tar failed");
    packer.commit(file)
}

pub fn restore(Args { file, location }: Args) -> Result<()> {
    let target = std::path::absolute(location.load()?.data_dir)?;
    let is_empty = fs::read_dir(&target).map_or(true, |mut entries| entries.next().is_none());
    ensure!(is_empty, "{target:?} is not empty: name another with --data-dir");
    let archive = File::open(&file).with_context(|| format!("cannot read {file:?}"))?;
    fs::create_dir_all(beside(&target)?)?;
    let draft = tempfile::tempdir_in(beside(&target)?)?;
    let mut tar = tar(draft.path())
        .args(["--extract", "--same-permissions"])
        .stdin(Stdio::piped())
        .spawn()
        .context("cannot run tar")?;
    let archive = progress::bytes(Some(archive.metadata()?.len())).wrap_read(archive);
    let copied = zstd::stream::copy_decode(archive, tar.stdin.take().context("no pipe")?);
    let status = tar.wait()?;
    copied.with_context(|| format!("{file:?} is not a whole backup"))?;
    ensure!(
        status.success() && draft.path().join("format").exists(),
        "{file:?} is not a backup of a data folder"
    );
    rustix::fs::syncfs(File::open(draft.path())?)?;
    disk::commit(draft.path(), &target)
        .context("restore into a folder that is not a mount point")?;
    println!("Restored {}.", target.display());
    Ok(())
}
