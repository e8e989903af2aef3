//! The names of the system templates, with no registry in reach.

use serde_json::json;

use super::oci::Registry;
use super::roots::Layout;
use super::support::{spec, too_slow};
use crate::harness::{Gateway, Scratch};
use crate::lifecycle::support::{listed, team};

const NAMES: &str =
    "base python-3.11 node-22 python-ml code-interpreter claude-code hermes openclaw";

#[apply(case)]
async fn system_names_stand_for_imported_templates() {
    if too_slow() {
        return;
    }
    let aliases = "template_aliases = { python-ml = 'test' }";
    let gateway = Gateway::builder().no_pool().config(aliases).start().await;
    let (_, member) = team(&gateway, json!({"name": "red"})).await;
    let names = listed(&member, "/templates", "name").await;
    for name in NAMES.split(' ') {
        assert!(names.contains(&format!("superserve/{name}")), "no {name} in {names:?}");
    }
    for name in ["base", "superserve/base", "python-ml", "superserve/python-ml"] {
        assert_eq!(member.sh_in(name, "echo $A").await, "image", "{name}");
    }

    let steps = json!([{"env": {"key": "A", "value": "own"}}]);
    member.build("python-ml", spec("template:superserve/base", steps)).await.ready();
    assert_eq!(member.sh_in("python-ml", "echo $A $B").await, "own image");
    assert_eq!(member.sh_in("superserve/python-ml", "echo $A").await, "image");
    assert_eq!(gateway.sh_in("python-ml", "echo $A").await, "image");
}

#[apply(case)]
async fn first_use_builds_a_system_template_from_its_recipe() {
    if too_slow() {
        return;
    }
    let folder = Scratch::new();
    let registry = Registry::start(&folder, None);
    registry.push(&Layout::edition("stand-in").name, "library/node:22-bookworm-slim", &[]);
    let mirrors = format!("images.mirrors = {{ 'docker.io' = 'http://{}' }}", registry.host);
    let gateway = Gateway::builder().no_pool().config(&mirrors).start().await;
    let (_, member) = team(&gateway, json!({"name": "red"})).await;

    // The stand-in has no apt, which the recipe's first step calls.
    let reply = member.post("/sandboxes", json!({"from_template": "superserve/node-22"})).await;
    assert!(reply.status == 409 && reply.text().contains("apt-get"), "{reply}");
    assert_eq!(listed(&member, "/templates/node-22/builds", "status").await, ["failed"]);
}
