//! Judging submissions, and the languages that they may be in.

use axum::Json;
use axum::response::IntoResponse;
use serde::Serialize;
use simmer_judge::Share;
use utoipa::ToSchema;

use crate::call::{Call, parse_large};
use crate::error::Result;
use crate::exec::events;
use crate::judging::{JudgeRequest, JudgeResult, Trial};
use crate::ops::caller;
use crate::table::{Table, Who};

const EVENTS: &str = "The first event is `{compile}` if there is a build. Then comes each case's result as it ends. \
    The last has `finished: true`, and `verdict` or `error`.";

pub fn routes(table: &mut Table) {
    table
        .add(
            "POST /judge",
            Who::Key,
            "Build a submission once, and judge it on many cases",
            buffered,
        )
        .audited_soon()
        .takes::<JudgeRequest>()
        .gives::<JudgeResult>("200");
    table
        .add(
            "POST /judge/stream",
            Who::Key,
            "Judge a submission, and give each verdict as it comes",
            streamed,
        )
        .audited_soon()
        .takes::<JudgeRequest>()
        .gives_events(EVENTS);
    table
        .add(
            "GET /languages",
            Who::Key,
            "List the languages whose toolchains a template has",
            languages,
        )
        .query(&["template"])
        .gives_list::<Toolchain>("200");
}

async fn start(mut call: Call) -> Result<(Trial, Share)> {
    let (body, share) = call.submission(256 << 20, "256 MiB").await?;
    Ok((parse_large::<JudgeRequest>(body).await?.start(&call).await?, share))
}

async fn buffered(call: Call) -> Result<Json<JudgeResult>> {
    let (trial, _share) = start(call).await?;
    trial.finish().await.map(Json)
}

async fn streamed(call: Call) -> Result<impl IntoResponse> {
    let (trial, share) = start(call).await?;
    Ok(events(trial.events(share)))
}

#[derive(Serialize, ToSchema)]
struct Toolchain {
    name: String,
    /// What the toolchain itself says. This is empty if the language has no command to ask it.
    version: String,
    file: String,
    build: Option<String>,
    run: String,
}

async fn languages(call: Call) -> Result<Json<Vec<Toolchain>>> {
    let caller = caller(&call, call.query::<String>("template")?.as_deref()).await?;
    let all = call.app.runner.toolchains.list(&caller).await?.into_iter();
    Ok(Json(
        all.map(|(it, version)| Toolchain {
            file: it.file("Main"),
            name: it.name,
            version,
            build: it.spec.build,
            run: it.spec.run,
        })
        .collect(),
    ))
}
