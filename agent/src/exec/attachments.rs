//! What follows an exec on its connection: files that last as long as the program, and its input.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{MemfdFlags, memfd_create};
use simmer_protocol::names::to_path;
use simmer_protocol::{Attachment, Failure, Frame, Request};

use crate::account::Account;
use crate::connection::Reader;
use crate::failure::{Explain, Result};
use crate::files::make_folders;

/// Dropping this removes them, so that a slot's root can serve again without a new mount.
#[derive(Default)]
pub struct Attached(Vec<PathBuf>);

fn create(path: &Path, mode: u32, owner: &Account) -> io::Result<File> {
    make_folders(path.parent().ok_or(io::ErrorKind::IsADirectory)?, owner)?;
    let _ = fs::remove_file(path);
    let file = File::options().write(true).create_new(true).mode(mode).open(path)?;
    if owner.uid != 0 {
        fchown(&file, Some(owner.uid), Some(owner.gid))?;
    }
    Ok(file)
}

fn cut_off() -> Failure {
    Failure::invalid("the input was cut off")
}

impl Attached {
    pub async fn receive(
        all: &[Attachment],
        folder: &str,
        owner: &Account,
        reader: &mut Reader,
    ) -> Result<Self> {
        let mut attached = Self::default();
        for Attachment { path, mode, size } in all {
            let (action, path) = (format!("write {path:?}"), Path::new(folder).join(to_path(path)));
            let (mut file, mut written) = (create(&path, *mode, owner).or_cannot(&action)?, 0);
            attached.0.push(path);
            while written < *size {
                let Some(Frame::Data(data)) = reader.next::<Request>().await.or_cannot(&action)?
                else {
                    return Err(cut_off());
                };
                file.write_all(&data).or_cannot(&action)?;
                written += data.len() as u64;
            }
        }
        Ok(attached)
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        self.0.iter().for_each(|path| _ = fs::remove_file(path));
    }
}

/// Gathers the whole input in a file, which programs can size, map and seek in. `None` if it is empty.
pub async fn receive_input(reader: &mut Reader) -> Result<Option<File>> {
    let (action, mut file) = ("keep the input", None::<File>);
    loop {
        match reader.next().await.or_cannot(action)? {
            Some(Frame::Data(data)) => {
                let file = match &mut file {
                    Some(file) => file,
                    None => file.insert(
                        memfd_create("input", MemfdFlags::CLOEXEC).or_cannot(action)?.into(),
                    ),
                };
                file.write_all(&data).or_cannot(action)?;
            }
            Some(Frame::Message(Request::CloseStdin)) => return Ok(file),
            _ => return Err(cut_off()),
        }
    }
}
