//! Running e2fsprogs on an image that a sandbox has written.
//!
//! Its bytes may be hostile, so the tools run as a user that owns nothing else, with no network, and only
//! on a copy.

use std::fs::File;
use std::os::unix::fs::{FileExt, chown};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;

use crate::disk;

/// This id follows the zygotes' group, beyond all sandboxes' ranges.
const USER: u32 = simmer_protocol::launch::ZYGOTE_GROUP + 1;
/// Where the superblock has its incompatible features, and the one that says that the journal has work.
const FEATURES_AT: u64 = 1024 + 0x60;
const NEEDS_RECOVERY: u8 = 4;

/// Two tools of one user could reach each other's images.
static TURN: Mutex<()> = Mutex::new(());

fn run(tool: &str, image: &Path, worst_status: i32) -> Result<()> {
    let _turn = TURN.lock();
    chown(image, Some(USER), None)?;
    let confined = format!(
        "timeout --signal=KILL 600 unshare --net --pid --kill-child \
         setpriv --reuid={USER} --regid={USER} --clear-groups --no-new-privs {tool} /proc/self/fd/0"
    );
    let mut words = confined.split_whitespace();
    let mut command = Command::new(words.next().context("no program")?);
    command.args(words).env_clear().env("PATH", "/usr/sbin:/sbin:/usr/bin:/bin");
    let output = command.stdin(File::open(image)?).output();
    chown(image, Some(0), None)?;
    let output = output.with_context(|| format!("cannot run {tool}"))?;
    let printed = String::from_utf8_lossy(&output.stderr);
    let has_worked = output.status.code().is_some_and(|status| status <= worst_status);
    ensure!(has_worked, "{tool} failed: {}", &printed[..printed.floor_char_boundary(1000)].trim());
    Ok(())
}

/// Replaces the image with a larger one, by way of the unused path `draft`.
pub(crate) fn grow(image: &Path, size_mib: u32, draft: &Path) -> Result<()> {
    let size = u64::from(size_mib) << 20;
    if image.metadata().map_or(true, |file| file.len() >= size) {
        return Ok(());
    }
    disk::copy(image, draft)?;
    File::options().write(true).open(draft)?.set_len(size)?;
    let grown = run("e2fsck -fp", draft, 1).and_then(|()| run("resize2fs", draft, 0));
    grown.map_err(|error| disk::blame_if_full(error, draft))?;
    disk::commit(draft, image)
}

/// Makes `to` an image that can be mounted read-only. It is a link, unless the journal must be replayed.
pub fn settle(image: &Path, to: &Path) -> Result<()> {
    let mut features = [0];
    File::open(image)?.read_exact_at(&mut features, FEATURES_AT)?;
    if features[0] & NEEDS_RECOVERY == 0 {
        return Ok(std::fs::hard_link(image, to)?);
    }
    disk::copy(image, to)?;
    run("e2fsck -p -E journal_only", to, 1)
}
