//! Gathering the files that one step copies or mounts.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use glob::{MatchOptions, Pattern};
use sha2::{Digest, Sha256};
use simmer_protocol::absolute;
use simmer_runtime::compression::decompress;
use tar::{EntryType, Header};

use crate::{Layers, Stack, wildcards};

const CAPABILITIES: &str = "security.capability";

#[derive(Default)]
pub struct Wanted {
    /// What `paths` are in: a context, or a stage's layers.
    pub stack: Stack,
    pub paths: Vec<String>,
    pub files: Vec<InlineFile>,
    pub keeps_owners: bool,
    pub keeps_links: bool,
    pub keeps_parents: bool,
    pub excluded: Vec<String>,
    /// Whether those of `paths` that are tar archives stand for what they hold.
    pub unpacks: bool,
    pub max_bytes: u64,
}

/// A file that is in no layer.
pub struct InlineFile {
    pub name: String,
    pub file: File,
    pub mode: u32,
    pub unpacks: bool,
}

pub struct Selection {
    /// A tar archive, at its start. A folder's contents are at the top, as is each file.
    pub archive: File,
    /// This covers names, owners, modes and contents, but not times.
    pub digest: String,
    pub is_one_file: bool,
}

impl InlineFile {
    pub fn of_text(layers: &Layers, name: &str, text: &str, mode: u32) -> Result<Self> {
        let mut file = layers.scratch_file()?;
        file.write_all(text.as_bytes())?;
        Ok(Self { name: name.into(), file, mode, unpacks: false })
    }
}

/// Blocks.
pub fn select(layers: &Layers, wanted: &Wanted) -> Result<Selection> {
    let excluded = wanted
        .excluded
        .iter()
        .map(|text| Pattern::new(text).with_context(|| format!("cannot read {text:?}")));
    let mut packer = Packer {
        tar: tar::Builder::new(BufWriter::new(layers.scratch_file()?)),
        hash: Sha256::new(),
        bytes: 0,
        first_names: HashMap::new(),
        excluded: excluded.collect::<Result<_>>()?,
        wanted,
    };
    // For each source, whether it is a single file.
    let mut singles = Vec::new();
    for InlineFile { name, file, mode, unpacks } in &wanted.files {
        let is_unpacked = *unpacks && packer.unpack(file)?;
        singles.push(!is_unpacked);
        if !is_unpacked {
            let mut header = Header::new_gnu();
            header.set_metadata(&file.metadata()?);
            header.set_mode(*mode);
            let mut file = file;
            file.rewind()?;
            packer.append(header, Path::new(name), None, file)?;
        }
    }
    if !wanted.paths.is_empty() {
        layers.read(&wanted.stack, || {
            for source in &wanted.paths {
                for path in matches(source, wanted.keeps_parents)? {
                    singles.push(
                        packer
                            .add_source(&path, source)
                            .with_context(|| format!("cannot copy {path:?}"))?,
                    );
                }
            }
            Ok(())
        })?;
    }
    let mut archive = packer.tar.into_inner()?.into_inner()?;
    archive.rewind()?;
    Ok(Selection {
        archive,
        digest: hex::encode(packer.hash.finalize()),
        is_one_file: singles == [true],
    })
}

/// A pattern may match nothing.
fn matches(source: &str, may_descend: bool) -> Result<Vec<PathBuf>> {
    let path = absolute("/", source);
    if fs::symlink_metadata(&path).is_ok() {
        return Ok(vec![path.into()]);
    }
    ensure!(
        path.contains(['*', '?', '[']),
        "there is no {source:?} to copy. Is it in .dockerignore?"
    );
    wildcards::find(Path::new("/"), &path, may_descend)
}

struct Packer<'a> {
    tar: tar::Builder<BufWriter<File>>,
    hash: Sha256,
    bytes: u64,
    /// The name under which each of a source's files with several was added, by device and inode.
    first_names: HashMap<(u64, u64), PathBuf>,
    excluded: Vec<Pattern>,
    wanted: &'a Wanted,
}

impl Packer<'_> {
    /// Returns whether it is a single file.
    fn add_source(&mut self, path: &Path, source: &str) -> Result<bool> {
        // A later source may replace a file of this one.
        self.first_names.clear();
        let real = match self.wanted.keeps_links && path.is_symlink() {
            true => path.into(),
            false => path.canonicalize().context("it is a link that leads nowhere")?,
        };
        if self.wanted.keeps_parents {
            // A `/./` marks where the parents start.
            let start = absolute("/", source.split_once("/./").map_or("", |(start, _)| start));
            let name: PathBuf = path.iter().skip(Path::new(&start).iter().count()).collect();
            return self.add(&real, &name).map(|()| false);
        }
        let found = fs::symlink_metadata(&real)?;
        if found.is_dir() {
            return self.add_contents(&real, Path::new("")).map(|()| false);
        } else if self.wanted.unpacks && found.is_file() && self.unpack(&File::open(&real)?)? {
            return Ok(false);
        }
        self.add(&real, Path::new(path.file_name().unwrap_or_default())).map(|()| true)
    }

    fn add_contents(&mut self, folder: &Path, name: &Path) -> Result<()> {
        let names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name()));
        let mut names = names.collect::<Result<Vec<_>>>()?;
        names.sort();
        names.iter().try_for_each(|child| self.add(&folder.join(child), &name.join(child)))
    }

    fn add(&mut self, path: &Path, name: &Path) -> Result<()> {
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
        if self.excluded.iter().any(|pattern| pattern.matches_path_with(name, options)) {
            return Ok(());
        }
        let (found, mut header) = (fs::symlink_metadata(path)?, Header::new_gnu());
        header.set_metadata(&found);
        header.set_uid(if self.wanted.keeps_owners { found.uid().into() } else { 0 });
        header.set_gid(if self.wanted.keeps_owners { found.gid().into() } else { 0 });
        if found.is_file() {
            return self.add_file(header, path, name, &found);
        } else if found.is_symlink() {
            return self.append(header, name, Some(&fs::read_link(path)?), io::empty());
        } else if !found.is_dir() {
            return Ok(());
        } else if name != Path::new("") {
            self.append(header, name, None, io::empty())?;
        }
        self.add_contents(path, name)
    }

    /// A stage's file keeps its other names and its capabilities.
    fn add_file(
        &mut self,
        mut header: Header,
        path: &Path,
        name: &Path,
        found: &fs::Metadata,
    ) -> Result<()> {
        if self.wanted.keeps_owners && found.nlink() > 1 {
            let first =
                self.first_names.entry((found.dev(), found.ino())).or_insert(name.into()).clone();
            if first != name {
                header.set_entry_type(EntryType::Link);
                header.set_size(0);
                return self.append(header, name, Some(&first), io::empty());
            }
        }
        let mut value = [0; 64];
        if self.wanted.keeps_owners
            && let Ok(length) = rustix::fs::getxattr(path, CAPABILITIES, &mut value[..])
        {
            self.hash.update(&value[..length]);
            let key = format!("SCHILY.xattr.{CAPABILITIES}");
            self.tar.append_pax_extensions([(&*key, &value[..length])])?;
        }
        self.append(header, name, None, File::open(path)?)
    }

    /// Adds what it holds, if it is a tar archive.
    fn unpack(&mut self, mut file: &File) -> Result<bool> {
        file.rewind()?;
        let mut archive =
            tar::Archive::new(decompress(BufReader::new(file))?.take(self.wanted.max_bytes));
        let mut entries = archive.entries()?.peekable();
        if !matches!(entries.peek(), Some(Ok(_))) {
            return Ok(false);
        }
        let inside = |path: &Path| -> PathBuf {
            path.components()
                .filter(|part| matches!(part, std::path::Component::Normal(_)))
                .collect()
        };
        for entry in entries {
            let entry = entry.context("the archive is damaged, or too large")?;
            let (old, name, mut header) =
                (entry.header(), inside(&entry.path()?), Header::new_gnu());
            let kind = match old.entry_type() {
                EntryType::Continuous | EntryType::GNUSparse => EntryType::Regular,
                kind => kind,
            };
            let link = entry
                .link_name()?
                .map(|to| if kind.is_hard_link() { inside(&to) } else { to.into() });
            if name != Path::new("") && (kind.is_file() || kind.is_dir() || link.is_some()) {
                header.set_entry_type(kind);
                header.set_mode(old.mode()? & 0o7777);
                header.set_mtime(old.mtime().unwrap_or(0));
                header.set_uid(old.uid().unwrap_or(0).min(65534));
                header.set_gid(old.gid().unwrap_or(0).min(65534));
                header.set_size(if kind.is_file() { entry.size() } else { 0 });
                self.append(header, &name, link.as_deref(), entry)?;
            }
        }
        Ok(true)
    }

    fn append(
        &mut self,
        mut header: Header,
        name: &Path,
        link: Option<&Path>,
        data: impl Read,
    ) -> Result<()> {
        let size = header.size()?;
        self.bytes = self.bytes.saturating_add(size).saturating_add(4096);
        ensure!(
            self.bytes <= self.wanted.max_bytes,
            "it comes to over {} MiB",
            self.wanted.max_bytes >> 20
        );
        simmer_runtime::disk::check_room(self.tar.get_ref().get_ref())?;
        let facts = (header.entry_type(), header.mode()?, header.uid()?, header.gid()?, size);
        self.hash.update(format!("{name:?} {facts:?} {link:?}\n"));
        Ok(match link {
            Some(link) => self.tar.append_link(&mut header, name, link),
            None => {
                self.tar.append_data(&mut header, name, Hashing(data.take(size), &mut self.hash))
            }
        }?)
    }
}

struct Hashing<'a, R>(R, &'a mut Sha256);

impl<R: Read> Read for Hashing<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|length| self.1.update(&buffer[..*length]))
    }
}
