//! Uploads and downloads.

use rand::RngCore;
use reqwest::Method;
use serde_json::json;

use crate::harness::{Gateway, Raw, Reply, has_linux};

#[apply(case)]
async fn files_travel_unchanged() {
    let (_gateway, sandbox) = Gateway::with_sandbox().await;
    let mut bytes = vec![0; (2 << 20) + 1];
    rand::rng().fill_bytes(&mut bytes);
    let path = "/srv/new folder/naïve & 100%.bin";
    let written = sandbox.upload(path, bytes.clone()).await.expect(200);
    assert_eq!(written, json!({"path": path, "size": bytes.len()}));
    sandbox.sh(&format!("cp '{path}' /tmp/copy")).await;
    let copy = sandbox.download("/tmp/copy").await;
    assert!(copy.status == 200 && copy.body == bytes, "{} bytes: {copy}", copy.body.len());

    assert_eq!(sandbox.upload(path, "").await.expect(200)["size"], 0);
    let emptied = sandbox.download(path).await;
    assert!(emptied.status == 200 && emptied.body.is_empty(), "{emptied}");

    assert!(sandbox.download("/tmp/absent").await.error(404, "not_found").contains("/tmp/absent"));
    // Opening a FIFO would wait for a writer that never comes.
    sandbox.sh("mkfifo /tmp/fifo").await;
    for path in ["/tmp", "/tmp/fifo"] {
        sandbox.download(path).await.error(400, "bad_request");
        sandbox.upload(path, "text").await.error(400, "bad_request");
    }
}

#[apply(case)]
async fn a_cut_off_upload_leaves_the_old_file() {
    let (gateway, sandbox) = Gateway::with_sandbox().await;
    sandbox.upload("/srv/kept/file", "old").await.expect(200);
    let route = sandbox.route("files?path=/srv/kept/file");
    let upload = Raw::request(&gateway, "POST", &route, 1 << 20, &[b'n'; 1 << 19]).await;
    sandbox.until("grep -rq nnnn /srv/kept").await;
    assert_eq!(sandbox.download("/srv/kept/file").await.text(), "old");

    drop(upload);
    sandbox.until(r#"test "$(ls -A /srv/kept)" = file"#).await;
    assert_eq!(sandbox.download("/srv/kept/file").await.text(), "old");
}

#[apply(case)]
async fn any_name_and_any_depth_can_be_reached() {
    let (gateway, sandbox) = Gateway::with_sandbox().await;
    let code = "import os
os.mkdir('/srv/odd'); open(b'/srv/odd/caf\\xe9.txt', 'w').write('whole')
os.chdir('/srv')
for _ in range(3000): os.mkdir('deep'); os.chdir('deep')";
    sandbox.exec(json!({"language": "python", "code": code})).await.success();
    let listed = gateway.get(&sandbox.route("folders?path=/srv/odd")).await.expect(200);
    let path = format!("/srv/odd/{}", listed["entries"][0]["name"].as_str().unwrap());
    assert_eq!(sandbox.download(&path).await.text(), "whole");
    assert_eq!(gateway.get(&sandbox.route("files?path=/srv/odd/caf%E9.txt")).await.text(), "whole");
    let zip = gateway.get(&sandbox.route("files?path=/srv/odd&format=zip")).await;
    sandbox.upload("/tmp/odd.zip", zip.body).await.expect(200);
    assert_eq!(
        sandbox.sh("python3 -m zipfile -e /tmp/odd.zip /tmp && cat /tmp/odd/caf*").await,
        "whole"
    );

    for path in [&*path, "/srv/deep"] {
        Reply::of(sandbox.file_request(Method::DELETE, path)).await.expect(204);
    }
    assert_eq!(sandbox.sh("find /srv -mindepth 1").await, "/srv/odd");
}

#[apply(case)]
async fn a_program_that_follows_a_file_sees_each_upload() {
    let (_gateway, sandbox) = Gateway::with_sandbox().await;
    let mut text = String::from("first\n");
    sandbox.upload("/srv/log", text.clone()).await.expect(200);
    let mut tail = sandbox.stream(json!({"command": "tail -f /srv/log"})).await;
    for line in ["first", "second", "third"] {
        tail.wait_for(line).await;
        text += if line == "first" { "second\n" } else { "third\n" };
        sandbox.upload("/srv/log", text.clone()).await.expect(200);
    }
    sandbox.upload("/srv/log", "new").await.expect(200);
    if has_linux("exchange of names") {
        tail.wait_for("new").await;
    }
    assert_eq!(sandbox.sh("cat /srv/log; ls -A /srv").await, "newlog");
}
