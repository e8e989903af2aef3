//! Copying a user's root file system in, and adding what every sandbox expects of it.

use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Component, Path};
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};
use rustix::thread::UnshareFlags;
use simmer_protocol::WORKSPACE;
use simmer_runtime::compression::decompress;
use simmer_runtime::disk;

use crate::Invalid;

pub const HOSTS: &str = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n";
const MAX_BYTES: u64 = 64 << 30;

pub fn import(source: &Path, root: &Path, workdir: &str) -> Result<()> {
    let attempt = || {
        let file = File::open(source)?;
        if file.metadata()?.is_dir() {
            ensure!(!root.starts_with(source.canonicalize()?), "it holds the data folder");
            let mut copy = Command::new("cp");
            copy.args(["--archive", "--one-file-system", "--reflink=auto", "--"]);
            disk::run(copy.arg(source.join(".")).arg(root))?;
        } else {
            fs::create_dir(root)?;
            inside(root, || unpack(decompress(BufReader::new(file))?))?;
        }
        inside(root, || complete(workdir))
    };
    attempt().map_err(|error| Invalid(format!("cannot import {source:?}: {error:#}")).into())
}

/// Runs `work` in a thread whose `/` is `root`, so that no link in there leads out.
fn inside(root: &Path, work: impl FnOnce() -> Result<()> + Send) -> Result<()> {
    let confined = || {
        simmer_sys::process::unshare(UnshareFlags::FS)?;
        rustix::process::chroot(root)?;
        std::env::set_current_dir("/")?;
        rustix::process::umask(0o022.into());
        work()
    };
    std::thread::scope(|scope| scope.spawn(confined).join())
        .map_err(|_| anyhow!("a thread panicked"))?
}

fn unpack(archive: impl Read) -> Result<()> {
    let mut archive = tar::Archive::new(archive);
    archive.set_preserve_permissions(true);
    archive.set_preserve_ownerships(true);
    archive.set_unpack_xattrs(true);
    let mut bytes = 0u64;
    for entry in archive.entries()? {
        let mut entry = entry.context("it is not a whole tar archive")?;
        let (path, kind) = (entry.path()?.into_owned(), entry.header().entry_type());
        ensure!(
            !path.components().any(|part| part == Component::ParentDir),
            "{path:?} contains \"..\""
        );
        bytes = bytes.saturating_add(entry.size()).saturating_add(4096);
        ensure!(bytes <= MAX_BYTES, "it expands to more than 64 GiB");
        // A sandbox gets its devices from us.
        if !(kind.is_character_special() || kind.is_block_special() || kind.is_fifo()) {
            entry.unpack_in("/").with_context(|| format!("cannot unpack {path:?}"))?;
        }
    }
    ensure!(bytes > 0, "it is empty");
    Ok(())
}

fn complete(workdir: &str) -> Result<()> {
    let holds_programs =
        |folder: &Path| ["bin", "usr"].iter().all(|name| folder.join(name).exists());
    if let [Ok(only)] = &fs::read_dir("/")?.collect::<Vec<_>>()[..] {
        let name = only.file_name();
        ensure!(
            name == "usr" || !holds_programs(&only.path()),
            "the root is one level down, in {name:?}"
        );
    }
    // The agent mounts on these before it enters the root, so none may be a link.
    for mount_point in ["/dev", "/proc", "/sys", WORKSPACE] {
        if !fs::symlink_metadata(mount_point).is_ok_and(|found| found.is_dir()) {
            disk::remove(Path::new(mount_point))?;
            fs::create_dir(mount_point)?;
        }
    }
    for (folder, mode) in [("/etc", 0o755), ("/root", 0o700), ("/tmp", 0o1777), (workdir, 0o777)] {
        if !Path::new(folder).exists() {
            fs::create_dir_all(folder).with_context(|| format!("cannot create {folder}"))?;
            fs::set_permissions(folder, fs::Permissions::from_mode(mode))?;
        }
    }
    chown("/", Some(0), Some(0))?;
    let is_file = fs::symlink_metadata("/etc/hosts").is_ok_and(|found| found.is_file());
    let hosts = if is_file { fs::read("/etc/hosts")? } else { Vec::new() };
    if !String::from_utf8_lossy(&hosts).contains("localhost") {
        replace("/etc/hosts", &[HOSTS.as_bytes(), &hosts].concat())?;
    }
    Ok(())
}

fn replace(path: &str, contents: &[u8]) -> io::Result<()> {
    let _ = fs::remove_file(path);
    fs::write(path, contents)
}
