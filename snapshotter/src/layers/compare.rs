//! Telling which of a sandbox's own files hide something that a new version of its template has changed.
//!
//! Layers hold whatever their builds made, so no link in them is followed.

use std::collections::{HashMap, HashSet};
use std::fs::{File, Metadata};
use std::io::Read;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use simmer_runtime::Image;

/// A version's files, as a sandbox sees them.
struct Tree {
    /// Each is where it is mounted, with its folders. The topmost of those is first.
    layers: Vec<(String, Vec<File>)>,
}

struct Entry<'a> {
    lower: &'a File,
    path: &'a str,
    metadata: Metadata,
}

fn open(lower: &File, path: &str, flags: OFlags) -> rustix::io::Result<File> {
    let confined = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::openat2(lower, format!(".{path}"), flags, Mode::empty(), confined).map(File::from)
}

impl Tree {
    fn of(image: &Image) -> Self {
        let layer = |layer: &simmer_runtime::Layer| {
            let seen_at =
                if layer.name == "root" { String::new() } else { format!("/{}", layer.name) };
            (seen_at, layer.lowers.iter().flat_map(File::open).collect())
        };
        Self { layers: image.layers.iter().rev().map(layer).collect() }
    }

    fn find<'a>(&'a self, path: &'a str) -> Option<Entry<'a>> {
        let within = |(seen_at, lowers): &'a (String, Vec<File>)| {
            Some((Path::new(path).starts_with(seen_at).then(|| &path[seen_at.len()..])?, lowers))
        };
        let (path, lowers) = self.layers.iter().find_map(within)?;
        for lower in lowers {
            let metadata = match open(lower, path, OFlags::PATH) {
                Err(Errno::NOENT) => continue,
                found => found.ok()?.metadata().ok()?,
            };
            // A device is how a layer says that it has deleted something.
            return (!metadata.file_type().is_char_device()).then_some(Entry {
                lower,
                path,
                metadata,
            });
        }
        None
    }
}

impl Entry<'_> {
    fn digest(&self) -> Option<blake3::Hash> {
        let mut hash = blake3::Hasher::new();
        if self.metadata.is_symlink() {
            let link = open(self.lower, self.path, OFlags::PATH).ok()?;
            hash.update(rustix::fs::readlinkat(link, "", []).ok()?.as_bytes());
        } else if self.metadata.is_file() {
            let file = open(self.lower, self.path, OFlags::RDONLY).ok()?;
            hash.update_reader(file.take(self.metadata.len())).ok()?;
        }
        Some(hash.finalize())
    }

    fn is_like(&self, other: &Self) -> bool {
        let [own, other_facts] = [self, other].map(|it| &it.metadata);
        let is_same_file = (own.dev(), own.ino()) == (other_facts.dev(), other_facts.ino());
        let outline =
            |it: &Metadata| (it.mode(), it.uid(), it.gid(), it.is_file().then_some(it.len()));
        is_same_file || (outline(own) == outline(other_facts) && self.digest() == other.digest())
    }
}

/// Keeps those of the paths `own` that hide a file which `new` has and `old` did not, or had otherwise. Those
/// that were `known` to hide one need only hide something still. Blocks.
pub fn hiding(own: Vec<String>, known: &[String], old: &Image, new: &Image) -> Vec<String> {
    let (old, new, mut folders) = (Tree::of(old), Tree::of(new), HashMap::new());
    let known: HashSet<_> = known.iter().collect();
    let mut hides = |path: &String| {
        let (folder, name) = path.rsplit_once('/')?;
        // Most of a sandbox's files are in folders of its own.
        folders
            .entry(folder.to_owned())
            .or_insert_with(|| new.find(folder).is_some())
            .then_some(())?;
        let entry = new.find(path)?;
        // The path of a folder that hides all of the template's ends in a slash.
        let is_changed = || !old.find(path).is_some_and(|before| before.is_like(&entry));
        (name.is_empty() || known.contains(path) || is_changed()).then_some(())
    };
    let mut paths: Vec<_> = own.into_iter().filter(|path| hides(path).is_some()).collect();
    paths.sort();
    paths
}
