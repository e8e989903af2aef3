//! The files of an image on this host: in a folder, or in a tar archive that may be compressed.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{Mode, OFlags};
use simmer_runtime::compression::decompress;
use tokio_util::sync::CancellationToken;

use super::apply::Cancellable;
use super::manifest::MAX_DOCUMENT;
use crate::{Layers, TooLarge};

const MAX_MEMBERS: usize = 100_000;

pub enum Files {
    Folder(PathBuf),
    Archive(Arc<File>, HashMap<PathBuf, Member>),
}

pub enum Member {
    Data {
        offset: u64,
        size: u64,
    },
    /// Older versions of `docker save` store a repeated layer as a link.
    Link(PathBuf),
}

/// A range of a file.
pub struct Part {
    file: Arc<File>,
    offset: u64,
    pub size: u64,
}

impl Read for Part {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.size.min(buffer.len() as u64) as usize;
        let count = self.file.read_at(&mut buffer[..length], self.offset)?;
        (self.offset, self.size) = (self.offset + count as u64, self.size - count as u64);
        Ok(count)
    }
}

impl Files {
    pub fn open(
        path: &Path,
        layers: &Layers,
        limit: u64,
        cancel: &CancellationToken,
    ) -> Result<Self> {
        if path.is_dir() {
            return Ok(Self::Folder(path.into()));
        }
        let (mut file, mut magic) = (open_file(path)?, [0; 5]);
        if file.read_exact_at(&mut magic, 257).is_err() || &magic != b"ustar" {
            // Members are read out of order, which a compressed stream cannot do.
            let mut plain = layers.scratch_file()?;
            let mut source = Cancellable(decompress(BufReader::new(file))?, cancel).take(limit);
            let size = io::copy(&mut source, &mut plain).context("cannot decompress it")?;
            ensure!(size < limit, TooLarge);
            plain.rewind()?;
            file = plain;
        }
        let members = list(&file).ok().context("it is not a whole tar archive of an image")?;
        Ok(Self::Archive(Arc::new(file), members))
    }

    pub fn part(&self, name: &str) -> Result<Part> {
        let mut path = clean(Path::new(name));
        let (file, members) = match self {
            Self::Archive(file, members) => (file, members),
            Self::Folder(folder) => {
                let file = open_file(&folder.join(path))?;
                return Ok(Part { size: file.metadata()?.len(), file: Arc::new(file), offset: 0 });
            }
        };
        for _ in 0..8 {
            match members.get(&path) {
                Some(&Member::Data { offset, size }) => {
                    return Ok(Part { file: file.clone(), offset, size });
                }
                Some(Member::Link(target)) => path = target.clone(),
                None => break,
            }
        }
        bail!("it holds no {name:.200}")
    }

    pub fn document(&self, name: &str) -> Result<Vec<u8>> {
        let (mut part, mut bytes) = (self.part(name)?, Vec::new());
        ensure!(part.size <= MAX_DOCUMENT, "{name:.200} is larger than {} MiB", MAX_DOCUMENT >> 20);
        part.read_to_end(&mut bytes).with_context(|| format!("cannot read {name:.200}"))?;
        Ok(bytes)
    }
}

fn open_file(path: &Path) -> Result<File> {
    // Opening a pipe would otherwise block.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = rustix::fs::open(path, flags, Mode::empty());
    let file = File::from(file.with_context(|| format!("cannot open {path:?}"))?);
    ensure!(file.metadata()?.is_file(), "{path:?} is not a file");
    Ok(file)
}

fn list(file: &File) -> Result<HashMap<PathBuf, Member>> {
    let mut members = HashMap::new();
    for entry in tar::Archive::new(file).entries_with_seek()? {
        let entry = entry?;
        let path = clean(&entry.path()?);
        let member = match entry.link_name()? {
            Some(target) if entry.header().entry_type().is_symlink() => {
                Member::Link(clean(&path.with_file_name("").join(target)))
            }
            Some(target) => Member::Link(clean(&target)),
            None => Member::Data { offset: entry.raw_file_position(), size: entry.size() },
        };
        members.insert(path, member);
        ensure!(members.len() <= MAX_MEMBERS);
    }
    Ok(members)
}

/// A relative path that cannot climb out.
fn clean(path: &Path) -> PathBuf {
    let mut clean = PathBuf::new();
    for part in path.components() {
        match part {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir => drop(clean.pop()),
            _ => {}
        }
    }
    clean
}
