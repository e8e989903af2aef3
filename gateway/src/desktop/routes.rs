//! The desktop's native routes.

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use base64::prelude::*;
use serde::{Deserialize, Serialize};
use simmer_protocol::desktop::{Report, Task};
use simmer_protocol::unix_ms;
use simmer_sandboxes::VIEWER_PORT;
use utoipa::ToSchema;

use super::input::{Action, Batch, Format, Keys, Pointer, ScreenSize, Scroll, Step};
use super::{Done, perform};
use crate::call::Call;
use crate::error::Result;
use crate::ops::{WAKE, open_existing};
use crate::preview::{self, TOKEN_PARAMETER};
use crate::routes::{LASTING, publish_port};
use crate::table::{Table, Who};

const VIEWER_FOR_MS: u64 = 12 * 3_600_000;

pub fn routes(table: &mut Table) {
    for (prefix, who) in LASTING.into_iter().zip([Who::KeyOrToken, Who::Key]) {
        let post = |name| format!("POST {prefix}/desktop/{name}");
        table
            .add(&format!("GET {prefix}/desktop/screenshot"), who, "Take a screenshot", screenshot)
            .query(&["format"])
            .headers(&[WAKE])
            .gives_media("image/*");
        let pointer = |call| one(call, Action::Pointer);
        table
            .add(&post("pointer"), who, "Move or click", pointer)
            .audited_soon()
            .takes::<Pointer>()
            .gives_nothing("204");
        let key = |call| one(call, Action::Key);
        table
            .add(&post("key"), who, "Type, or press keys", key)
            .audited_soon()
            .takes::<Keys>()
            .gives_nothing("204");
        let scroll = |call| one(call, Action::Scroll);
        table
            .add(&post("scroll"), who, "Scroll under the pointer", scroll)
            .audited_soon()
            .takes::<Scroll>()
            .gives_nothing("204");
        table
            .add(&post("resize"), who, "Resize the screen", resize)
            .audited_soon()
            .takes::<ScreenSize>()
            .gives_nothing("204");
        table
            .add(&post("actions"), who, "Do several actions", actions)
            .audited_soon()
            .takes::<Batch>()
            .gives_nothing("204");
        table
            .add(&post("step"), who, "Do actions, and take a screenshot", step)
            .audited_soon()
            .takes::<Step>()
            .gives::<Stepped>("200");
        table
            .add(
                &post("viewer"),
                Who::Key,
                "Get an address at which to watch and use the screen",
                viewer,
            )
            .takes::<OpenViewer>()
            .gives::<Viewer>("200");
    }
}

#[derive(Serialize, ToSchema)]
struct Stepped {
    /// The number of actions that were done. If one failed, it is that one's index.
    executed: usize,
    action_error: Option<String>,
    /// The screenshot, in base64. It is empty if there is a `capture_error`.
    image: String,
    width: u16,
    height: u16,
    capture_error: Option<String>,
    /// Whether `wait_for_change` saw one.
    changed: bool,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({}))]
struct OpenViewer {
    /// Whether anybody who has the address may use the desktop. By default a port that is open stays as
    /// it is, and any other is private, with a token for 12 hours.
    public: Option<bool>,
}

#[derive(Serialize, ToSchema)]
struct Viewer {
    url: String,
}

async fn act(call: &Call, task: Task) -> Result<StatusCode> {
    perform(open_existing(call).await?, task).await?.whole().map(|_| StatusCode::NO_CONTENT)
}

async fn one<T: serde::de::DeserializeOwned>(
    mut call: Call,
    action: fn(T) -> Action,
) -> Result<StatusCode> {
    let task = Batch { actions: vec![action(call.json().await?)] }.task()?;
    act(&call, task).await
}

async fn actions(mut call: Call) -> Result<StatusCode> {
    let task = call.json::<Batch>().await?.task()?;
    act(&call, task).await
}

async fn resize(mut call: Call) -> Result<StatusCode> {
    let task = call.json::<ScreenSize>().await?.task()?;
    act(&call, task).await
}

async fn screenshot(call: Call) -> Result<impl IntoResponse> {
    let format = call.query_with("format", |name| serde_json::from_value(name.into()).ok())?;
    let task = Step { format, ..Step::default() }.task()?;
    let Done { image, .. } = perform(open_existing(&call).await?, task).await?.whole()?;
    let media_type = if format == Some(Format::Jpeg) { "image/jpeg" } else { "image/png" };
    Ok(([(header::CONTENT_TYPE, media_type), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")], image))
}

async fn step(mut call: Call) -> Result<Json<Stepped>> {
    let task = call.json::<Step>().await?.task()?;
    let Done { report, image } = perform(open_existing(&call).await?, task).await?;
    let Report { executed, action_error, capture_error, size: (width, height), changed, .. } =
        report;
    let image = BASE64_STANDARD.encode(image);
    Ok(Json(Stepped { executed, action_error, image, width, height, capture_error, changed }))
}

async fn viewer(mut call: Call) -> Result<Json<Viewer>> {
    let (sandbox, OpenViewer { public }) = (call.sandbox()?, call.json().await?);
    let port = match sandbox.port(VIEWER_PORT).filter(|_| public.is_none()) {
        // Others may be watching.
        Some(open) => open,
        None => publish_port(&call, VIEWER_PORT, Some(public != Some(true))).await?,
    };
    let origin = preview::url(&call.app, &call.head.headers, VIEWER_PORT, &sandbox.id);
    let mut url = format!("{origin}/vnc.html?autoconnect=1&resize=scale");
    if port.is_private {
        let token = call.app.access.preview_token(
            &sandbox,
            VIEWER_PORT,
            port,
            Some(unix_ms() + VIEWER_FOR_MS),
        );
        url += &format!("&{TOKEN_PARAMETER}={token}");
    }
    Ok(Json(Viewer { url }))
}
