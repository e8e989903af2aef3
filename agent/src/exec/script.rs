//! The file from which an exec's code runs.
//!
//! It lies in the working directory, where a program looks for whatever is beside it, and goes when
//! the program ends. Its sticky bit tells one that a crash has left from a user's file of that name.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use simmer_protocol::Language;

use crate::account::Account;
use crate::files::SCRIPT;

const STICKY: u32 = 0o1000;
/// These are tried if the working directory is full or read-only.
const ELSEWHERE: [&str; 2] = ["/dev/shm", "/tmp"];

/// The numbers in the names of running programs.
#[derive(Default, Clone)]
pub struct Scripts(Rc<RefCell<BTreeSet<u32>>>);

pub struct Script {
    /// The first is the one to run.
    paths: Vec<PathBuf>,
    number: u32,
    all: Scripts,
}

fn extensions(language: Language, code: &str) -> &'static [&'static str] {
    let may_be_module = || ["import", "export", "await"].iter().any(|word| code.contains(word));
    match language {
        Language::Python | Language::Ipython => &["py"],
        // Only Node can tell which it is, and its driver may have no right to rename the file.
        Language::Javascript if may_be_module() => &["cjs", "mjs"],
        Language::Javascript => &["cjs"],
        _ => &["sh"],
    }
}

fn remove_if_ours(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|found| found.is_file() && found.mode() & STICKY != 0)
        && fs::remove_file(path).is_ok()
}

fn create(path: &Path) -> io::Result<File> {
    match File::options().write(true).create_new(true).mode(STICKY | 0o644).open(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists && remove_if_ours(path) => {
            create(path)
        }
        created => created,
    }
}

impl Scripts {
    pub fn write(
        &self,
        folder: &str,
        language: Language,
        code: &str,
        owner: &Account,
    ) -> io::Result<Script> {
        let write = |folder| self.write_in(folder, extensions(language, code), code, owner);
        write(folder).or_else(|error| ELSEWHERE.iter().find_map(|it| write(it).ok()).ok_or(error))
    }

    fn write_in(
        &self,
        folder: &str,
        extensions: &[&str],
        code: &str,
        owner: &Account,
    ) -> io::Result<Script> {
        for number in (1..1000).filter(|number| self.0.borrow_mut().insert(*number)) {
            let mut script = Script { paths: Vec::new(), number, all: self.clone() };
            let written = extensions.iter().try_for_each(|extension| {
                let path = Path::new(folder).join(format!("{SCRIPT}{number}.{extension}"));
                let mut file = create(&path)?;
                script.paths.push(path);
                // Its owner does not matter where that is refused.
                let _ = (owner.uid != 0).then(|| fchown(&file, Some(owner.uid), Some(owner.gid)));
                file.write_all(code.as_bytes())
            });
            match written {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                written => return written.map(|()| script),
            }
        }
        Err(ErrorKind::AlreadyExists.into())
    }
}

impl Script {
    pub fn path(&self) -> String {
        self.paths[0].to_string_lossy().into_owned()
    }
}

impl Drop for Script {
    fn drop(&mut self) {
        self.paths.iter().for_each(|path| _ = remove_if_ours(path));
        self.all.0.borrow_mut().remove(&self.number);
    }
}
