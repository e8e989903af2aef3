//! Building a template, and waiting for the build.

use serde_json::{Value, json};

use crate::client::{self, Client};
use crate::outcome::{Answer, Failure, Outcome};

pub async fn create(client: &Client, name: &str, spec: Value) -> Outcome {
    let template = json!({"name": name, "build_spec": spec, "memory_mib": 512, "interpreters": []});
    let created: Value = client::json(client.post(&["templates"]).json(&template)).await?;
    built(client, name, &created["build_id"]).await
}

pub async fn rebuild(client: &Client, name: &str) -> Outcome {
    let request = client.post(&["templates", name, "builds"]).json(&json!({}));
    built(client, name, &client::json::<Value>(request).await?["id"]).await
}

async fn built(client: &Client, name: &str, id: &Value) -> Outcome {
    let id = id.as_str().ok_or_else(|| Failure::wrong_answer("the build has no id"))?;
    // The log closes when the build ends.
    client::call(client.get(&["templates", name, "builds", id, "logs"])).await?;
    let build: Value = client::json(client.get(&["templates", name, "builds", id])).await?;
    if build["status"] != "ready" {
        return Err(Failure::wrong_answer(build["error_message"].to_string()));
    }
    Ok(Answer::default())
}
