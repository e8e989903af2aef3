//! Copying a user's root file system in, and adding what every sandbox expects of it.

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use simmer_protocol::{HOSTS, WORKSPACE};
use simmer_runtime::compression::decompress;
use simmer_runtime::disk;

use crate::Invalid;
use crate::layers::{inside, unpack};

const MAX_BYTES: u64 = 64 << 30;

pub fn resolv_conf() -> String {
    format!("nameserver {}\n", simmer_protocol::RESOLVER)
}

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
            inside(root, || {
                let tar = BufReader::with_capacity(256 << 10, decompress(BufReader::new(file))?);
                ensure!(unpack(tar, MAX_BYTES)? > 0, "it is empty");
                Ok(())
            })?;
        }
        inside(root, || complete(workdir))
    };
    attempt().map_err(|error| Invalid(format!("cannot import {source:?}: {error:#}")).into())
}

/// The calling thread must be confined to the root.
pub fn complete(workdir: &str) -> Result<()> {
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
    replace("/etc/resolv.conf", resolv_conf().as_bytes())?;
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
