//! The images that builds start from.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use tar::EntryType;

use super::oci::{Image, Tar, digest};
use crate::harness::{Scratch, rootfs, run};

/// What `grep CapEff /proc/self/status` shows with the capability of [`capable_grep`].
pub const CAPABLE: &str = "CapEff: 0000000000000400";

/// An OCI layout, removed on drop.
pub struct Layout {
    /// For a build's `from`.
    pub name: String,
    pub folder: Scratch,
}

impl Layout {
    pub fn of(image: &Image) -> Self {
        let folder = Scratch::new();
        Self { name: image.write(&folder), folder }
    }

    pub fn new(layers: impl IntoIterator<Item = Tar>, defaults: Value) -> Self {
        Self::of(&Image::new(layers, defaults))
    }

    /// BusyBox, and above it a file `/edition`.
    pub fn edition(text: &str) -> Self {
        Self::new([busybox(), Tar::new().file("edition", text)], json!({}))
    }

    /// The suite's debootstrap root, less what only Node needs.
    pub fn debian() -> Self {
        let mut tar = Command::new("tar");
        tar.args(["-c", "--numeric-owner", "--exclude=libnode*", "--exclude=libicu*"]);
        let layer = tar.args(["--exclude=nodejs", "."]).current_dir(rootfs()).output().unwrap();
        assert!(layer.status.success(), "{}", String::from_utf8_lossy(&layer.stderr));
        let mut image = Image::new([], json!({}));
        image.config["rootfs"]["diff_ids"] = json!([digest(&layer.stdout)]);
        image.layers.push(layer.stdout);
        Self::of(&image)
    }
}

/// With the accounts `root` and `guest`.
pub fn busybox() -> Tar {
    Tar::busybox()
        .file("etc/passwd", "root:x:0:0::/root:/bin/sh\nguest:x:1234:1234::/home/guest:/bin/sh\n")
        .file("etc/group", "root:x:0:\nguest:x:1234:\n")
        .entry(EntryType::Directory, "tmp", 0o1777, b"")
}

/// Adds `/capable/grep`, which has `cap_net_bind_service=ep`.
pub fn capable_grep(tar: Tar) -> Tar {
    let capability = [0x0200_0001u32, 1 << 10, 0, 0, 0].map(u32::to_le_bytes).concat();
    let tar = tar.with("SCHILY.xattr.security.capability", capability);
    tar.file("capable/grep", super::oci::busybox_program())
}

/// Adds a program of the Debian root, with its libraries.
pub fn debian_program(tar: Tar, path: &str) -> Tar {
    let mut list = Command::new("chroot");
    list.arg(rootfs()).args(["/lib64/ld-linux-x86-64.so.2", "--list", path]);
    let listed = run(&mut list).success();
    let libraries = listed.split_whitespace().filter(|word| word.starts_with('/'));
    libraries.chain([path]).fold(tar, |tar, path| {
        // The loader is an absolute link, which here would lead out of the root.
        let source = &path.replace("/lib64/", "/lib/x86_64-linux-gnu/")[1..];
        tar.file(&path[1..], fs::read(rootfs().join(source)).unwrap())
    })
}
