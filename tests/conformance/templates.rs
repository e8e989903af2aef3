//! `simmer template import`, with roots so small that importing them costs nothing.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use serde_json::json;
use tar::{Builder, EntryType, Header};

use crate::harness::{Gateway, Scratch, host, rootfs, run};

fn import(gateway: &Gateway, name: &str, source: &Path) -> Command {
    let mut command = gateway.cli();
    command.args(["template", "import", name]).arg(source);
    command.args(["--memory-mib", "128", "--disk-mib", "64"]);
    command
}

/// A root with a shell, its libraries and nothing else.
fn shell_root() -> Scratch {
    let root = Scratch::new();
    for (from, to) in [
        ("usr/bin/dash", "bin/sh"),
        ("usr/lib/x86_64-linux-gnu/libc.so.6", "lib/x86_64-linux-gnu/libc.so.6"),
        ("usr/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2", "lib64/ld-linux-x86-64.so.2"),
    ] {
        fs::create_dir_all(root.join(to).parent().unwrap()).unwrap();
        fs::copy(rootfs().join(from), root.join(to)).unwrap();
    }
    root
}

#[apply(case)]
async fn a_folder_or_an_archive_becomes_a_version_that_its_sandboxes_keep() {
    let gateway = Gateway::builder().no_pool().start().await;
    let (root, folder) = (shell_root(), Scratch::new());
    let command = "read edition </edition; echo $edition $GREETING $PWD";

    fs::write(root.join("edition"), "first\n").unwrap();
    let settings = ["--env", "GREETING=hello", "--workdir", "/lib"];
    run(import(&gateway, "tiny", &root).args(settings)).success();
    let early = gateway.create(json!({"from_template": "tiny"})).await;
    assert_eq!(early.info().await["memory_mib"], 128);

    fs::write(root.join("edition"), "second\n").unwrap();
    let archive = folder.join("root.tar.gz");
    run(Command::new("tar").arg("-czf").arg(&archive).arg(".").current_dir(&*root)).success();
    run(&mut import(&gateway, "tiny", &archive)).success();
    let late = gateway.run(json!({"template": "tiny", "command": command})).await;
    assert_eq!(late.success(), "second /home/user");
    assert_eq!(early.sh(command).await, "first hello /lib");

    let list = run(gateway.cli().args(["template", "list"])).success();
    assert!(list.contains("tiny") && list.contains("test"), "{list}");
    run(&mut import(&gateway, "tiny", &folder.join("absent"))).failure("absent");
    run(&mut import(&gateway, "../tiny", &root)).failure("name");
}

#[apply(case)]
async fn a_root_without_a_shell_serves_files_and_names_what_it_lacks() {
    let gateway = Gateway::builder().no_pool().start().await;
    let root = Scratch::new();
    fs::write(root.join("only"), "file").unwrap();
    run(&mut import(&gateway, "bare", &root)).success();

    let sandbox = gateway.create(json!({"from_template": "bare"})).await;
    assert_eq!(sandbox.download("/only").await.text(), "file");
    let reply = gateway.post(&sandbox.route("exec"), json!({"command": "true"})).await;
    assert!(reply.error(400, "bad_request").contains("/bin/sh"), "{reply}");
}

/// Writes an archive of empty entries. Names go in PAX records, which the builder does not vet.
fn write_archive(path: &Path, entries: &[(EntryType, &str, &str)]) {
    let mut archive = Builder::new(File::create(path).unwrap());
    for &(kind, name, target) in entries {
        let records = [("path", name.as_bytes()), ("linkpath", target.as_bytes())];
        archive.append_pax_extensions(records.into_iter().filter(|r| !r.1.is_empty())).unwrap();
        let mut header = Header::new_ustar();
        header.set_entry_type(kind);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        header.set_size(0);
        archive.append_data(&mut header, "placeholder", &[][..]).unwrap();
    }
    archive.finish().unwrap();
}

#[apply(case)]
async fn an_archive_cannot_write_outside_its_template() {
    let gateway = Gateway::builder().no_pool().start().await;
    let (outside, folder) = (Scratch::new(), Scratch::new());
    let victim = outside.join("victim");
    fs::write(&victim, "untouched").unwrap();
    let (outside_name, victim_name) = (outside.to_str().unwrap(), victim.to_str().unwrap());
    let climbing = format!("{}{}/climbed", "../".repeat(32), &outside_name[1..]);

    let file = |name| (EntryType::Regular, name, "");
    for entries in [
        &[file(&*climbing)][..],
        &[(EntryType::Symlink, "link", outside_name), file("link/victim"), file("link/new")],
        &[(EntryType::Link, "link", victim_name), file("link")],
    ] {
        let archive = folder.join("root.tar");
        write_archive(&archive, entries);
        // Refusing the archive and confining it are both right.
        let ran = run(&mut import(&gateway, "hostile", &archive));
        assert!(matches!(ran.code, Some(0 | 1)), "{ran}");
        assert_eq!(host::names(&outside), ["victim"], "{entries:?}");
        assert_eq!(fs::read_to_string(&victim).unwrap(), "untouched", "{entries:?}");
    }
    gateway.get("/health").await.expect(200);
}
