//! The tags by which the store finds sandboxes. They are stored, so their text must not change.

pub fn template(key: &str) -> String {
    format!("template {key}")
}

pub fn version(key: &str, version: &str) -> String {
    format!("version {key} {version}")
}

pub fn workspace(name: &str) -> String {
    format!("workspace {name}")
}

pub fn secret(id: &str) -> String {
    format!("secret {id}")
}

pub fn metadata(key: &str, value: &str) -> String {
    format!("metadata {}", serde_json::json!([key, value]))
}
