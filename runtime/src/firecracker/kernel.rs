//! Turning a kernel, as a distribution ships it, into what Firecracker boots.

use std::collections::HashMap;
use std::fs;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::Tools;
use crate::compression::decompress;

pub const KERNEL: &str = "vmlinux";
pub const INITRAMFS: &str = "initramfs";

/// What the guest needs. One that is not among the modules is taken to be built in.
const MODULES: [&str; 9] = [
    "virtio_mmio",
    "virtio_blk",
    "virtio_net",
    "vmw_vsock_virtio_transport",
    "crc32c_generic",
    "ext4",
    "overlay",
    "vmgenid",
    "fuse",
];

pub fn unpack(tools: &Tools, agent: &[u8], folder: &Path) -> Result<()> {
    let image =
        fs::read(&tools.kernel).with_context(|| format!("cannot read {:?}", tools.kernel))?;
    let kernel = elf(image).with_context(|| format!("{:?} is not a kernel", tools.kernel))?;
    let mut available = HashMap::new();
    if let Some(modules) = &tools.modules {
        index(modules, &mut available).with_context(|| format!("cannot read {modules:?}"))?;
    }
    let mut modules = Vec::new();
    MODULES.iter().try_for_each(|name| collect(name, &mut available, &mut modules))?;

    fs::create_dir(folder)?;
    for (name, contents) in [(KERNEL, kernel), (INITRAMFS, initramfs(agent, &modules))] {
        fs::write(folder.join(name), contents)?;
        fs::set_permissions(folder.join(name), fs::Permissions::from_mode(0o444))?;
    }
    Ok(())
}

/// A `vmlinux` as it is, or the one inside a `bzImage`.
fn elf(image: Vec<u8>) -> Result<Vec<u8>> {
    if image.starts_with(b"\x7fELF") {
        return Ok(image);
    }
    // The offsets are those of the x86 boot protocol.
    if image.get(0x202..0x206) != Some(b"HdrS") || image.len() < 0x250 {
        bail!("it is neither a vmlinux nor a bzImage");
    }
    let field = |at: usize| u32::from_le_bytes([0, 1, 2, 3].map(|byte| image[at + byte])) as usize;
    let start = (usize::from(image[0x1f1]) + 1) * 512 + field(0x248);
    let payload = image.get(start..start + field(0x24c)).context("it is cut short")?;
    // Its last four bytes give the size, and would confuse a decoder that read on.
    let size = payload.last_chunk().map_or(0, |size| u32::from_le_bytes(*size));
    let mut kernel = Vec::new();
    decompress(payload)?.take(size.into()).read_to_end(&mut kernel)?;
    anyhow::ensure!(kernel.starts_with(b"\x7fELF"), "it is not packed with gzip, xz or zstd");
    Ok(kernel)
}

fn index(folder: &Path, available: &mut HashMap<String, PathBuf>) -> std::io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            index(&entry.path(), available)?;
        } else if let Some((name, _)) = entry.file_name().to_string_lossy().split_once(".ko") {
            available.insert(name.replace('-', "_"), entry.path());
        }
    }
    Ok(())
}

/// Appends a module after those that it depends on. A package that was only unpacked has no
/// `modules.dep`, so the dependencies come from the module itself.
fn collect(
    name: &str,
    available: &mut HashMap<String, PathBuf>,
    modules: &mut Vec<(String, Vec<u8>)>,
) -> Result<()> {
    let Some(path) = available.remove(&name.replace('-', "_")) else { return Ok(()) };
    let mut module = Vec::new();
    decompress(&fs::read(&path)?[..])?
        .read_to_end(&mut module)
        .with_context(|| format!("cannot unpack {path:?}"))?;
    let depends = module.split(|byte| *byte == 0).find_map(|text| text.strip_prefix(b"depends="));
    for dependency in String::from_utf8_lossy(depends.unwrap_or_default()).split(',') {
        collect(dependency, available, modules)?;
    }
    modules.push((name.into(), module));
    Ok(())
}

/// A cpio archive in the kernel's "newc" format.
fn initramfs(agent: &[u8], modules: &[(String, Vec<u8>)]) -> Vec<u8> {
    let mut archive = Vec::new();
    let mut add = |name: &str, mode: usize, [major, minor]: [usize; 2], data: &[u8]| {
        let fields =
            [archive.len(), mode, 0, 0, 1, 0, data.len(), 0, 0, major, minor, name.len() + 1, 0];
        archive.extend(b"070701");
        archive.extend(fields.iter().flat_map(|field| format!("{field:08x}").into_bytes()));
        for part in [format!("{name}\0").as_bytes(), data] {
            archive.extend_from_slice(part);
            archive.resize(archive.len().next_multiple_of(4), 0);
        }
    };
    add("dev", 0o040_755, [0, 0], b"");
    add("dev/console", 0o020_600, [5, 1], b"");
    add("init", 0o100_755, [0, 0], agent);
    add("modules", 0o040_755, [0, 0], b"");
    for (order, (name, module)) in modules.iter().enumerate() {
        add(&format!("modules/{order:02}-{name}"), 0o100_644, [0, 0], module);
    }
    add("TRAILER!!!", 0, [0, 0], b"");
    archive
}
