//! The jail around each VMM, and the snapshots that VMs start from.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use simmer_runtime::compression::decompress;

use crate::harness::disk::with_private_mounts;
use crate::harness::{Backend, Gateway, Scratch, Seed, host, only_on, run};

#[apply(case)]
async fn each_vmm_has_its_own_jail_uid_cgroup_and_network() {
    if !only_on(Backend::Firecracker) {
        return;
    }
    let (gateway, first) = Gateway::with_sandbox().await;
    let second = gateway.create(json!({})).await;
    let vmms = [first, second].map(|sandbox| gateway.machine_pid(&sandbox.id));
    let differs = |what: &str, read: &dyn Fn(u32) -> String| {
        let [own, one, other] = [gateway.pid(), vmms[0], vmms[1]].map(read);
        assert!(own != one && own != other && one != other, "{what}: {own}, {one}, {other}");
    };
    differs("uid", &|pid| host::status(pid, "Uid").unwrap());
    differs("gid", &|pid| host::status(pid, "Gid").unwrap());
    differs("cgroup", &|pid| host::proc_file(pid, "cgroup"));
    for kind in ["net", "mnt"] {
        differs(kind, &|pid| format!("{:?}", fs::read_link(format!("/proc/{pid}/ns/{kind}"))));
    }
    for pid in vmms {
        assert_eq!(host::status(pid, "CapEff").as_deref(), Some("0000000000000000"));
        let jail = host::names(Path::new(&format!("/proc/{pid}/root")));
        assert!(!jail.is_empty() && !jail.contains(&"etc".into()), "its root holds {jail:?}");
    }
}

#[apply(case)]
fn a_data_folder_that_the_jailer_cannot_use_is_refused() {
    if !only_on(Backend::Firecracker) {
        return;
    }
    let data = Scratch::new();
    with_private_mounts(async || {
        run(Command::new("mount").args(["-o", "bind,nodev"]).args([&*data, &*data])).success();
        let mut gateway = Gateway::builder().seed(Seed::Nothing).data_dir(&data).stopped();
        assert!(gateway.refusal().await.contains("mounted nodev"));
    });
}

fn manifests(gateway: &Gateway) -> Vec<(PathBuf, Value)> {
    let is_manifest = |path: &PathBuf| {
        path.ends_with("manifest.json") && path.iter().any(|part| part == "firecracker")
    };
    let read = |path| {
        let manifest = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        (path, manifest)
    };
    let paths = host::walk(&gateway.data().join("templates/test"));
    paths.into_iter().filter(is_manifest).map(read).collect()
}

#[apply(case)]
async fn a_snapshot_that_no_longer_fits_is_rebuilt() {
    if !only_on(Backend::Firecracker) {
        return;
    }
    let mut gateway = Gateway::builder().stopped();
    let imported = manifests(&gateway);
    let fitting = imported.first().expect("the import made a snapshot").1["fingerprint"].clone();
    assert!(fitting.is_string(), "{imported:?}");
    for (path, mut manifest) in imported {
        manifest["fingerprint"] = "made on another machine".into();
        // Other data folders hold links to the same file.
        fs::remove_file(&path).unwrap();
        fs::write(&path, manifest.to_string()).unwrap();
    }

    gateway.restart().await;
    assert_eq!(gateway.run(json!({"command": "echo rebuilt"})).await.success(), "rebuilt");
    let now = manifests(&gateway);
    assert!(now.iter().any(|(_, manifest)| manifest["fingerprint"] == fitting), "{now:?}");
}

#[apply(case)]
async fn a_bare_vmlinux_boots_too() {
    if !only_on(Backend::Firecracker) {
        return;
    }
    let packed =
        PathBuf::from(std::env::var_os("SIMMER_KERNEL").expect("SIMMER_KERNEL is not set"));
    let release = packed.file_name().unwrap().to_str().unwrap().trim_start_matches("vmlinuz-");
    let modules = packed.ancestors().nth(2).unwrap().join("lib/modules").join(release);
    let image = fs::read(&packed).unwrap();
    // The boot protocol gives the payload's place, and ends it with its unpacked size.
    let field = |at: usize| u32::from_le_bytes(image[at..at + 4].try_into().unwrap()) as usize;
    let start = (usize::from(image[0x1f1]) + 1) * 512 + field(0x248);
    let mut unpacked = decompress(&image[start..start + field(0x24c) - 4]).unwrap();
    let scratch = Scratch::new();
    let vmlinux = scratch.join("kernel");
    std::io::copy(&mut unpacked, &mut fs::File::create(&vmlinux).unwrap()).unwrap();

    let builder = Gateway::builder().no_pool().env("SIMMER_KERNEL", vmlinux.to_str().unwrap());
    let gateway = builder.env("SIMMER_KERNEL_MODULES", modules.to_str().unwrap()).start().await;
    assert_eq!(gateway.run(json!({"command": "uname -r"})).await.success(), release);
}
