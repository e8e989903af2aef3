//! Uploads and downloads.

use rand::RngCore;
use serde_json::json;

use crate::harness::{Gateway, Raw};

#[tokio::test]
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

#[tokio::test]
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
