//! What a step changed, as an OCI layer.
//!
//! It compares two walks of the whole root. Reading the overlay's upper folder would be quicker,
//! but its marks are hidden from a user namespace, and the host may not mount a microVM's disk.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::process::{Pid, Signal};
use tar::{Builder, EntryType, Header};

const MOUNTED: [&str; 3] = ["/dev", "/proc", "/sys"];

/// No program can set a change time back.
#[derive(PartialEq)]
struct Stamp {
    inode: u64,
    changed: (i64, i64),
    is_folder: bool,
}

fn walk(except: &[PathBuf]) -> io::Result<BTreeMap<PathBuf, Stamp>> {
    let (mut stamps, mut folders) = (BTreeMap::new(), vec![PathBuf::from(".")]);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder)? {
            let (path, found) = entry.and_then(|entry| Ok((entry.path(), entry.metadata()?)))?;
            let has_meaning = found.is_dir() || found.is_file() || found.is_symlink();
            if has_meaning && !except.contains(&path) {
                folders.extend(found.is_dir().then(|| path.clone()));
                let changed = (found.ctime(), found.ctime_nsec());
                stamps
                    .insert(path, Stamp { inode: found.ino(), changed, is_folder: found.is_dir() });
            }
        }
    }
    Ok(stamps)
}

pub fn report(except: &[String]) -> io::Result<()> {
    let except = except.iter().map(String::as_str).chain(MOUNTED).flat_map(fs::canonicalize);
    let except: Vec<_> =
        except.map(|path| Path::new(".").join(path.strip_prefix("/").unwrap_or(&path))).collect();
    let before = walk(&except)?;
    // File times move in ticks, and the step's must differ from those just read.
    std::thread::sleep(Duration::from_millis(10));
    io::stderr().write_all(b"\n")?;
    io::copy(&mut io::stdin(), &mut io::sink())?;
    // To the kernel, group 1 means every process but the agent and the caller.
    let _ = rustix::process::kill_process_group(Pid::INIT, Signal::KILL);
    let after = walk(&except)?;

    let output = File::from(rustix::stdio::stdout().try_clone_to_owned()?);
    let mut layer = Builder::new(BufWriter::with_capacity(64 << 10, output));
    for path in before.keys().filter(|path| !after.contains_key(*path)) {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { continue };
        if after.get(parent).map_or(parent == Path::new("."), |stamp| stamp.is_folder) {
            let mut whiteout = OsString::from(".wh.");
            whiteout.push(name);
            let mut header = Header::new_gnu();
            header.set_size(0);
            header.set_mode(0);
            layer.append_data(&mut header, parent.join(whiteout), io::empty())?;
        }
    }
    let mut first_names = HashMap::new();
    for (path, _) in after.iter().filter(|(path, stamp)| before.get(*path) != Some(stamp)) {
        let found = fs::symlink_metadata(path)?;
        let is_shared = found.is_file() && found.nlink() > 1;
        let first =
            is_shared.then(|| *first_names.entry((found.dev(), found.ino())).or_insert(path));
        append(&mut layer, path, &found, first.filter(|first| *first != path))?;
    }
    layer.into_inner()?.flush()
}

fn append(
    layer: &mut Builder<impl Write>,
    path: &Path,
    found: &Metadata,
    same_as: Option<&PathBuf>,
) -> io::Result<()> {
    let mut header = Header::new_gnu();
    header.set_metadata(found);
    if let Some(first) = same_as {
        header.set_entry_type(EntryType::Link);
        header.set_size(0);
        return layer.append_link(&mut header, path, first);
    }
    if found.is_symlink() {
        return layer.append_link(&mut header, path, fs::read_link(path)?);
    }
    let attributes = extended_attributes(path);
    layer.append_pax_extensions(attributes.iter().map(|(name, value)| (&**name, &**value)))?;
    match found.is_dir() {
        true => layer.append_data(&mut header, path, io::empty()),
        false => {
            // The header has promised this many bytes.
            let contents = File::open(path)?.chain(io::repeat(0)).take(found.len());
            layer.append_data(&mut header, path, contents)
        }
    }
}

fn extended_attributes(path: &Path) -> Vec<(String, Vec<u8>)> {
    let mut names = [0; 4096];
    let length = rustix::fs::llistxattr(path, &mut names[..]).unwrap_or(0);
    let read = |name: &[u8]| {
        let (name, mut value) = (str::from_utf8(name).ok()?, vec![0; 4096]);
        let length = rustix::fs::lgetxattr(path, name, &mut value[..]).ok()?;
        value.truncate(length);
        Some((format!("SCHILY.xattr.{name}"), value))
    };
    names[..length]
        .split(|byte| *byte == 0)
        .filter(|name| !name.is_empty())
        .filter_map(read)
        .collect()
}
