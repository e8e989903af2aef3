//! The built-in template: the host's `/usr` under a root that is generated here.

use std::collections::BTreeMap;
use std::fs;
use std::hash::{Hash, Hasher};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use anyhow::Result;
use rustix::fs::XattrFlags;
use simmer_protocol::HOSTS;
use simmer_runtime::{Layer, overlay, rootless};

use crate::packaged;
use crate::rootfs::resolv_conf;

const PASSWD: &str = "root:x:0:0:root:/root:/bin/bash\n\
    user:x:1000:1000::/home/user:/bin/bash\n\
    nobody:x:65534:65534:nobody:/nonexistent:/usr/sbin/nologin\n";
const GROUP: &str = "root:x:0:\ntty:x:5:\nsudo:x:27:user\nuser:x:1000:\nnogroup:x:65534:\n";
const SUDOERS: &str = "root ALL=(ALL:ALL) ALL\n%sudo ALL=(ALL:ALL) NOPASSWD: ALL\n";
const PAM_SUDO: &str =
    "auth required pam_permit.so\naccount required pam_permit.so\nsession required pam_permit.so\n";
const PAM_SU: &str =
    "auth required pam_rootok.so\naccount required pam_permit.so\nsession required pam_permit.so\n";

/// Where the operator's own files live. They are covered by empty folders.
const HIDDEN: [&str; 2] = ["usr/local", "usr/src"];

#[derive(Hash)]
enum Node {
    Folder { mode: u32, owner: u32 },
    File { mode: u32, contents: Vec<u8> },
    Link(PathBuf),
}

/// This is sorted, so that a folder comes before what it holds.
#[derive(Hash)]
pub struct Skeleton(BTreeMap<PathBuf, Node>);

pub fn layers(skeleton: &Path) -> Vec<Layer> {
    vec![
        Layer { name: "root".into(), lowers: vec![skeleton.into()] },
        Layer { name: "usr".into(), lowers: vec![skeleton.join("usr"), "/usr".into()] },
    ]
}

fn entries(folder: &str) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        fs::read_dir(folder).into_iter().flatten().flatten().map(|e| e.path()).collect();
    paths.sort();
    paths
}

impl Skeleton {
    pub fn of_this_host() -> Self {
        let mut nodes = BTreeMap::new();
        let files = packaged::files();
        let links =
            packaged::links(files.keys()).into_iter().map(|(path, to)| (path, Node::Link(to)));
        let files =
            files.into_iter().map(|(path, contents)| (path, Node::File { mode: 0o644, contents }));
        for (path, node) in files.chain(links) {
            let path: PathBuf = path.iter().skip(1).collect();
            let folder = |it: &Path| (it.into(), Node::Folder { mode: 0o755, owner: 0 });
            nodes.extend(path.ancestors().skip(1).map(folder));
            nodes.insert(path, node);
        }
        let mut add = |path: &str, node| drop(nodes.insert(PathBuf::from(path), node));
        let plain = "dev etc etc/alternatives etc/pam.d etc/ssl etc/ssl/certs home opt proc run sys usr var workspace";
        for path in plain.split(' ').chain(HIDDEN).chain([""]) {
            add(path, Node::Folder { mode: 0o755, owner: 0 });
        }
        for (path, mode, owner) in [
            ("root", 0o700, 0),
            ("tmp", 0o1777, 0),
            ("var/tmp", 0o1777, 0),
            ("home/user", 0o755, if rootless::is_entered() { 0 } else { 1000 }),
        ] {
            add(path, Node::Folder { mode, owner });
        }
        // The distribution's authorities, without any that the operator has added.
        let authorities = entries("/usr/share/ca-certificates/mozilla");
        let authorities = authorities.iter().flat_map(fs::read).flatten().collect();
        for (path, mode, contents) in [
            ("etc/passwd", 0o644, PASSWD.into()),
            ("etc/group", 0o644, GROUP.into()),
            ("etc/hosts", 0o644, HOSTS.into()),
            ("etc/resolv.conf", 0o644, resolv_conf().into()),
            ("etc/nsswitch.conf", 0o644, "passwd: files\ngroup: files\nhosts: files dns\n".into()),
            ("etc/sudoers", 0o440, SUDOERS.into()),
            ("etc/pam.d/sudo", 0o644, PAM_SUDO.into()),
            ("etc/pam.d/other", 0o644, Vec::new()),
            ("etc/ssl/certs/ca-certificates.crt", 0o644, authorities),
            // Without it the loader searches every library folder at each start.
            ("etc/ld.so.cache", 0o644, fs::read("/etc/ld.so.cache").unwrap_or_default()),
        ] {
            add(path, Node::File { mode, contents });
        }
        for name in ["su", "su-l", "runuser", "runuser-l"] {
            add(&format!("etc/pam.d/{name}"), Node::File { mode: 0o644, contents: PAM_SU.into() });
        }
        add("etc/os-release", Node::Link("../usr/lib/os-release".into()));
        add("etc/mtab", Node::Link("/proc/self/mounts".into()));
        for name in ["bin", "sbin", "lib", "lib64"] {
            add(name, Node::Link(Path::new("usr").join(name)));
        }
        // Programs and libraries in /usr are reached through these.
        for link in entries("/etc/alternatives") {
            if let (Ok(target), Some(path)) = (fs::read_link(&link), link.to_str()) {
                add(&path[1..], Node::Link(target));
            }
        }
        Self(nodes)
    }

    pub fn version(&self) -> String {
        let mut hash = xxhash_rust::xxh64::Xxh64::new(0);
        self.hash(&mut hash);
        format!("{:016x}", hash.finish())
    }

    pub fn write(&self, root: &Path) -> Result<()> {
        for (path, node) in &self.0 {
            let path = root.join(path);
            let mode = match node {
                Node::Link(target) => {
                    symlink(target, path)?;
                    continue;
                }
                Node::File { mode, contents } => fs::write(&path, contents).map(|()| mode)?,
                Node::Folder { mode, owner } => {
                    fs::create_dir_all(&path)?;
                    chown(&path, Some(*owner), Some(*owner)).map(|()| mode)?
                }
            };
            fs::set_permissions(path, fs::Permissions::from_mode(*mode))?;
        }
        for hidden in HIDDEN {
            rustix::fs::setxattr(
                root.join(hidden),
                overlay::opaque_mark(),
                b"y",
                XattrFlags::empty(),
            )?;
        }
        Ok(())
    }
}
