//! Superserve's desktop service.

use axum::Json;
use base64::prelude::*;
use serde_json::{Value, json};
use simmer_protocol::desktop::{Report, Task};

use super::input::{Action, Batch, Format, ScreenSize, Step};
use super::{Done, perform};
use crate::call::Call;
use crate::error::Result;
use crate::ops::open_existing;
use crate::table::{Table, Who};

pub const PREFIX: &str = "/superserve.boxd.v1.DesktopService";

pub fn routes(table: &mut Table) {
    let (line, who) = (|method| format!("POST {PREFIX}/{method}"), Who::KeyOrToken);
    table.add(&line("Screenshot"), who, "", screenshot).audited_soon();
    table.add(&line("SendPointer"), who, "", |call| one(call, Action::Pointer)).audited_soon();
    table.add(&line("SendKey"), who, "", |call| one(call, Action::Key)).audited_soon();
    table.add(&line("Scroll"), who, "", |call| one(call, Action::Scroll)).audited_soon();
    table.add(&line("SendActions"), who, "", actions).audited_soon();
    table.add(&line("Resize"), who, "", resize).audited_soon();
    table.add(&line("Step"), who, "", step).audited_soon();
}

/// Its clients may leave a zero out.
fn with_zeros(mut actions: Vec<Action>) -> Vec<Action> {
    for action in &mut actions {
        if let Action::Pointer(pointer) = action {
            (pointer.x, pointer.y) = (pointer.x.or(Some(0)), pointer.y.or(Some(0)));
        }
    }
    actions
}

async fn act(call: &Call, task: Task) -> Result<Json<Value>> {
    perform(open_existing(call).await?, task).await?.whole().map(|_| Json(json!({})))
}

async fn one<T: serde::de::DeserializeOwned>(
    mut call: Call,
    action: fn(T) -> Action,
) -> Result<Json<Value>> {
    let task = Batch { actions: with_zeros(vec![action(call.json().await?)]) }.task()?;
    act(&call, task).await
}

async fn actions(mut call: Call) -> Result<Json<Value>> {
    let task = Batch { actions: with_zeros(call.json::<Batch>().await?.actions) }.task()?;
    act(&call, task).await
}

async fn resize(mut call: Call) -> Result<Json<Value>> {
    let task = call.json::<ScreenSize>().await?.task()?;
    act(&call, task).await
}

/// Also gives the frame.
async fn capture(mut call: Call) -> Result<(Done, Value)> {
    let step: Step = call.json().await?;
    let format =
        if step.format == Some(Format::Jpeg) { "FRAME_FORMAT_JPEG" } else { "FRAME_FORMAT_PNG" };
    let task = Step { actions: with_zeros(step.actions), ..step }.task()?;
    let done = perform(open_existing(&call).await?, task).await?;
    let ((width, height), image) = (done.report.size, BASE64_STANDARD.encode(&done.image));
    Ok((done, json!({"image": image, "width": width, "height": height, "format": format})))
}

async fn screenshot(call: Call) -> Result<Json<Value>> {
    let (done, frame) = capture(call).await?;
    done.whole().map(|_| Json(frame))
}

async fn step(call: Call) -> Result<Json<Value>> {
    let (Done { report, .. }, frame) = capture(call).await?;
    let Report { executed, action_error, capture_error, changed, phases_ms, .. } = report;
    let [queue, actions, settle, capture] = phases_ms;
    Ok(Json(json!({
        "executed": executed, "actionError": action_error, "changed": changed,
        "screenshot": capture_error.is_none().then_some(frame), "captureError": capture_error,
        "queueMs": queue, "actionsMs": actions, "settleMs": settle, "captureMs": capture,
    })))
}
