//! Between the folder that `runsc` reads or writes, and a sandbox's saved files.
//!
//! The pages are the memory file, which clones share. The rest is small, and one archive.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use simmer_protocol::launch::{SAVED, TO_RESTORE};

use crate::disk;
use crate::host::JAIL;
use crate::saved::{MEMORY, SHARED_MEMORY, STATE};

const PAGES: &str = "pages.img";

/// It exists from the start of a save until the sandbox runs again.
pub fn being_saved(dir: &Path) -> PathBuf {
    dir.join(JAIL).join(SAVED)
}

/// It exists from the start of a restore until the sandbox has its own names.
pub fn being_restored(dir: &Path) -> PathBuf {
    dir.join(JAIL).join(TO_RESTORE)
}

/// Moves what `runsc` has saved of the sandbox in `dir` into the folder `to`.
pub fn pack(dir: &Path, to: &Path) -> Result<()> {
    let from = being_saved(dir);
    fs::rename(from.join(PAGES), to.join(MEMORY)).context("runsc saved no pages")?;
    let mut archive = tar::Builder::new(disk::create(&to.join(STATE))?);
    archive.append_dir_all(".", from)?;
    Ok(archive.finish()?)
}

pub fn unpack(dir: &Path) -> Result<()> {
    let to = being_restored(dir);
    tar::Archive::new(File::open(dir.join(STATE))?).unpack(&to)?;
    let memory = if dir.join(MEMORY).exists() { MEMORY } else { SHARED_MEMORY };
    Ok(fs::hard_link(dir.join(memory), to.join(PAGES))?)
}
