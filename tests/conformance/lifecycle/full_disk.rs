//! A full host disk fails the call and spares the sandbox.

use std::path::Path;
use std::process::Command;
use std::{panic, thread};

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

fn mount_tmpfs(folder: &Path, options: &str) {
    run(Command::new("mount").args(["-t", "tmpfs", "-o", options, "tmpfs"]).arg(folder)).success();
}

/// Shrinking a tmpfs fills it without using memory.
fn leave_free(folder: &Path, bytes: u64) {
    let status = rustix::fs::statvfs(folder).unwrap();
    let used = (status.f_blocks - status.f_bfree) * status.f_frsize;
    mount_tmpfs(folder, &format!("remount,size={}", used + bytes));
}

#[test]
fn snapshots_and_pauses_fail_with_507_and_the_sandbox_runs_on() {
    let data = Scratch::new();
    let small = data.to_path_buf();
    with_private_mounts(async || {
        let builder = Gateway::builder().no_pool().data_dir(&data);
        mount_tmpfs(&small, "size=2g,mode=755");
        let mut gateway = builder.stopped();
        gateway.restart().await;
        let sandbox = gateway.create(json!({})).await;
        sandbox.mark("spared").await;
        let fill = "yes | head -c 16M | tee /home/user/big >/dev/shm/big; sync; cksum /dev/shm/big";
        let sum = sandbox.sh(fill).await;

        // Enough for the gateway's records, and far too little for an image.
        leave_free(&small, 4 << 20);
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
        leave_free(&small, 1 << 30);
        sandbox.pause().await;
        assert_eq!(sandbox.sh("cksum /dev/shm/big").await, sum);
        sandbox.finds("spared", true).await;

        // With not one byte left, a delete is still the way out.
        leave_free(&small, 0);
        sandbox.delete().await;
        assert_eq!(gateway.sandbox_folders(), [""; 0]);
    });
}
