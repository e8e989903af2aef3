//! Reading a tar archive that may be hostile.
//!
//! The `tar` crate only decodes headers here. Its reader holds extended headers of any size in
//! memory, and cuts their values at newline bytes, which file capabilities can contain.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::Timespec;
use tar::{EntryType, GnuExtSparseHeader, GnuSparseHeader, Header};

use super::TooLarge;

const BLOCK: u64 = 512;
const MAX_EXTENSION: u64 = 1 << 20;
const MAX_EXTENTS: usize = 1 << 16;
const CUT: &str = "it is not a whole tar archive";

type Records = BTreeMap<Vec<u8>, Vec<u8>>;

pub struct Entry {
    pub kind: EntryType,
    pub path: PathBuf,
    pub link: PathBuf,
    pub mode: u32,
    pub owner: [u64; 2],
    pub modified: Timespec,
    records: Records,
    size: u64,
    /// The offset and length of each part of the file that is not a hole.
    extents: Vec<(u64, u64)>,
}

impl Entry {
    pub fn xattrs(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let records = self.records.iter();
        records.filter_map(|(key, value)| Some((key.strip_prefix(b"SCHILY.xattr.")?, &value[..])))
    }
}

/// What an archive may still expand to.
pub struct Budget(u64);

impl Budget {
    pub fn spend(&mut self, bytes: u64) -> Result<()> {
        self.0 = self.0.checked_sub(bytes).ok_or(TooLarge)?;
        Ok(())
    }
}

pub struct Archive<R> {
    source: R,
    /// What is left of the last entry, with its padding.
    unread: u64,
    pub budget: Budget,
}

impl<R: BufRead> Archive<R> {
    pub fn new(source: R, limit: u64) -> Self {
        Self { source, unread: 0, budget: Budget(limit) }
    }

    pub fn next_entry(&mut self) -> Result<Option<Entry>> {
        let mut records = Records::new();
        // An entry has at most one extension of each kind, but global ones can go on for ever.
        for _ in 0..8 {
            let Some(header) = self.header()? else {
                ensure!(records.is_empty(), CUT);
                return Ok(None);
            };
            let key: &[u8] = match header.entry_type() {
                EntryType::GNULongName => b"path",
                EntryType::GNULongLink => b"linkpath",
                EntryType::XHeader | EntryType::XGlobalHeader => b"",
                _ => return self.entry(&header, records).map(Some),
            };
            let size = header.entry_size().context(CUT)?;
            ensure!(size <= MAX_EXTENSION, "an extended header is larger than 1 MiB");
            self.budget.spend(size)?;
            let mut data = vec![0; size as usize];
            self.source.read_exact(&mut data).context(CUT)?;
            self.unread = size.next_multiple_of(BLOCK) - size;
            if header.entry_type() == EntryType::XHeader {
                parse_records(&data, &mut records).context("an extended header is damaged")?;
            } else if !key.is_empty() {
                data.truncate(data.iter().position(|byte| *byte == 0).unwrap_or(data.len()));
                records.insert(key.into(), data);
            }
        }
        bail!("an entry has too many extended headers")
    }

    fn header(&mut self) -> Result<Option<Header>> {
        let unread = std::mem::take(&mut self.unread);
        let skipped = io::copy(&mut (&mut self.source).take(unread), &mut io::sink())?;
        // Some writers leave out the last padding, as well as the end mark.
        ensure!(unread - skipped < BLOCK, CUT);
        if self.source.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let mut header = Header::new_old();
        self.source.read_exact(header.as_mut_bytes()).context(CUT)?;
        if header.as_bytes().iter().all(|byte| *byte == 0) {
            return Ok(None);
        }
        let stated = header.cksum().ok();
        header.set_cksum();
        ensure!(stated == header.cksum().ok(), CUT);
        Ok(Some(header))
    }

    fn entry(&mut self, header: &Header, records: Records) -> Result<Entry> {
        let record = |key: &str| records.get(key.as_bytes()).map(Vec::as_slice);
        let number = |key: &str, fallback: io::Result<u64>| match record(key) {
            Some(digits) => decimal(digits).with_context(|| format!("an entry's {key} is damaged")),
            None => fallback.context(CUT),
        };
        let to_path = |bytes: &[u8]| PathBuf::from(OsStr::from_bytes(bytes));
        let (name, link) = (header.path_bytes(), header.link_name_bytes().unwrap_or_default());
        let name = record("GNU.sparse.name").or(record("path")).unwrap_or(&name);
        let link = record("linkpath").unwrap_or(&link);
        ensure!(name.len().max(link.len()) < 4096, "a path is longer than 4095 bytes");
        let kind = match header.entry_type() {
            EntryType::Regular if name.ends_with(b"/") => EntryType::Directory,
            EntryType::Continuous | EntryType::GNUSparse => EntryType::Regular,
            kind => kind,
        };
        // As in Go's reader, which most images have passed through, these have no data.
        let is_bare = kind.is_dir() || kind.is_symlink() || kind.is_hard_link();
        let stored = if is_bare { 0 } else { number("size", header.entry_size())? };
        self.unread = stored.checked_next_multiple_of(BLOCK).ok_or(TooLarge)?;
        let (size, extents) = match header.as_gnu() {
            Some(gnu) if header.entry_type().is_gnu_sparse() => {
                (gnu.real_size().context(CUT)?, self.gnu_extents(gnu)?)
            }
            _ if record("GNU.sparse.major") == Some(b"1") => {
                (number("GNU.sparse.realsize", Ok(0))?, self.pax_extents()?)
            }
            _ if record("GNU.sparse.size").is_some() => bail!("its sparse format is too old"),
            _ => (stored, vec![(0, stored)]),
        };
        self.budget.spend(size.max(stored))?;
        let is_inside = |(at, length): &(u64, u64)| at.saturating_add(*length) <= size;
        let total = extents.iter().fold(0u64, |sum, (_, length)| sum.saturating_add(*length));
        ensure!(extents.iter().all(is_inside) && total <= self.unread, "a sparse map is damaged");
        let seconds = Timespec { tv_sec: header.mtime().unwrap_or(0) as i64, tv_nsec: 0 };
        Ok(Entry {
            kind,
            path: to_path(name),
            link: to_path(link),
            mode: header.mode().context(CUT)? & 0o7777,
            // Some writers leave the owner blank.
            owner: [number("uid", header.uid().or(Ok(0)))?, number("gid", header.gid().or(Ok(0)))?],
            modified: record("mtime").and_then(parse_time).unwrap_or(seconds),
            size,
            extents,
            records,
        })
    }

    fn gnu_extents(&mut self, header: &tar::GnuHeader) -> Result<Vec<(u64, u64)>> {
        let read = |parts: &[GnuSparseHeader]| -> io::Result<Vec<_>> {
            let parts = parts.iter().filter(|part| !part.is_empty());
            parts.map(|part| Ok((part.offset()?, part.length()?))).collect()
        };
        let (mut extents, mut goes_on) = (read(&header.sparse)?, header.is_extended());
        while goes_on {
            let mut more = GnuExtSparseHeader::new();
            self.budget.spend(BLOCK)?;
            self.source.read_exact(more.as_mut_bytes()).context(CUT)?;
            extents.extend(read(more.sparse())?);
            ensure!(extents.len() <= MAX_EXTENTS, "a sparse file has too many parts");
            goes_on = more.is_extended();
        }
        Ok(extents)
    }

    /// Reads the count, offsets and lengths that come, one to a line, before the data.
    fn pax_extents(&mut self) -> Result<Vec<(u64, u64)>> {
        let mut map = (&mut self.source).take(self.unread);
        let mut number = || {
            let mut line = Vec::new();
            (&mut map).take(21).read_until(b'\n', &mut line)?;
            decimal(line.trim_ascii_end()).context("a sparse map is damaged")
        };
        let count = number()?;
        ensure!(count <= MAX_EXTENTS as u64, "a sparse file has too many parts");
        let extents = (0..count).map(|_| Ok((number()?, number()?))).collect::<Result<_>>()?;
        let mut padding = vec![0; (map.limit() % BLOCK) as usize];
        map.read_exact(&mut padding).context(CUT)?;
        self.unread = map.limit();
        Ok(extents)
    }

    /// Writes the contents of the entry that was read last.
    pub fn copy(&mut self, entry: &Entry, file: &File) -> Result<()> {
        for &(mut offset, length) in &entry.extents {
            let end = offset + length;
            while offset < end {
                let data = self.source.fill_buf()?;
                ensure!(!data.is_empty(), CUT);
                let count = (end - offset).min(data.len() as u64);
                file.write_all_at(&data[..count as usize], offset)?;
                self.source.consume(count as usize);
                (offset, self.unread) = (offset + count, self.unread - count);
            }
        }
        if entry.extents != [(0, entry.size)] {
            file.set_len(entry.size)?;
        }
        Ok(())
    }

    /// Reads what follows the end mark, so that the source can report a fault of its own.
    pub fn finish(mut self) -> Result<()> {
        let mut rest = self.source.take(self.budget.0.saturating_add(MAX_EXTENSION + 1));
        self.budget.spend(io::copy(&mut rest, &mut io::sink())?.saturating_sub(MAX_EXTENSION))
    }
}

fn decimal(digits: &[u8]) -> Option<u64> {
    str::from_utf8(digits).ok()?.parse().ok()
}

fn parse_time(text: &[u8]) -> Option<Timespec> {
    let text = str::from_utf8(text).ok()?;
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    let nanoseconds: u32 = format!("{fraction:0<9.9}").parse().ok()?;
    Some(Timespec { tv_sec: seconds.parse().ok()?, tv_nsec: nanoseconds.into() })
}

/// Each record is `<length> <key>=<value>\n`.
fn parse_records(mut data: &[u8], records: &mut Records) -> Option<()> {
    while data.first().is_some_and(|byte| *byte != 0) {
        let space = data.iter().position(|byte| *byte == b' ')?;
        let record;
        (record, data) = data.split_at_checked(decimal(&data[..space])? as usize)?;
        let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
        let equals = pair.iter().position(|byte| *byte == b'=')?;
        records.insert(pair[..equals].into(), pair[equals + 1..].into());
    }
    Some(())
}
