//! A small disk of a test's own, which it may fill.

use std::fs::File;
use std::path::Path;
use std::process::Command;

use rustix::fs::FallocateFlags;
use rustix::io::Errno;
use rustix::thread::UnshareFlags;

use super::run;
use super::runner::on_own_thread;

/// Runs `test` on a thread whose mounts only it and its children see.
pub fn with_private_mounts(test: impl AsyncFnOnce() + Send) {
    let isolated = || {
        #[expect(deprecated, reason = "only unsharing descriptors is unsound")]
        rustix::thread::unshare(UnshareFlags::NEWNS).unwrap();
        run(Command::new("mount").args(["--make-rprivate", "/"])).success();
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap()
            .block_on(test());
    };
    on_own_thread(isolated);
}

pub fn mount_small_disk(image: &Path, folder: &Path) {
    File::create(image).unwrap().set_len(3 << 30).unwrap();
    let lazy = "lazy_itable_init=1,lazy_journal_init=1";
    run(Command::new("mkfs.ext4").args(["-q", "-m", "0", "-E", lazy]).arg(image)).success();
    run(Command::new("mount").args(["-o", "loop,noinit_itable"]).arg(image).arg(folder)).success();
}

/// Reserves the rest of the disk, which writes nothing to it.
pub fn leave_free(folder: &Path, bytes: u64) {
    let filler = File::create(folder.join("filler")).unwrap();
    rustix::fs::syncfs(&filler).unwrap();
    let status = rustix::fs::statvfs(folder).unwrap();
    let size = (status.f_bavail * status.f_frsize).saturating_sub(bytes).max(1);
    let filled = rustix::fs::fallocate(filler, FallocateFlags::empty(), 0, size);
    assert!(matches!(filled, Ok(()) | Err(Errno::NOSPC)), "{filled:?}");
}
