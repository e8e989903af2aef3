//! A full host disk fails the call and spares the sandbox.

use std::fs::File;
use std::path::Path;
use std::process::Command;
use std::{panic, thread};

use rustix::fs::FallocateFlags;
use rustix::io::Errno;
use rustix::thread::UnshareFlags;
use serde_json::json;

use super::support::{listed, on_firecracker};
use crate::harness::{Gateway, Scratch, host, run};

/// Runs `test` on a thread whose mounts only it and its children see.
fn with_private_mounts(test: impl AsyncFnOnce() + Send) {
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
    thread::scope(|scope| scope.spawn(isolated).join().unwrap_or_else(|e| panic::resume_unwind(e)));
}

fn mount_small_disk(image: &Path, folder: &Path) {
    File::create(image).unwrap().set_len(3 << 30).unwrap();
    let lazy = "lazy_itable_init=1,lazy_journal_init=1";
    run(Command::new("mkfs.ext4").args(["-q", "-m", "0", "-E", lazy]).arg(image)).success();
    run(Command::new("mount").args(["-o", "loop,noinit_itable"]).arg(image).arg(folder)).success();
}

/// Reserves the rest of the disk, which writes nothing to it.
fn leave_free(folder: &Path, bytes: u64) {
    let filler = File::create(folder.join("filler")).unwrap();
    rustix::fs::syncfs(&filler).unwrap();
    let status = rustix::fs::statvfs(folder).unwrap();
    let size = status.f_bavail * status.f_frsize - bytes;
    let filled = rustix::fs::fallocate(filler, FallocateFlags::empty(), 0, size);
    assert!(matches!(filled, Ok(()) | Err(Errno::NOSPC)), "{filled:?}");
}

#[test]
fn snapshots_and_pauses_fail_with_507_and_the_sandbox_runs_on() {
    let (data, images) = (Scratch::new(), Scratch::new());
    with_private_mounts(async || {
        let builder = Gateway::builder().no_pool().data_dir(&data);
        mount_small_disk(&images.join("disk"), &data);
        let mut gateway = builder.stopped();
        gateway.restart().await;
        let sandbox = gateway.create(json!({})).await;
        sandbox.mark("spared").await;
        let fill = "yes | head -c 6M | tee /home/user/big >/dev/shm/big; sync; md5sum /dev/shm/big";
        let sum = sandbox.sh(fill).await;

        // Enough for the gateway's records, and far too little for an image.
        leave_free(&data, 2 << 20);
        gateway.post(&sandbox.route("snapshot"), json!({})).await.error(507, "disk_full");
        sandbox.assert_status("active").await;
        sandbox.finds("spared", true).await;
        assert_eq!(listed(&gateway, "/snapshots", "id").await, [""; 0]);
        assert_eq!(host::names(&data.join("snapshots")), [""; 0]);
        if on_firecracker() {
            sandbox.act("pause").await.error(507, "disk_full");
            sandbox.assert_status("active").await;
            sandbox.finds("spared", true).await;
        }

        // The failed attempts must not have made it forget which pages it has yet to save.
        leave_free(&data, 1 << 30);
        sandbox.pause().await;
        assert_eq!(sandbox.sh("md5sum /dev/shm/big").await, sum);
        sandbox.finds("spared", true).await;

        // With not one byte left, a delete is still the way out.
        leave_free(&data, 0);
        sandbox.delete().await;
        assert_eq!(gateway.sandbox_folders(), [""; 0]);
    });
}
