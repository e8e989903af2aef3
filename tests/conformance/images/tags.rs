//! Pinning a release with a tag, and rolling back to it.

use serde_json::json;

use super::support::{spec, with};
use crate::customers::support::small;
use crate::harness::run;
use crate::lifecycle::support::listed;

#[apply(case)]
async fn a_tag_keeps_its_version_and_stands_wherever_a_template_does() {
    let mut gateway = small().config("template_aliases = { app = 'test' }").start().await;
    let edition =
        |word: &str| spec("template:test", json!([{"run": format!("echo {word} >/edition")}]));
    let (tag, look) = (|name: &str| format!("/templates/app/tags/{name}"), "cat /edition");
    gateway.build("app", edition("one")).await.ready();
    for name in ["v1", "prod"] {
        gateway.put(&tag(name), json!({})).await.expect(200);
    }
    gateway.rebuild("app", edition("two")).await.ready();
    gateway.rebuild("app", with(edition("three"), json!({"tags": ["next"], "languages": {"awk": {"file": "main.awk", "run": "awk -f {file}"}}}))).await.ready();
    let acme = gateway.new_tenant("acme", json!({"template": "app:prod"})).await;

    // A start collects every version that nothing holds.
    gateway.terminate().await;
    gateway.restart().await;
    for (name, word) in
        [("app:v1", "one"), ("app", "two"), ("app:default", "two"), ("app:next", "three")]
    {
        assert_eq!(gateway.sh_in(name, look).await, word, "{name}");
    }
    assert_eq!(acme.upgrade(json!({})).await.expect(200)["upgraded"], false);
    run(gateway.cli().args(["template", "tag", "app:next", "prod"])).success();
    run(gateway.cli().args(["template", "rollout", "app:prod"])).success();
    assert_eq!(acme.sh(look).await, "three");
    assert_eq!(acme.info().await["template"], "app:prod");
    assert_eq!(
        acme.exec(json!({"language": "awk", "code": "BEGIN { print 7 }"})).await.success(),
        "7"
    );
    assert_eq!(
        gateway.get("/console/sandboxes?q=app:prod").await.text().matches("app:prod").count(),
        1
    );

    gateway.put(&tag("default"), json!({"from": "v1"})).await.expect(200);
    assert_eq!(gateway.sh_in("app", look).await, "one");
    gateway.build("child", spec("template:app:next", json!([]))).await.ready();
    assert_eq!(gateway.sh_in("child", look).await, "three");

    gateway.put(&tag("V2"), json!({})).await.error(400, "bad_request");
    gateway.put(&tag("v2"), json!({"from": "none"})).await.error(404, "not_found");
    gateway.delete(&tag("default")).await.error(400, "bad_request");
    gateway.delete("/templates/app:v1").await.error(409, "conflict");
    gateway.delete(&tag("next")).await.expect(204);
    gateway.post("/sandboxes", json!({"from_template": "app:next"})).await.error(404, "not_found");
    for path in ["/templates/app/tags", "/templates/app:v1/tags"] {
        assert_eq!(listed(&gateway, path, "tag").await, ["default", "prod", "v1"]);
    }
}
