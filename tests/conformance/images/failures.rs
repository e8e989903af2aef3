//! Logs, and builds that fail, are cancelled or are cut off.

use std::fs;

use serde_json::json;

use super::oci::{Image, Tar, digest};
use super::roots::{Layout, busybox};
use super::support::{layers, small, spec, too_slow, with};
use crate::harness::{Gateway, Scratch, host};
use crate::lifecycle::support::{gateway, listed, only_folders_of, text};

#[apply(case)]
async fn a_build_is_followed_cancelled_and_cut_off_by_a_crash() {
    let (mut gateway, image) = (gateway().await, Layout::edition("one"));
    let endless = spec(&image.name, json!([{"run": "echo warned >&2; echo begun; sleep 3000"}]));
    let first = gateway.start_build("app", endless.clone()).await;
    first.prints("begun").await;
    let record = gateway.get(&first.path).await.expect(200);
    assert_eq!(record["status"], "building", "{record}");
    assert_eq!(gateway.get("/templates/app").await.expect(200)["status"], "building");
    let joined = gateway.post("/templates/app/builds", json!({})).await.expect(200);
    assert_eq!(joined["id"], record["id"]);
    let other = spec(&image.name, json!([]));
    gateway.post("/templates/app/builds", other).await.error(409, "conflict");
    gateway.post("/templates", small("app", endless)).await.error(409, "conflict");
    gateway.delete("/templates/app").await.error(409, "conflict");

    let (followed, cancel) = tokio::join!(first.end(), gateway.delete(&first.path));
    cancel.expect(204);
    assert_eq!(followed.is("cancelled").printed("stderr").trim(), "warned");
    assert!(followed.printed("system").contains("sleep 3000"), "{:?}", followed.events);
    assert!(followed.events.iter().all(|event| event["timestamp"].is_string()));
    only_folders_of(&gateway, &[]).await;

    let second = gateway.start_rebuild("app", json!({})).await;
    second.prints("begun").await;
    gateway.kill();
    gateway.restart().await;
    let cut_off = second.end().await;
    cut_off.failed("build_failed", &[]);
    assert_eq!(cut_off.printed("stdout").trim(), "begun");
    assert_eq!(first.end().await.events, followed.events);
    assert_eq!(listed(&gateway, "/templates/app/builds", "status").await, ["failed", "cancelled"]);
    assert_eq!(gateway.get("/templates/app").await.expect(200)["status"], "failed");
    only_folders_of(&gateway, &[]).await;
    gateway.delete("/templates/app").await.expect(204);
}

#[apply(case)]
async fn a_failed_step_or_start_reports_its_last_output() {
    let (gateway, image) = (gateway().await, Layout::edition("one"));
    let steps = json!([{"workdir": "/"}, {"run": "seq 3000; echo reason $((6 * 7)) >&2; exit 3"}]);
    let ended = gateway.build("app", spec(&image.name, steps)).await;
    ended.failed("step_failed", &["step 2", "reason 42"]);
    assert!(ended.printed("stdout").starts_with("1\n2\n"), "the log lacks the first output");
    let template = gateway.get("/templates/app").await.expect(200);
    assert!(template["status"] == "failed", "{template}");
    assert_eq!(text(&template, "error_message"), text(&ended, "error_message"));
    let refused = gateway.post("/run", json!({"template": "app", "command": "true"})).await;
    assert_eq!(refused.status, 409, "{refused}");

    let start_cmd = "echo reason $((7 * 7)) >&2; exit 4";
    let dying = json!({"from": image.name, "start_cmd": start_cmd, "ready_cmd": "false"});
    let ended = gateway.rebuild("app", json!({"build_spec": dying})).await;
    ended.failed("start_cmd_failed", &["reason 49"]);
    only_folders_of(&gateway, &[]).await;
}

#[apply(case)]
async fn each_failure_has_its_code_and_cause() {
    if too_slow() {
        return;
    }
    let settings = "images.max_mib = 8\ntemplates.unready.ready_timeout_s = 2";
    let gateway = Gateway::builder().no_pool().config(settings).start().await;
    let image = Layout::edition("one");
    let large = Layout::new([Tar::new().file("zeros", vec![0; 9 << 20])], json!({}));
    let stranger = Layout::new([busybox()], json!({"User": "stranger"}));
    let context = json!({"context": gateway.context(Tar::new().file("a", "")).await});
    let copy = json!([{"copy": {"sources": ["absent"], "destination": "/"}}]);
    let sudo = json!([{"user": {"name": "app", "sudo": true}}]);
    let unready = json!({"from": image.name, "start_cmd": "sleep 3000", "ready_cmd": "absent"});
    let cases = [
        (spec("oci:/absent/layout", json!([])), "image_pull_failed", "/absent/layout"),
        (spec(&large.name, json!([])), "image_too_large", "8 MiB"),
        (with(spec(&image.name, copy), context), "step_failed", "absent"),
        (spec(&image.name, sudo), "step_failed", "sudo"),
        (spec(&stranger.name, json!([])), "boot_failed", "stranger"),
    ];
    for (number, (fields, code, cause)) in cases.into_iter().enumerate() {
        gateway.build(&format!("case-{number}"), fields).await.failed(code, &[cause]);
    }

    let ended = gateway.build("unready", json!({"build_spec": unready})).await;
    ended.failed("ready_cmd_failed", &["2 s"]);

    let plain = || spec(&image.name, json!([]));
    for (fields, cause) in [
        (json!({}), "build_spec"),
        (with(plain(), json!({"dockerfile": "FROM a"})), "dockerfile"),
        (with(plain(), json!({"vcpu": 5})), "vcpu"),
        (with(plain(), json!({"memory_mib": 255})), "memory_mib"),
        (with(plain(), json!({"name": "../up"})), "name"),
        (with(plain(), json!({"network": {"allow_out": ["no such"]}})), "no such"),
        (spec("Not An Image", json!([])), "Not An Image"),
        (spec(&image.name, json!([{"jump": "far"}])), "jump"),
    ] {
        let reply = gateway.post("/templates", small("refused", fields)).await;
        assert!(reply.error(400, "bad_request").contains(cause), "{reply}");
    }
    gateway.get("/templates/refused").await.error(404, "not_found");
}

#[apply(case)]
async fn hostile_layers_and_contexts_write_nothing_outside() {
    if too_slow() {
        return;
    }
    let (gateway, outside) = (gateway().await, Scratch::new());
    let victim = outside.join("victim");
    fs::write(&victim, "untouched").unwrap();
    let (folder, file) = (outside.to_str().unwrap(), victim.to_str().unwrap());
    let climbing = format!("{}{}/climbed", "../".repeat(32), &folder[1..]);
    let climbing_link = format!("{}{}", "../".repeat(32), &file[1..]);
    let image = |tar| Image::new([busybox(), tar], json!({}));

    let damaged = image(Tar::new().file("a", "as built"));
    let layout = Layout::of(&damaged);
    let blob = layout.folder.join("blobs").join(digest(&damaged.layers[1]).replace(':', "/"));
    fs::write(blob, Tar::new().file("a", "tampered").bytes()).unwrap();
    for (name, layout, cause) in [
        ("damaged", layout, "digest"),
        ("climbing", Layout::of(&image(Tar::new().file(&climbing, ""))), "climbed"),
        ("linking", Layout::of(&image(Tar::new().hard_link("a", &climbing_link))), "victim"),
    ] {
        let ended = gateway.build(name, spec(&layout.name, json!([]))).await;
        ended.failed("image_pull_failed", &[cause]);
    }
    assert_eq!(layers(&gateway), [""; 0]);

    // An absolute link is an ordinary part of an image, and means a place inside it.
    let link = || Tar::new().symlink("link", folder);
    let linked = Layout::new([busybox(), link(), Tar::new().file("link/victim", "in")], json!({}));
    let context = gateway.context(link().file("new", "side")).await;
    let copy = |source| {
        let steps = json!([{"copy": {"sources": [source], "destination": "/link/"}}]);
        with(spec(&linked.name, steps), json!({"context": context}))
    };
    gateway.build("linked", copy("new")).await.ready();
    assert_eq!(gateway.sh_in("linked", "cat /link/victim /link/new").await, "inside");
    for source in ["link/victim", &climbing_link, file] {
        gateway.rebuild("linked", copy(source)).await.failed("step_failed", &["victim"]);
    }
    assert_eq!(host::names(&outside), ["victim"]);
    assert_eq!(fs::read_to_string(&victim).unwrap(), "untouched");
}
