//! Work on a mounted workspace, in a child whose root is that mount.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::Path;

use rustix::fs::{CWD, RenameFlags};
use rustix::io::Errno;
use simmer_protocol::contents::{Attributes, Operation, Stat, Task};
use simmer_protocol::names::{to_path, to_text};

use super::archive::complain;
use crate::files::DRAFT;
use crate::small_files::{open_regular, require_regular};

const MAX_ENTRIES: usize = 100_000;

/// Returns the exit code.
pub fn run(task: &Task) -> i32 {
    let fail = |error: io::Error| {
        let code = complain(&error);
        error.raw_os_error().unwrap_or(code)
    };
    perform(&to_path(&task.path), task.operation).map_or_else(fail, |()| 0)
}

fn perform(path: &Path, operation: Operation) -> io::Result<()> {
    // The sandbox's own files are not the caller's to see.
    if fs::metadata(".")?.dev() == fs::metadata("..")?.dev() {
        return Err(Errno::BUSY.into());
    }
    rustix::process::chroot(".")?;
    let mut output = File::from(rustix::stdio::stdout().try_clone_to_owned()?);
    let stats = match operation {
        Operation::Read => {
            let mut file = open_regular(path, File::options().read(true))?;
            return io::copy(&mut file, &mut output).map(drop);
        }
        Operation::List(depth) => list(path, depth)?,
        Operation::Remove => remove(path).map(|()| Vec::new())?,
        Operation::Stat => vec![stat(path)?],
        Operation::Set(attributes) => vec![set(path, attributes).and_then(|()| stat(path))?],
        Operation::MakeDir { attributes, with_parents } => {
            if with_parents {
                make_folders(path)?
            } else {
                make_folder(path)?
            }
            vec![set(path, attributes).and_then(|()| stat(path))?]
        }
        Operation::Write { attributes, replaces } => {
            vec![write(path, attributes, replaces).and_then(|()| stat(path))?]
        }
    };
    if operation.writes() {
        rustix::fs::syncfs(File::open("/")?)?;
    }
    output.write_all(&serde_json::to_vec(&stats)?)
}

fn stat(path: &Path) -> io::Result<Stat> {
    let own = fs::symlink_metadata(path)?;
    let times = [
        (own.atime(), own.atime_nsec()),
        (own.mtime(), own.mtime_nsec()),
        (own.ctime(), own.ctime_nsec()),
    ];
    Ok(Stat {
        path: to_text(path),
        size: own.len(),
        mode: own.mode(),
        uid: own.uid(),
        gid: own.gid(),
        times_ms: times
            .map(|(s, ns)| (s.max(0) as u64).saturating_mul(1000) + ns as u64 / 1_000_000),
        target: fs::read_link(path).ok().map(|target| to_text(&target)),
    })
}

fn list(path: &Path, depth: u32) -> io::Result<Vec<Stat>> {
    let (mut stats, mut folders) = (Vec::new(), vec![(path.to_owned(), 1)]);
    while let Some((folder, level)) = folders.pop() {
        for child in fs::read_dir(folder)? {
            let child = child?;
            if level < depth && child.file_type()?.is_dir() {
                folders.push((child.path(), level + 1));
            }
            // It may have gone since it was listed.
            stats.extend(stat(&child.path()));
            if stats.len() > MAX_ENTRIES {
                return Err(io::Error::other(format!("it has over {MAX_ENTRIES} entries")));
            }
        }
    }
    stats.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(stats)
}

fn remove(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path)?.is_dir() {
        true if path.parent().is_none() => Err(io::Error::other("the root cannot be removed")),
        true => fs::remove_dir_all(path),
        false => fs::remove_file(path),
    }
}

fn set(path: &Path, Attributes { uid, gid, mode }: Attributes) -> io::Result<()> {
    if uid.or(gid).is_some() {
        chown(path, uid, gid)?;
    }
    mode.map_or(Ok(()), |mode| fs::set_permissions(path, Permissions::from_mode(mode)))
}

/// What is new belongs to the owner of its folder.
fn inherit(path: &Path) -> io::Result<()> {
    let folder = fs::metadata(path.parent().unwrap_or(path))?;
    chown(path, Some(folder.uid()), Some(folder.gid()))
}

fn make_folder(path: &Path) -> io::Result<()> {
    fs::create_dir(path).and_then(|()| inherit(path))
}

fn make_folders(path: &Path) -> io::Result<()> {
    let missing: Vec<_> = path.ancestors().take_while(|folder| !folder.is_dir()).collect();
    // Another call may be making the same one.
    let make = |it: &Path| make_folder(it).or_else(|error| it.is_dir().then_some(()).ok_or(error));
    missing.into_iter().rev().try_for_each(make)
}

/// The file appears only once it is whole.
fn write(path: &Path, attributes: Attributes, replaces: bool) -> io::Result<()> {
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let (folder, old) = (path.parent().ok_or(Errno::ISDIR)?, fs::metadata(&path).ok());
    old.as_ref().map(require_regular).transpose()?;
    if old.is_some() && !replaces {
        return Err(Errno::EXIST.into());
    }
    make_folders(folder)?;
    let draft =
        folder.join(format!("{DRAFT}{:x}-{}", simmer_protocol::unix_ms(), std::process::id()));
    let mut file = File::create_new(&draft)?;
    let mut fill = || {
        let (mut input, mut length) = (io::stdin().lock(), [0; 4]);
        while input.read_exact(&mut length).map(|()| length != [0; 4])? {
            io::copy(&mut input.by_ref().take(u32::from_be_bytes(length).into()), &mut file)?;
        }
        match &old {
            Some(old) => {
                let (uid, gid, mode) = (Some(old.uid()), Some(old.gid()), Some(old.mode()));
                set(&draft, Attributes { uid, gid, mode })?;
            }
            None => inherit(&draft)?,
        }
        set(&draft, attributes).and_then(|()| file.sync_all())?;
        let flags = if replaces { RenameFlags::empty() } else { RenameFlags::NOREPLACE };
        Ok(rustix::fs::renameat_with(CWD, &draft, CWD, &path, flags)?)
    };
    fill().inspect_err(|_| drop(fs::remove_file(&draft)))
}
