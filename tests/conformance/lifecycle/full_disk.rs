//! Sandboxes cannot fill the host's disk. If something else does, the call fails and the sandbox is spared.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use rustix::fs::{IFlags, ioctl_getflags, ioctl_setflags};
use serde_json::json;

use super::support::{listed, saves_memory, team, text};
use crate::harness::disk::{leave_free, mount_small_disk, with_private_mounts};
use crate::harness::{Builder, Gateway, Sandbox, Scratch, Seed, eventually, host};
use crate::images::support::spec;

const FLOOR: u64 = 256 << 20;

fn on_small_disk(test: impl AsyncFnOnce(Builder, &Path) + Send) {
    let (data, images) = (Scratch::new(), Scratch::new());
    with_private_mounts(async || {
        let builder = Gateway::builder().no_pool().data_dir(&data);
        mount_small_disk(&images.join("disk"), &data);
        test(builder, &data).await;
    });
}

/// The sandbox is given its blocks while there is room, and writes to them when there is none.
async fn lose_writes(sandbox: &Sandbox, data: &Path) {
    sandbox.sh("fallocate -l 24M /promised; sync /promised").await;
    leave_free(data, 0);
    let write = "yes | dd of=/promised bs=1M count=24 iflag=fullblock conv=notrunc";
    // The program flushes nothing, so only the gateway can find out.
    let reply = sandbox.api.post(&sandbox.route("exec"), json!({"command": write})).await;
    assert!(reply.status == 502 || reply.json()["exit_code"].as_i64() > Some(0), "{reply}");
}

/// Fails the writes under `folder` with room to spare, like a disk that is full too briefly to see.
async fn lose_writes_unseen(sandbox: &Sandbox, image: &Path, folder: &str) {
    let image = File::open(image).unwrap();
    let flags = ioctl_getflags(&image).unwrap();
    ioctl_setflags(&image, flags | IFlags::IMMUTABLE).unwrap();
    let write = format!("cd {folder}; for n in 1 2 3; do touch $n; sync $n .; done; mkdir more");
    let failed = sandbox.exec(json!({"command": write})).await;
    ioctl_setflags(&image, flags).unwrap();
    assert!(failed["exit_code"] != 0, "{failed}");
}

#[apply(case)]
fn the_largest_writer_is_stopped_first_and_short_of_filling_the_host() {
    on_small_disk(async |builder, data| {
        let gateway = builder.seed(Seed::BusyBox).start().await;
        let (_, other) = team(&gateway, json!({"name": "other"})).await;
        let (hog, small) = (gateway.create(json!({})).await, other.create(json!({})).await);
        // A gateway unpacks the guest kernel at its first boot, which would take most of the room.
        small.act("restart").await.expect(200);
        // Less than the hog's own disk has room for.
        leave_free(data, FLOOR + (80 << 20));
        hog.until("[ $(df -m / | awk 'END { print $4 }') -lt 80 ]").await;

        let filled =
            hog.exec(json!({"command": "yes | dd of=/large bs=64k iflag=fullblock; sync"})).await;
        assert!(filled.stderr().contains("No space left"), "{filled}");
        let disk = rustix::fs::statvfs(data).unwrap();
        let free = disk.f_bavail * disk.f_frsize;
        assert!((FLOOR - (8 << 20)..FLOOR + (60 << 20)).contains(&free), "{free} bytes are free");
        gateway.get("/ready").await.expect(200);

        let sum = small.sh("head -c 2000000 /dev/urandom >/new && sync && md5sum /new").await;
        small.act("restart").await.expect(200);
        assert_eq!(small.sh("md5sum /new").await, sum);
        hog.sh("rm /large").await;
        small.until("dd if=/dev/zero of=/more bs=1M count=30 && sync").await;
    });
}

#[apply(case)]
async fn a_sandbox_that_has_filled_its_own_disk_starts_again_and_can_empty_it() {
    let gateway = Gateway::builder().no_pool().seed(Seed::BusyBox).start().await;
    let sandbox = gateway.create(json!({"disk_mib": 64})).await;
    let fill = "mkdir /full; cd /full; yes >large; sync; \
                for n in $(seq 3000); do mkdir $n || break; done; \
                for n in $(seq 3000); do ln large a-long-name-to-make-the-folder-grow-$n || break; done";
    assert!(sandbox.exec(json!({"command": fill})).await.stderr().contains("No space left"));
    sandbox.act("restart").await.expect(200);
    sandbox.sh("rm -r /full && echo again >/new").await;
}

#[apply(case)]
fn an_upgrade_that_finds_no_room_fails_with_507_and_loses_nothing() {
    on_small_disk(async |builder, data| {
        let gateway = builder.seed(Seed::BusyBox).start().await;
        let mut larger = spec("template:test", json!([]));
        larger["disk_mib"] = json!(4096);
        gateway.build("larger", larger).await.ready();
        let sandbox = gateway.create(json!({})).await;
        sandbox.sh("yes | head -c 90000000 >/large && sync").await;
        sandbox.mark("kept").await;
        let (route, to) = (sandbox.route("upgrade"), json!({"template": "larger"}));

        // There is room for the snapshot, and none for a larger copy of its disk or for the way back.
        leave_free(data, FLOOR + (130 << 20));
        gateway.post(&route, to.clone()).await.error(507, "disk_full");
        fs::remove_file(data.join("filler")).unwrap();
        gateway.shows("/events?type=sandbox.upgrade_failed", |it| it[0].is_object()).await;
        sandbox.finds("kept", false).await;
        assert_eq!(gateway.post(&route, to).await.expect(200)["template"], "larger");
        sandbox.finds("kept", false).await;
    });
}

#[apply(case)]
fn a_sandbox_whose_writes_were_lost_starts_again_with_what_it_had_flushed() {
    on_small_disk(async |builder, data| {
        let gateway = builder.seed(Seed::BusyBox).start().await;
        let sandbox = gateway.create(json!({})).await;
        sandbox.mark("flushed").await;

        lose_writes(&sandbox, data).await;
        let refused = sandbox.upload("/new/file", "text").await;
        assert!([502, 507].contains(&refused.status), "{refused}");
        gateway.get("/ready").await.error(503, "not_ready");
        tokio::time::sleep(Duration::from_millis(500)).await;
        fs::remove_file(data.join("filler")).unwrap();

        sandbox.finds("flushed", false).await;
        sandbox.mark("later").await;
        let info = sandbox.info().await;
        assert!(text(&info, "warning").contains("lost a write"), "{info}");
    });
}

#[apply(case)]
fn a_call_that_meets_a_failed_disk_gets_it_mended() {
    on_small_disk(async |builder, data| {
        let gateway = builder.seed(Seed::BusyBox).start().await;
        gateway.post("/workspaces", json!({"name": "kept", "size_mib": 16})).await.expect(201);
        let sandbox = gateway.create(json!({"workspace": "kept"})).await;
        let dir = data.join("sandboxes").join(text(&sandbox.info().await, "id"));

        // Only a guest can make a disk read-only on purpose, and that is no failure.
        if saves_memory() {
            sandbox.mark("spared").await;
            sandbox.sh("mount -o remount,ro /workspace").await;
            sandbox.upload("/workspace/file", "text").await.error(400, "bad_request");
            sandbox.sh("mount -o remount,rw /workspace").await;
            sandbox.finds("spared", true).await;
        }

        for (image, folder) in [("disk", "/"), ("workspace", "/workspace/")] {
            sandbox.mark(image).await;
            lose_writes_unseen(&sandbox, &dir.join(image), folder).await;
            let path = format!("{folder}file");
            sandbox.upload(&path, "text").await.error(502, "sandbox_failed");
            sandbox.upload(&path, "text").await.expect(200);
            sandbox.finds(image, false).await;
        }

        sandbox.mark("before a pause").await;
        lose_writes_unseen(&sandbox, &dir.join("disk"), "/tmp").await;
        let paused = sandbox.act("pause").await;
        assert!([204, 502].contains(&paused.status), "{paused}");
        sandbox.finds("before a pause", false).await;
        sandbox.mark("later").await;
    });
}

#[apply(case)]
fn a_sandbox_that_was_being_made_while_the_disk_was_full_can_write() {
    on_small_disk(async |builder, data| {
        // It writes until it cannot, and keeps the create waiting until there is room again.
        let hook = "cd /home/user; for n in $(seq 200); do \
                    yes | head -c 100000 >$n && sync $n . || break; done; sleep 3";
        let builder = builder.seed(Seed::BusyBox);
        let gateway = builder.config(&format!("templates.test.claim_cmd = {hook:?}")).start().await;
        let fill = async {
            eventually("the hook to begin", async || {
                let disks = gateway.sandbox_folders().into_iter();
                let mut disks = disks.map(|id| data.join("sandboxes").join(id).join("disk"));
                let is_written = |disk| fs::metadata(disk).is_ok_and(|it| it.blocks() > 4096);
                disks.any(is_written).then_some(()).ok_or("it has written little".into())
            })
            .await;
            leave_free(data, 0);
            tokio::time::sleep(Duration::from_secs(2)).await;
            fs::remove_file(data.join("filler")).unwrap();
        };
        let (sandbox, ()) = tokio::join!(gateway.create(json!({})), fill);
        sandbox.mark("later").await;
    });
}

#[apply(case)]
fn a_pause_does_not_preserve_a_disk_that_has_lost_writes() {
    on_small_disk(async |builder, data| {
        let mut gateway = builder.seed(Seed::BusyBox).start().await;
        let sandbox = gateway.create(json!({})).await;
        sandbox.mark("flushed").await;
        // A later save writes only what has changed, which fits on a disk that is nearly full.
        sandbox.pause().await;
        sandbox.finds("flushed", true).await;

        lose_writes(&sandbox, data).await;
        leave_free(data, 48 << 20);
        let _ = sandbox.act("pause").await;
        gateway.kill();
        fs::remove_file(data.join("filler")).unwrap();
        gateway.restart().await;

        sandbox.finds("flushed", false).await;
        sandbox.mark("later").await;
    });
}

#[apply(case)]
fn snapshots_and_pauses_fail_with_507_and_the_sandbox_runs_on() {
    on_small_disk(async |builder, data| {
        let mut gateway = builder.stopped();
        gateway.restart().await;
        let sandbox = gateway.create(json!({})).await;
        sandbox.mark("spared").await;
        let fill = "yes | head -c 6M | tee /home/user/big >/dev/shm/big; sync; md5sum /dev/shm/big";
        let sum = sandbox.sh(fill).await;

        // Enough for the gateway's records, and far too little for an image.
        leave_free(data, 2 << 20);
        gateway.post(&sandbox.route("snapshot"), json!({})).await.error(507, "disk_full");
        sandbox.assert_status("active").await;
        sandbox.finds("spared", true).await;
        assert_eq!(listed(&gateway, "/snapshots", "id").await, [""; 0]);
        assert_eq!(host::names(&data.join("snapshots")), [""; 0]);
        if saves_memory() {
            sandbox.act("pause").await.error(507, "disk_full");
            sandbox.assert_status("active").await;
            sandbox.finds("spared", true).await;
        }

        // The failed attempts must not have made it forget which pages it has yet to save.
        leave_free(data, 1 << 30);
        sandbox.pause().await;
        assert_eq!(sandbox.sh("md5sum /dev/shm/big").await, sum);
        sandbox.finds("spared", true).await;

        // With not one byte left, a delete is still the way out.
        leave_free(data, 0);
        sandbox.delete().await;
        assert_eq!(gateway.sandbox_folders(), [""; 0]);
    });
}
