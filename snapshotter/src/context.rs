//! The files that a build may copy from. They are stored as a layer, which no sandbox mounts.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Result, bail, ensure};
use sha2::{Digest, Sha256};
use simmer_runtime::compression::decompress;

use crate::layers::{inside, unpack};
use crate::{Invalid, Layers};

const MAX_BYTES: u64 = 4 << 30;

/// Knowing a context's id is not enough to use another team's.
pub fn key(team_id: &str, id: &str) -> String {
    Layers::key(None, &format!("context {team_id} {id}"))
}

/// Blocks.
pub fn store(layers: &Layers, key: &str, mut archive: File) -> Result<()> {
    if layers.touch(key) {
        return Ok(());
    }
    archive.rewind()?;
    let work = || unpack(BufReader::new(decompress(BufReader::new(archive))?), MAX_BYTES).map(drop);
    layers.add(&[], key, work).map_err(|error| match simmer_runtime::disk::is_full(&error) {
        true => error,
        false => Invalid(format!("cannot unpack the context: {error:#}")).into(),
    })
}

/// What one `copy` takes.
pub struct Selection {
    /// A tar archive, at its start. A folder's contents are at the top, as is each file.
    pub archive: File,
    /// Of names, modes and contents, but not of times.
    pub digest: String,
    pub is_one_file: bool,
}

/// Blocks.
pub fn select(layers: &Layers, key: &str, sources: &[String]) -> Result<Selection> {
    let archive = layers.scratch_file()?;
    let mut packer =
        Packer { tar: tar::Builder::new(BufWriter::new(archive)), hash: Sha256::new(), bytes: 0 };
    let mut is_one_file = false;
    inside(&layers.tree(key), || {
        let paths =
            sources.iter().map(|source| matches(source)).collect::<Result<Vec<_>>>()?.concat();
        is_one_file = matches!(&paths[..], [only] if !only.is_dir());
        paths.iter().try_for_each(|path| match path.file_name().filter(|_| !path.is_dir()) {
            Some(name) => packer.add(&path.canonicalize()?, Path::new(name)),
            None => packer.add_contents(path, Path::new("")),
        })
    })?;
    let mut archive = packer.tar.into_inner()?.into_inner()?;
    let digest = hex::encode(packer.hash.finalize());
    archive.rewind()?;
    Ok(Selection { archive, digest, is_one_file })
}

fn matches(source: &str) -> Result<Vec<PathBuf>> {
    let path = Path::new("/").join(source);
    ensure!(
        !path.components().any(|part| part == Component::ParentDir),
        "{source:?} is outside the context"
    );
    if path.exists() {
        return Ok(vec![path]);
    }
    let found: Vec<_> = glob::glob(&path.to_string_lossy().replace("**", "*"))
        .into_iter()
        .flatten()
        .flatten()
        .collect();
    if found.is_empty() {
        bail!("the context has no {source:?}");
    }
    Ok(found)
}

struct Packer<W: Write> {
    tar: tar::Builder<W>,
    hash: Sha256,
    bytes: u64,
}

impl<W: Write> Packer<W> {
    fn add_contents(&mut self, folder: &Path, name: &Path) -> Result<()> {
        let mut names = fs::read_dir(folder)?
            .map(|entry| Ok(entry?.file_name()))
            .collect::<Result<Vec<_>>>()?;
        names.sort();
        names.iter().try_for_each(|child| self.add(&folder.join(child), &name.join(child)))
    }

    fn add(&mut self, path: &Path, name: &Path) -> Result<()> {
        let (found, mut header) = (fs::symlink_metadata(path)?, tar::Header::new_gnu());
        header.set_metadata(&found);
        let (size, link) = (header.size()?, fs::read_link(path).ok());
        self.bytes += size + 4096;
        ensure!(self.bytes <= 2 * MAX_BYTES, "it names the same files too often");
        self.hash.update(format!("{name:?} {} {size} {link:?}\n", found.mode()));
        if let Some(link) = link {
            self.tar.append_link(&mut header, name, link)?;
        } else if found.is_dir() {
            self.tar.append_data(&mut header, name, io::empty())?;
            self.add_contents(path, name)?;
        } else {
            self.tar.append_data(&mut header, name, Hashing(File::open(path)?, &mut self.hash))?;
        }
        Ok(())
    }
}

struct Hashing<'a>(File, &'a mut Sha256);

impl io::Read for Hashing<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|length| self.1.update(&buffer[..*length]))
    }
}
