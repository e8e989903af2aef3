//! Gateways that have toolchains, and calls that the tests of judging share.

use std::path::Path;

use serde_json::{Value, json};

use crate::harness::{Api, Backend, Builder, Gateway, backend, emulated, patience, skip};
use crate::lifecycle::support::column;

/// The test root has a compiler that is small enough for the rig, which is also how a template changes a language.
const TINY_C: &str = r#"
[templates.test.languages.c]
file = "main.c"
build = "tcc -o main {file} {flags}"
run = "{dir}/main"
version = "tcc -v"
"#;

pub fn with_c() -> Builder {
    let slow = if emulated() { "judge = { build_timeout = '5m', parallel = 2 }" } else { "" };
    Gateway::builder().config(slow).config(TINY_C)
}

/// Gives a gateway whose default template has this host's toolchains. `None` is a skip.
pub async fn on_host(tool: &str) -> Option<Gateway> {
    if backend() != Backend::Namespace || !Path::new("/usr/bin").join(tool).exists() {
        skip(&format!("it needs the namespace backend, and {tool} on the host"));
        return None;
    }
    let settings = "default_template = 'host'\ntemplates.host = { min = 0, max = 0 }\njudge.build_timeout = '5m'";
    Some(Gateway::builder().no_pool().config(settings).start().await)
}

/// Makes a time limit as many times longer as emulation makes programs slower.
pub fn stretched(seconds: f64) -> f64 {
    if emulated() { seconds * 30.0 } else { seconds }
}

pub async fn judge(api: &Api, mut body: Value) -> Value {
    if body.get("timeout_s").is_none() {
        body["timeout_s"] = patience().as_secs().into();
    }
    api.post("/judge", body).await.expect(200)
}

pub fn verdicts(result: &Value) -> Vec<String> {
    column(&result["cases"], "verdict")
}

pub fn python(code: &str, cases: Value) -> Value {
    json!({"language": "python", "code": code, "cases": cases})
}

/// Lays the fields of `more` over those of `body`.
pub fn with(mut body: Value, more: Value) -> Value {
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}
