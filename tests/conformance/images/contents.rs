//! What a sandbox sees of the image that it came from.

use std::fs;
use std::process::Command;

use serde_json::json;
use tar::EntryType;

use super::oci::{Tar, busybox_program};
use super::roots::{CAPABLE, Layout, busybox, capable_grep};
use super::support::{spec, too_slow, with};
use crate::harness::{Backend, Scratch, not_on, run};
use crate::lifecycle::support::gateway;

#[apply(case)]
async fn layers_and_defaults_apply_on_a_warm_claim_and_after_a_resume() {
    let gateway = gateway().await;
    let lower = ["srv/f", "srv/opaque/old", "srv/target", "srv/link"];
    let lower = lower.iter().fold(capable_grep(busybox()), |tar, path| tar.file(path, path));
    let upper = (Tar::new().file("srv/.wh.f", ""))
        .file("srv/opaque/.wh..wh..opq", "")
        .file("srv/opaque/new", "")
        .hard_link("srv/link", "srv/target")
        .entry(EntryType::Regular, "setuid/busybox", 0o4755, &busybox_program())
        .with("uid", "1234")
        .with("gid", "1234")
        .entry(EntryType::Directory, "owned", 0o750, b"")
        .file("opt/image/bin/tool", "#!/bin/sh\necho found\n");
    let env = ["A=image", "B=image", "C=image", "PATH=/opt/image/bin:/bin"];
    let defaults = json!({"Env": env, "WorkingDir": "/owned", "User": "guest", "Cmd": ["false"]});
    let image = Layout::new([lower, upper], defaults);
    gateway.build("app", spec(&image.name, json!([]))).await.ready();
    gateway.keep_warm("app", 1).await;

    let variables = json!({"B": "sandbox", "C": "sandbox"});
    let sandbox = gateway.claim(json!({"from_template": "app", "env_vars": variables})).await;
    for source in ["active", "resume"] {
        let exec = json!({"command": "echo $A $B $C; tool", "env": {"C": "command"}});
        let nearest = sandbox.exec(exec).await;
        assert_eq!(nearest.success(), "image sandbox command\nfound");
        assert_eq!(nearest["activation"]["source"], source, "{nearest}");
        sandbox
            .shows(&[
                ("id -un; pwd; touch mine", "guest /owned"),
                ("ls /srv", "link opaque target"),
                ("ls -A /srv/opaque", "new"),
                ("cat /srv/link", "srv/target"),
                ("stat -c %i /srv/link /srv/target | uniq | wc -l", "1"),
                ("stat -c '%u:%g %a' /owned /setuid/busybox", "1234:1234 750 0:0 4755"),
                ("/capable/grep CapEff /proc/self/status", CAPABLE),
                ("/bin/grep CapEff /proc/self/status", "CapEff: 0000000000000000"),
            ])
            .await;
        sandbox.pause().await;
    }
}

#[apply(case)]
async fn an_image_without_a_shell_serves_files_and_names_what_it_lacks() {
    let gateway = gateway().await;
    let image = Layout::new([Tar::new().file("only", "file")], json!({}));
    let context = gateway.context(Tar::new().file("more", "copied")).await;
    let steps = json!([{"workdir": "/app"}, {"copy": {"sources": ["more"], "destination": "."}}]);
    let fields = with(spec(&image.name, steps), json!({"context": context}));
    gateway.build("bare", fields).await.ready();

    let sandbox = gateway.create(json!({"from_template": "bare"})).await;
    assert_eq!(sandbox.download("/only").await.text(), "file");
    assert_eq!(sandbox.download("/app/more").await.text(), "copied");
    let reply = gateway.post(&sandbox.route("exec"), json!({"command": "true"})).await;
    assert!(reply.error(400, "bad_request").contains("/bin/sh"), "{reply}");
    let running = spec(&image.name, json!([{"run": "true"}]));
    gateway.rebuild("bare", running).await.failed("step_failed", &["/bin/sh"]);
}

#[apply(case)]
async fn a_musl_program_runs_in_steps_and_sandboxes() {
    if too_slow() {
        return;
    }
    let (gateway, folder) = (gateway().await, Scratch::new());
    fs::write(folder.join("who.c"), include_str!("../programs/who.c")).unwrap();
    run(Command::new("musl-gcc").args(["who.c", "-o", "who"]).current_dir(&*folder)).success();
    let musl = (Tar::new().file("bin/who-musl", fs::read(folder.join("who")).unwrap()))
        .file("lib/ld-musl-x86_64.so.1", fs::read("/lib/ld-musl-x86_64.so.1").unwrap());
    let image = Layout::new([busybox(), musl], json!({}));
    let steps = json!([{"run": "who-musl >/built"}, {"user": {"name": "app"}}]);
    gateway.build("musl", spec(&image.name, steps)).await.ready();
    let printed = gateway.sh_in("musl", "cat /built; who-musl").await;
    assert_eq!(printed, "root 127.0.0.1\napp 127.0.0.1");
}

#[apply(case)]
async fn a_debian_image_gets_a_user_with_sudo_and_a_preloaded_python() {
    if too_slow() || !not_on(Backend::Gvisor, "there is no sudo") {
        return;
    }
    let (gateway, image) = (gateway().await, Layout::debian());
    let steps = json!([
        {"user": {"name": "app", "sudo": true}},
        {"run": "sudo -n touch /by-root && touch ~/by-app"},
    ]);
    let python = json!({"interpreters": ["python"], "preload": ["numpy"]});
    gateway.build("debian", with(spec(&image.name, steps), python)).await.ready();
    gateway.keep_warm("debian", 1).await;

    let code = "import os, sys; print('numpy' in sys.modules, os.environ['HOME'])";
    let ran = gateway.run(json!({"template": "debian", "language": "python", "code": code})).await;
    assert_eq!(ran.success(), "True /home/app");
    assert_eq!(ran["activation"]["prestarted"], true, "{ran}");
    let command = "id -un; sudo -n id -un 2>&1; stat -c %U /by-root ~/by-app";
    assert_eq!(gateway.sh_in("debian", command).await, "app\nroot\nroot\napp");
}
