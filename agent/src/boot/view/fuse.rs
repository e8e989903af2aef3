//! The part of FUSE that a fixed tree of read-only files needs.
//!
//! A library would bring threads and a 16 MiB buffer, for every sandbox. The layouts are those of
//! `linux/fuse.h`. A node's id is its place in the tree, counted from 1.

use std::collections::VecDeque;
use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use rustix::io::Errno;

use super::files::{Node, Tree, is_shown};
use super::usage::Usage;

const LOOKUP: u32 = 1;
const FORGET: u32 = 2;
const GETATTR: u32 = 3;
const OPEN: u32 = 14;
const READ: u32 = 15;
const STATFS: u32 = 17;
const RELEASE: u32 = 18;
const INIT: u32 = 26;
const OPENDIR: u32 = 27;
const READDIR: u32 = 28;
const RELEASEDIR: u32 = 29;
const INTERRUPT: u32 = 36;
const BATCH_FORGET: u32 = 42;

const VERSION: [u32; 2] = [7, 31];
const DIRECT_IO: u64 = 1;
const HEADER: usize = 40;
/// Seconds for which the kernel may keep a name or its attributes.
const FOR_EVER: u64 = u32::MAX as u64;
/// How many open files keep the text that they began to read, so that it is not torn.
const KEPT_TEXTS: usize = 32;

pub struct Session {
    device: File,
    tree: Tree,
    opened: u64,
    texts: VecDeque<(u64, String)>,
}

fn words(values: &[u64]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_ne_bytes()).collect()
}

fn half_words(values: &[u32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_ne_bytes()).collect()
}

fn word_at(bytes: &[u8], offset: usize) -> u64 {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).map_or(0, |word| u64::from_ne_bytes(*word))
}

impl AsFd for Session {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.device.as_fd()
    }
}

impl Session {
    pub fn new(device: OwnedFd, tree: Tree) -> Self {
        // A request can be withdrawn between the poll and the read.
        let _ = rustix::io::ioctl_fionbio(&device, true);
        Self { device: device.into(), tree, opened: 0, texts: VecDeque::new() }
    }

    pub fn answer_one(&mut self, usage: &mut Usage) -> io::Result<()> {
        let mut request = [0; 8192];
        match self.device.read(&mut request) {
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::NotFound) => {
                return Ok(());
            }
            read => read?,
        };
        let [head, unique, id] = [0, 8, 16].map(|offset| word_at(&request, offset));
        let operation = (head >> 32) as u32;
        if matches!(operation, FORGET | BATCH_FORGET | INTERRUPT) {
            return Ok(());
        }
        let (errno, body) = match self.reply(operation, id, &request[HEADER..], usage) {
            Ok(body) => (0, body),
            Err(errno) => (-errno.raw_os_error(), Vec::new()),
        };
        let head = half_words(&[16 + body.len() as u32, errno as u32]);
        // It fails only if the caller has been killed.
        let _ = self.device.write(&[head, words(&[unique]), body].concat());
        Ok(())
    }

    fn reply(
        &mut self,
        operation: u32,
        id: u64,
        body: &[u8],
        usage: &mut Usage,
    ) -> Result<Vec<u8>, Errno> {
        // Only `INIT` has no node.
        let index = (id as usize).saturating_sub(1);
        let (path, node) = self.tree.0.get(index).ok_or(Errno::NOENT)?;
        let [handle, offset] = [0, 8].map(|at| word_at(body, at));
        let (offset, most) = (offset as usize, word_at(body, 16) as u32 as usize);
        Ok(match operation {
            INIT => [half_words(&VERSION), vec![0; 56]].concat(),
            LOOKUP => {
                let name = CStr::from_bytes_until_nul(body).map_err(|_| Errno::INVAL)?;
                let wanted = path.join(OsStr::from_bytes(name.to_bytes()));
                let found = self.tree.0.binary_search_by(|(path, _)| path.cmp(&wanted));
                let index = found.ok().filter(|_| is_shown(&wanted, usage)).ok_or(Errno::NOENT)?;
                [
                    words(&[index as u64 + 1, 0, FOR_EVER, FOR_EVER, 0]),
                    self.attributes(index, usage),
                ]
                .concat()
            }
            GETATTR => [words(&[FOR_EVER, 0]), self.attributes(index, usage)].concat(),
            OPEN => {
                self.opened += 1;
                words(&[self.opened, DIRECT_IO])
            }
            READ => {
                let kept = self.texts.iter().position(|(kept, _)| *kept == handle);
                let kept = kept.and_then(|at| self.texts.remove(at)).filter(|_| offset > 0);
                let text = kept.map_or_else(|| node.text(usage), |(_, text)| text);
                let part = text.bytes().skip(offset).take(most).collect();
                self.texts.push_front((handle, text));
                self.texts.truncate(KEPT_TEXTS);
                part
            }
            OPENDIR => words(&[0, 0]),
            READDIR => self.list(index, offset, most, usage),
            RELEASE | RELEASEDIR => Vec::new(),
            STATFS => [words(&[0; 5]), half_words(&[4096, 255, 4096]), vec![0; 28]].concat(),
            _ => return Err(Errno::NOSYS),
        })
    }

    fn attributes(&self, index: usize, usage: &Usage) -> Vec<u8> {
        let (mode, size) = match &self.tree.0[index].1 {
            Node::Folder => (libc::S_IFDIR | 0o555, 0),
            // Some programs read no more than this.
            _ => (libc::S_IFREG | 0o444, 4096 * u64::from(usage.most_cpus)),
        };
        let rest = half_words(&[0, 0, 0, mode, 1, 0, 0, 0, 4096, 0]);
        [words(&[index as u64 + 1, size, 0, 0, 0, 0]), rest].concat()
    }

    /// The entries of a folder, from the node at `start` on.
    fn list(&self, folder: usize, start: usize, most: usize, usage: &Usage) -> Vec<u8> {
        let (folder, mut entries) = (&self.tree.0[folder].0, Vec::new());
        for (index, (path, node)) in self.tree.0.iter().enumerate().skip(start) {
            let Some(name) =
                path.file_name().filter(|_| path.parent() == Some(folder) && is_shown(path, usage))
            else {
                continue;
            };
            let kind = if matches!(node, Node::Folder) { libc::DT_DIR } else { libc::DT_REG };
            let head =
                [words(&[index as u64 + 1; 2]), half_words(&[name.len() as u32, kind.into()])];
            let mut entry = [&head.concat(), name.as_bytes()].concat();
            entry.resize(entry.len().next_multiple_of(8), 0);
            if entries.len() + entry.len() > most {
                break;
            }
            entries.extend(entry);
        }
        entries
    }
}
