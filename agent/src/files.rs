//! File transfer.
//!
//! Files are read and written in place on the agent's one thread, so only regular files are
//! accepted: a FIFO or a device could block it for good.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, chown, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{Advice, CWD, RenameFlags};
use rustix::io::Errno;
use simmer_protocol::names::to_path;
use simmer_protocol::{
    CHUNK, Failure, FailureKind, Frame, Reply, Request, WRITEBACK_STEP, WriteFile,
};

use crate::account::Account;
use crate::connection::{Reader, Writer};
use crate::failure::{Explain, Result};
use crate::small_files::{open_regular, require_regular};

/// How the name of an unfinished upload starts, and how it ends if it is to replace a file.
pub const DRAFT: &str = ".simmer-upload-";
pub const REPLACES: &str = "~";
const MAX_FOLLOWED: u64 = 4 << 20;

pub fn make_folders(folder: &Path, owner: &Account) -> io::Result<()> {
    let missing: Vec<_> = folder.ancestors().take_while(|folder| !folder.exists()).collect();
    missing.into_iter().rev().try_for_each(|folder| {
        fs::create_dir_all(folder)?;
        chown(folder, Some(owner.uid), Some(owner.gid))
    })
}

pub async fn send(path: &str, writer: &mut Writer) -> Result<()> {
    let action = format!("read {path:?}");
    let mut file = open_regular(to_path(path), File::options().read(true)).or_cannot(&action)?;
    writer.message(&Reply::Reading).await.or_cannot(&action)?;
    let mut buffer = vec![0; CHUNK];
    loop {
        match file.read(&mut buffer).or_cannot(&action)? {
            0 => return Ok(()),
            length => writer.data(&buffer[..length]).await.or_cannot(&action)?,
        }
    }
}

pub async fn receive(request: &WriteFile, reader: &mut Reader) -> Result<()> {
    let action = format!("write {:?}", request.path);
    let owner = Account::find(&request.user)?;
    let mut draft = Draft::create(&to_path(&request.path), &owner).or_cannot(&action)?;
    if let Some(mode) = request.mode {
        draft.file.set_permissions(fs::Permissions::from_mode(mode)).or_cannot(&action)?;
    }
    let (mut size, mut flushing) = (0, 0);
    loop {
        match reader.next().await.or_cannot(&action)? {
            Some(Frame::Data(data)) => {
                draft.file.write_all(&data).or_cannot(&action)?;
                size += data.len() as u64;
                if request.durable && size - flushing >= WRITEBACK_STEP {
                    // On pages that are dirty, this only starts writing them out.
                    let _ = rustix::fs::fadvise(&draft.file, flushing, None, Advice::DontNeed);
                    flushing = size;
                }
            }
            Some(Frame::Message(Request::EndOfFile)) => break,
            _ => return Err(Failure::invalid("the upload was cut off")),
        }
    }
    match draft.commit(request) {
        Err(error) if request.only_new && error.kind() == io::ErrorKind::AlreadyExists => {
            Err(Failure {
                kind: FailureKind::Exists,
                message: format!("{:?} exists", request.path),
            })
        }
        committed => committed.or_cannot(&action),
    }
}

/// A file that replaces its target when whole, so a failed upload loses nothing.
struct Draft {
    file: File,
    path: PathBuf,
    target: PathBuf,
}

impl Draft {
    fn create(target: &Path, owner: &Account) -> io::Result<Self> {
        // Through symbolic links, as a shell's `>` would write.
        let target = fs::canonicalize(target).unwrap_or_else(|_| target.into());
        let old = fs::metadata(&target).ok();
        old.as_ref().map(require_regular).transpose()?;
        let folder = target.parent().ok_or(io::ErrorKind::IsADirectory)?;
        make_folders(folder, owner)?;
        let mut salt = [0; 8];
        rustix::rand::getrandom(&mut salt, rustix::rand::GetRandomFlags::empty())?;
        let mark = if old.is_some() { REPLACES } else { "" };
        let path = folder.join(format!("{DRAFT}{:x}{mark}", u64::from_ne_bytes(salt)));
        let draft = Self { file: File::create_new(&path)?, path, target };
        match old {
            Some(old) => {
                fchown(&draft.file, Some(old.uid()), Some(old.gid()))?;
                draft.file.set_permissions(old.permissions())?;
            }
            None => fchown(&draft.file, Some(owner.uid), Some(owner.gid))?,
        }
        Ok(draft)
    }

    fn commit(self, &WriteFile { durable, only_new, .. }: &WriteFile) -> io::Result<()> {
        if durable {
            self.file.sync_all()?;
        }
        let rename = |flags| {
            rustix::fs::renameat_with(CWD, &self.path, CWD, &self.target, flags)?;
            match self.target.parent() {
                Some(folder) if durable => File::open(folder)?.sync_all(),
                _ => Ok(()),
            }
        };
        let Some(old) = self.followable().filter(|_| !only_new) else {
            return rename(if only_new { RenameFlags::NOREPLACE } else { RenameFlags::empty() });
        };
        // Whoever follows the old file must see the change. The draft stands in while that is
        // rewritten, so the name never leads to half a file.
        match rename(RenameFlags::EXCHANGE) {
            // gVisor cannot exchange names. There, only growth is safe to write in place.
            Err(error) if Errno::from_io_error(&error) == Some(Errno::INVAL) => {
                let new = fs::read(&self.path)?;
                let is_written = has_grown(&old.1, &new) && rewrite(old, &new, durable).is_ok();
                return if is_written { Ok(()) } else { rename(RenameFlags::empty()) };
            }
            exchanged => exchanged?,
        }
        match fs::read(&self.target).and_then(|new| rewrite(old, &new, durable)) {
            Ok(()) => rename(RenameFlags::EXCHANGE),
            Err(_) => Ok(()),
        }
    }

    /// The file that is being replaced, with its contents, if it is a small text. A program or a
    /// library that is in use must not change under its user.
    fn followable(&self) -> Option<(File, Vec<u8>)> {
        let is_small =
            |found: &fs::Metadata| found.len() <= MAX_FOLLOWED && found.mode() & 0o111 == 0;
        let old = fs::metadata(&self.target).ok().filter(is_small)?;
        // Whoever has the old file open must not read what is meant for fewer.
        self.file.metadata().ok().filter(|new| is_small(new) && new.mode() == old.mode())?;
        let (mut file, mut text) =
            (open_regular(&self.target, File::options().read(true).write(true)).ok()?, Vec::new());
        file.read_to_end(&mut text).ok()?;
        (!text.contains(&0)).then_some((file, text))
    }
}

fn has_grown(old: &[u8], new: &[u8]) -> bool {
    new.len() > old.len() && new.starts_with(old)
}

fn rewrite((file, old): (File, Vec<u8>), new: &[u8], durable: bool) -> io::Result<()> {
    // What has only grown is appended to, as a log is.
    let kept = if has_grown(&old, new) { old.len() } else { 0 };
    file.set_len(kept as u64)?;
    file.write_all_at(&new[kept..], kept as u64)?;
    if durable { file.sync_all() } else { Ok(()) }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// How its name starts.
pub const SCRIPT: &str = ".simmer-code-";
