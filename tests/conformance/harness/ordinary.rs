//! Running the binary as a user who is not root.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use super::command::{simmer, simmer_at};

/// A user and group id that Debian gives to nobody.
pub const ORDINARY_USER: u32 = 65432;

/// The build folder may be closed to other users.
static REACHABLE: LazyLock<PathBuf> = LazyLock::new(|| {
    let (built, copy) =
        (PathBuf::from(simmer().get_program()), super::setting::RUN_DIR.join("simmer"));
    // Not written by this process, whose other threads' children would inherit it open.
    if fs::hard_link(&built, &copy).is_err() {
        super::run(Command::new("cp").arg(&built).arg(&copy)).success();
    }
    copy
});

/// Makes these folders the ordinary user's.
pub(super) fn give(folders: &[&Path]) {
    for folder in folders {
        fs::create_dir_all(folder).unwrap();
        chown(folder, Some(ORDINARY_USER), Some(ORDINARY_USER)).unwrap();
    }
}

/// The binary as root, or else as the ordinary user, with `folder` for a home.
pub fn simmer_as_owner_of(folder: &Path) -> Command {
    if !folder.metadata().is_ok_and(|found| found.uid() == ORDINARY_USER) {
        return simmer();
    }
    let mut command = simmer_at(&REACHABLE);
    command.uid(ORDINARY_USER).gid(ORDINARY_USER).current_dir("/");
    command.env("HOME", folder).env_remove("XDG_DATA_HOME");
    command
}
