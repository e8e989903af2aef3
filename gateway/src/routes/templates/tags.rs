//! A template's tags.

use axum::Json;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use simmer_snapshotter::{Tag, with_tag};
use utoipa::ToSchema;

use crate::call::{Call, timestamp};
use crate::error::Result;
use crate::table::{Table, Who};

pub fn routes(table: &mut Table) {
    table
        .add("GET /templates/{name}/tags", Who::Key, "List tags", list)
        .gives_list::<TagReply>("200");
    table
        .add("PUT /templates/{name}/tags/{tag}", Who::Key, "Add or move a tag", put)
        .takes::<PutTag>()
        .gives::<TagReply>("200");
    table
        .add("DELETE /templates/{name}/tags/{tag}", Who::Key, "Remove a tag", delete)
        .gives_nothing("204");
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"from": "default"}))]
struct PutTag {
    /// The tag whose version it gets. The default is `default`.
    from: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Tag)]
struct TagReply {
    tag: String,
    version: String,
    build_id: String,
    created_at: String,
}

fn describe((tag, Tag { version, build_id, created_ms }): (String, Tag)) -> TagReply {
    TagReply { tag, version, build_id, created_at: timestamp(created_ms) }
}

async fn list(call: Call) -> Result<Json<Vec<TagReply>>> {
    Ok(Json(
        call.app
            .templates
            .tags(&call.owner.team_id, call.subject())?
            .into_iter()
            .map(describe)
            .collect(),
    ))
}

async fn put(mut call: Call) -> Result<Json<TagReply>> {
    let (PutTag { from }, name) = (call.json().await?, call.params[1].clone());
    let target = with_tag(call.subject(), from.as_deref());
    let tag =
        call.app.builder.tagger.assign(&call.owner.team_id, &target, vec![name.clone()]).await?;
    Ok(Json(describe((name, tag))))
}

async fn delete(call: Call) -> Result<StatusCode> {
    call.app
        .builder
        .tagger
        .remove(&call.owner.team_id, call.subject(), call.params[1..].into())
        .await?;
    Ok(StatusCode::NO_CONTENT)
}
