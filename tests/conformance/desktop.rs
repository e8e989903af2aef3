//! What the desktop's routes refuse. `tests/sdk/test_desktop.py` drives a real one.

use serde_json::json;

use crate::customers::support::small;

#[apply(case)]
async fn bad_input_is_named_and_a_missing_desktop_too() {
    let gateway = small().start().await;
    let acme = gateway.new_tenant("acme", json!({})).await;
    let fine = json!({"key": {"text": "a"}});
    for (actions, named) in [
        (json!([fine, {"key": {"key": "ctrl+Retrun"}}]), "actions[1]: there is no key \"Retrun\""),
        (json!([{"pointer": {"x": -1, "y": 0}}]), "actions[0].pointer.x"),
        (json!([fine, fine, {"scroll": {"dy": 1001}}]), "actions[2]"),
        (json!(vec![&fine; 257]), "actions[256]"),
        (json!([{"key": {"text": "a".repeat(70_000)}}]), "64 KiB"),
    ] {
        let reply = gateway.post(&acme.route("desktop/actions"), json!({"actions": actions})).await;
        assert!(reply.error(400, "bad_request").contains(named), "{reply}");
    }
    let refusal = gateway.get(&acme.route("desktop/screenshot")).await.error(409, "conflict");
    assert!(refusal.contains("no desktop"), "{refusal}");
}
