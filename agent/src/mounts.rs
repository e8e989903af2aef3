//! The mounts that every kind of sandbox has. Paths are relative to the working directory.

use std::ffi::CString;
use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags};
use rustix::mount::{
    self, FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MoveMountFlags, OpenTreeFlags,
    fsconfig_create, fsconfig_set_flag, fsconfig_set_string, fsmount, fsopen,
};
use simmer_protocol::launch::{Layer, MAX_TERMINALS};
use simmer_sys::mount::map_ids;

pub const BOOT_ID_IN_PROC: &str = "sys/kernel/random/boot_id";
pub const TTY_GROUP: u32 = 5;
pub const PLAIN: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

/// The nodes in a namespace sandbox's `/dev`, with their major and minor numbers.
pub const DEVICES: [(&str, u32, u32); 6] = [
    ("null", 1, 3),
    ("zero", 1, 5),
    ("full", 1, 7),
    ("random", 1, 8),
    ("urandom", 1, 9),
    ("tty", 5, 0),
];

pub const LINKS: [(&str, &str); 5] = [
    ("ptmx", "pts/ptmx"),
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
];

/// What an overlay is for, which decides its options.
#[derive(Clone, Copy)]
pub enum Kind {
    Lasting,
    Rootless,
    /// Its changes are thrown away.
    Volatile,
}

/// A layer whose lower folders are mounted.
#[derive(Clone)]
pub struct Overlay {
    pub name: String,
    /// As the option `lowerdir` takes them.
    pub lowers: String,
}

pub fn mount(kind: &str, target: &str, flags: MountFlags, options: &str) -> Result<()> {
    mount::mount(kind, target, kind, flags, CString::new(options)?.as_c_str())
        .with_context(|| format!("cannot mount {kind} on {target}"))
}

/// Mounts a file system without attaching it anywhere.
pub fn detached(kind: &str, source: &Path, flags: &[&str]) -> Result<OwnedFd> {
    let attempt = || {
        let context = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_set_string(&context, "source", source)?;
        for flag in flags {
            fsconfig_set_flag(&context, *flag)?;
        }
        fsconfig_create(&context)?;
        fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())
    };
    attempt().with_context(|| format!("cannot mount {source:?} as {kind}"))
}

/// A detached mount of a folder, without the mounts below it.
pub fn clone_folder(folder: &Path) -> Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    mount::open_tree(CWD, folder, flags).with_context(|| format!("cannot open {folder:?}"))
}

/// Attaches a detached mount on a new folder.
pub fn place(mount: impl AsFd, target: &str) -> Result<()> {
    fs::create_dir(target)?;
    place_on(mount, target)
}

pub fn place_on(mount: impl AsFd, target: &str) -> Result<()> {
    mount::move_mount(mount, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
        .with_context(|| format!("cannot attach a mount on {target}"))
}

/// Shifts the ids of a detached mount into a user namespace, and attaches it on a new folder.
///
/// Files keep ids 0 to 65535 on disk, so one template serves every id range, and so does a copy of
/// a disk.
pub fn place_mapped(mount: OwnedFd, users: BorrowedFd, target: &str) -> Result<()> {
    map_ids(mount.as_fd(), users)
        .context("cannot map ids: needs Linux 5.19 and ext4, XFS or Btrfs")?;
    place(mount, target)
}

pub fn overlay_target(name: &str) -> String {
    if name == "root" { name.to_owned() } else { format!("root/{name}") }
}

/// Lays the folder `name` of the disk that is mounted at `disk` over `lowers`.
pub fn overlay(name: &str, lowers: &str, kind: Kind) -> Result<()> {
    let own = match kind {
        // Without redirects, renaming a folder of the template fails.
        Kind::Lasting => "redirect_dir=on",
        // This is the only class of attributes that is open to a user namespace, and the kernel
        // allows no redirects with it.
        Kind::Rootless => "userxattr",
        // Without `xino`, folders are numbered as they are first visited, which would tell a
        // sandbox where an earlier one had looked.
        Kind::Volatile => "redirect_dir=on,volatile,xino=on",
    };
    // The last two are stated because a kernel's defaults would change what a disk holds.
    let options = format!(
        "lowerdir={lowers},upperdir=disk/{name},workdir=disk/{name}.work,\
         {own},index=off,metacopy=off"
    );
    mount("overlay", &overlay_target(name), MountFlags::NODEV, &options)
}

/// Makes the folder `root`. `attach` mounts each lower folder under the name that it is given.
pub fn attach_lowers(
    layers: &[Layer],
    attach: impl Fn(&Path, &str) -> Result<()>,
) -> Result<Vec<Overlay>> {
    fs::create_dir("root")?;
    let attach_all = |(number, Layer { name, lowers }): (usize, &Layer)| {
        // Short, because all of an overlay's options must fit one page.
        let names: Vec<_> = (0..lowers.len()).map(|index| format!("{number}.{index}")).collect();
        lowers.iter().zip(&names).try_for_each(|(lower, name)| attach(lower, name))?;
        Ok(Overlay { name: name.clone(), lowers: names.join(":") })
    };
    layers.iter().enumerate().map(attach_all).collect()
}

pub fn attach_mapped_lowers(layers: &[Layer], users: BorrowedFd) -> Result<Vec<Overlay>> {
    attach_lowers(layers, |lower, name| place_mapped(clone_folder(lower)?, users, name))
}

pub fn stack(overlays: &[Overlay], kind: Kind) -> Result<()> {
    overlays.iter().try_for_each(|Overlay { name, lowers }| overlay(name, lowers, kind))
}

/// A detached mount for `/dev`.
pub fn empty_dev() -> Result<OwnedFd> {
    let attempt = || {
        let context = fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        let options = [("source", "tmpfs"), ("mode", "755"), ("size", "64k"), ("nr_inodes", "256")];
        for (name, value) in options {
            fsconfig_set_string(&context, name, value)?;
        }
        fsconfig_create(&context)?;
        let flags = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NOATIME;
        fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, flags)
    };
    attempt().context("cannot mount /dev")
}

/// The same with its nodes, which only the host's root can make.
pub fn dev_with_nodes() -> Result<OwnedFd> {
    let dev = empty_dev()?;
    let umask = rustix::process::umask(Mode::empty());
    for (name, major, minor) in DEVICES {
        let number = rustix::fs::makedev(major, minor);
        rustix::fs::mknodat(&dev, name, FileType::CharacterDevice, Mode::from(0o666), number)?;
    }
    rustix::process::umask(umask);
    Ok(dev)
}

pub fn place_dev(dev: OwnedFd) -> Result<()> {
    place_on(dev, "root/dev")
}

/// Completes `root/dev`. `tty_group` is the owner of terminals as the caller sees it.
pub fn finish_dev(tty_group: u32, memory_mib: u64) -> Result<()> {
    for folder in ["root/dev/pts", "root/dev/shm"] {
        fs::create_dir(folder)?;
    }
    let _ = fs::remove_file("root/dev/ptmx");
    LINKS.iter().try_for_each(|(name, target)| symlink(target, format!("root/dev/{name}")))?;
    let terminals =
        format!("newinstance,ptmxmode=0666,mode=0620,max={MAX_TERMINALS},gid={tty_group}");
    mount(
        "devpts",
        "root/dev/pts",
        MountFlags::NOSUID | MountFlags::NOEXEC | MountFlags::NOATIME,
        &terminals,
    )?;
    // Shared memory outlives the processes that the OOM killer ends, so it must not fill the limit.
    let shared = format!("mode=1777,size={}m,nr_inodes=16384", memory_mib / 2);
    mount("tmpfs", "root/dev/shm", PLAIN | MountFlags::NOATIME, &shared)
}

/// Covers the kernel's boot id, which clones and neighbours share, with a file of our own.
pub fn cover_boot_id() -> Result<()> {
    let own = format!("root{BOOT_ID}");
    File::create(&own)?;
    show_as_boot_id(&own)
}

pub fn show_as_boot_id(file: &str) -> Result<()> {
    mount::mount_bind(file, format!("root/proc/{BOOT_ID_IN_PROC}")).context("cannot cover boot_id")
}

/// Mounts an ext4 workspace, detached, and readies it if it is new.
pub fn open_workspace(device: &Path) -> Result<OwnedFd> {
    let workspace = detached("ext4", device, &["noinit_itable", "discard"])?;
    // A new workspace should look empty, and suit whichever user a template runs as.
    if rustix::fs::unlinkat(&workspace, "lost+found", AtFlags::REMOVEDIR).is_ok() {
        rustix::fs::chmodat(&workspace, ".", Mode::from(0o777), AtFlags::empty())?;
    }
    Ok(workspace)
}

pub fn place_volume(volume: OwnedFd, target: &str) -> Result<()> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let target = rustix::fs::open(target, flags, Mode::empty()).context("it is not a folder")?;
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    mount::move_mount(volume, "", target, "", flags).context("cannot attach the volume")
}

/// Mounted over the kernel's `boot_id`.
pub const BOOT_ID: &str = "/dev/.boot_id";
