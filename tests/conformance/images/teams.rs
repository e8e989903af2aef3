//! What one team builds, another neither sees nor reuses.

use serde_json::{Value, json};

use super::oci::Tar;
use super::roots::Layout;
use super::support::{RANDOM, small, spec, too_slow, with};
use crate::lifecycle::support::{gateway, listed, team, text};

#[apply(case)]
async fn templates_contexts_and_the_cache_belong_to_one_team() {
    if too_slow() {
        return;
    }
    let gateway = gateway().await;
    let (_, red) = team(&gateway, json!({"name": "red"})).await;
    let (_, blue) = team(&gateway, json!({"name": "blue"})).await;
    let context = json!({"context": red.context(Tar::new().file("plan", "red's")).await});
    let mark = json!({"run": format!("echo {RANDOM} >/mark")});
    let copy = json!({"copy": {"sources": ["plan"], "destination": "/"}});
    let fields = with(spec("template:test", json!([mark, copy])), context);
    let built = red.build("app", fields.clone()).await;
    let (template, build) = (text(built.ready(), "template_id"), text(&built, "id"));

    for name in ["app", &template] {
        let path = format!("/templates/{name}");
        red.get(&format!("{path}/builds/{build}")).await.expect(200);
        for reply in [
            blue.get(&path).await,
            blue.get(&format!("{path}/builds")).await,
            blue.get(&format!("{path}/builds/{build}/logs")).await,
            blue.post(&format!("{path}/builds"), json!({})).await,
            blue.delete(&path).await,
            blue.post("/sandboxes", json!({"from_template": name})).await,
            blue.post("/run", json!({"template": name, "command": "true"})).await,
        ] {
            reply.error(404, "not_found");
        }
    }
    assert_eq!(listed(&red, "/templates?name_prefix=ap", "name").await, ["app"]);
    assert_eq!(listed(&blue, "/templates?name_prefix=ap", "name").await, [""; 0]);
    let team_id = text(&red.get("/templates/app").await.expect(200), "team_id");
    let qualified = json!({"template": format!("app@{team_id}"), "command": "true"});
    blue.post("/run", qualified).await.error(404, "not_found");
    let copying = blue.post("/templates", small("app", fields)).await;
    assert!(copying.error(400, "bad_request").contains("no context"), "{copying}");
    let derived = blue.post("/templates", small("app", spec("template:app", json!([])))).await;
    assert!(derived.error(400, "bad_request").contains("no template"), "{derived}");

    // The same name and the same first step.
    blue.build("app", spec("template:test", json!([mark]))).await.ready();
    blue.get(&format!("/templates/app/builds/{build}")).await.error(404, "not_found");
    let theirs = red.sh_in("app", "test -e /plan && cat /mark").await;
    assert_ne!(blue.sh_in("app", "test ! -e /plan && cat /mark").await, theirs);
    red.build("twin", spec("template:test", json!([mark]))).await.ready();
    assert_eq!(red.sh_in("twin", "cat /mark").await, theirs);
}

#[apply(case)]
async fn host_paths_and_shared_templates_need_an_admin() {
    if too_slow() {
        return;
    }
    let (gateway, image) = (gateway().await, Layout::edition("one"));
    let key = gateway.post("/keys", json!({"name": "member"})).await.expect(201);
    let member = gateway.with_key(&text(&key, "key"));
    gateway.build("app", spec(&image.name, json!([]))).await.ready();
    assert_eq!(member.sh_in("app", "cat /edition").await, "one");

    let archive = format!("docker-archive:{}/saved.tar", image.folder.display());
    let dockerfile = json!({"dockerfile": format!("FROM {}", image.name)});
    for reply in [
        member.post("/templates", small("mine", spec(&image.name, json!([])))).await,
        member.post("/templates", small("mine", spec(&archive, json!([])))).await,
        member.post("/templates", small("mine", dockerfile)).await,
        member.post("/templates/app/builds", Value::Null).await,
        member.delete("/templates/test").await,
    ] {
        reply.error(403, "forbidden");
    }
}
