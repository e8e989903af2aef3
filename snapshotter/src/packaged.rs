//! The parts of the host's `/etc` that are as a package shipped them, and so hold nothing private.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use md5::{Digest, Md5};

/// These describe the host's services and logins, which a sandbox has none of.
const LEFT_OUT: [&str; 6] =
    ["/etc/pam.d", "/etc/systemd", "/etc/init.d", "/etc/sudoers.d", "/etc/apt", "/etc/ssl/certs"];

/// Debian's configuration files that nobody has changed. Other distributions get none.
pub fn files() -> BTreeMap<PathBuf, Vec<u8>> {
    let status = fs::read("/var/lib/dpkg/status").unwrap_or_default();
    let unchanged = |line: &str| {
        let (path, sum) =
            line.strip_prefix(' ').filter(|line| line.starts_with("/etc/"))?.split_once(' ')?;
        let path = Path::new(path);
        let is_wanted = path.is_file() && !LEFT_OUT.iter().any(|folder| path.starts_with(folder));
        let contents = is_wanted.then(|| fs::read(path))?.ok()?;
        // Java does not start without its list of algorithms, which hosts often tighten.
        let is_policy =
            path.ends_with("security/java.security") && path.metadata().ok()?.mode() & 4 != 0;
        (is_policy || hex::encode(Md5::digest(&contents)) == sum).then(|| (path.into(), contents))
    };
    String::from_utf8_lossy(&status).lines().filter_map(unchanged).collect()
}

/// The links into `/usr` that lie beside such files, below `/etc` itself.
pub fn links<'a>(files: impl Iterator<Item = &'a PathBuf>) -> Vec<(PathBuf, PathBuf)> {
    let folders: BTreeSet<_> =
        files.filter_map(|file| file.parent()).filter(|it| *it != "/etc").collect();
    let entries = folders.into_iter().flat_map(fs::read_dir).flatten().flatten();
    let links = entries.filter_map(|entry| Some((entry.path(), fs::read_link(entry.path()).ok()?)));
    links
        .filter(|(_, target)| target.starts_with("/usr/share") || target.starts_with("/usr/lib"))
        .collect()
}
