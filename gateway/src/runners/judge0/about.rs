//! What Judge0's clients ask of a server before they submit.

use axum::Json;
use serde_json::{Value, json};
use simmer_common::Error;
use simmer_judge::Language;

use super::languages::{find, numbers, title};
use super::reply::STATUSES;
use super::submission::{MAX_BATCH, NUMBERS};
use crate::call::Call;
use crate::error::Result;
use crate::runners::shared::caller;

fn is_extra(call: &Call) -> bool {
    call.head.uri.path().starts_with("/judge0/extra/")
}

/// Leaves out those that the template lacks.
async fn describe(call: &Call, numbers: impl Iterator<Item = u32>) -> Result<Vec<Value>> {
    let caller = caller(call).await?;
    let (numbers, languages): (Vec<_>, Vec<_>) =
        numbers.filter_map(|number| Some((number, find(&caller, number)?))).unzip();
    let versions = call.app.runner.toolchains.versions(&caller, &languages).await?;
    let one = |((number, language), version): ((u32, Language), Option<String>)| {
        Some(json!({
            "id": number,
            "name": title(number, &version?),
            "is_archived": false,
            "source_file": language.file("Main"),
            "compile_cmd": language.spec.build,
            "run_cmd": language.spec.run,
        }))
    };
    Ok(numbers.into_iter().zip(languages).zip(versions).filter_map(one).collect())
}

pub async fn languages(call: Call) -> Result<Json<Vec<Value>>> {
    let all = describe(&call, numbers(is_extra(&call))).await?;
    let shown = if call.head.uri.path().ends_with("/all") {
        &["id", "name", "is_archived"][..]
    } else {
        &["id", "name"]
    };
    Ok(Json(
        all.into_iter()
            .map(|it| shown.iter().map(|key| (*key, it[key].clone())).collect())
            .collect(),
    ))
}

pub async fn language(call: Call) -> Result<Json<Value>> {
    let found = describe(&call, call.subject().parse().into_iter()).await?.pop();
    Ok(Json(found.ok_or_else(|| Error::no_such("language", call.subject()))?))
}

pub async fn statuses(_: Call) -> Result<Json<Vec<Value>>> {
    Ok(Json(
        (1..)
            .zip(STATUSES)
            .map(|(id, description)| json!({"id": id, "description": description}))
            .collect(),
    ))
}

/// The official SDK picks its table of languages by this version, and knows no other.
pub async fn about(call: Call) -> Result<Json<Value>> {
    let version = if is_extra(&call) { "1.13.1-extra" } else { "1.13.1" };
    Ok(Json(json!({"version": version, "homepage": "", "source_code": "", "maintainer": "Simmer"})))
}

pub async fn config(_: Call) -> Result<Json<Value>> {
    let mut config = json!({
        "maintenance_mode": false,
        "use_docs_as_homepage": false,
        "allowed_languages_for_compile_options": [],
        "callbacks_max_tries": 9,
        "callbacks_timeout": 10.0,
        "max_queue_size": 10_000,
        "max_extract_size": 10_240,
        "max_submission_batch_size": MAX_BATCH,
        "submission_cache_duration": 0.0,
        "redirect_stderr_to_stdout": false,
    });
    for number in &NUMBERS {
        let shown = |value: f64| if number.is_time() { json!(value) } else { json!(value as u64) };
        config[number.name] = shown(number.default);
        config[format!("max_{}", number.name)] = shown(number.most);
    }
    for feature in [
        "wait_result",
        "compiler_options",
        "command_line_arguments",
        "submission_delete",
        "callbacks",
        "additional_files",
        "batched_submissions",
    ] {
        config[format!("enable_{feature}")] = true.into();
    }
    for (choice, is_allowed) in [
        ("network", false),
        ("per_process_and_thread_time_limit", true),
        ("per_process_and_thread_memory_limit", true),
    ] {
        config[format!("enable_{choice}")] = false.into();
        config[format!("allow_enable_{choice}")] = is_allowed.into();
    }
    Ok(Json(config))
}

pub async fn workers(call: Call) -> Result<Json<Value>> {
    let (runner, all) = (&call.app.runner, call.app.runner.lender.parallel as i64);
    let [queued, working] = runner.jobs.counts(&call.owner.team_id).await?;
    let idle = (all - working).max(0);
    Ok(Json(
        json!([{"queue": "simmer", "size": queued, "available": all, "idle": idle, "working": working, "paused": 0, "failed": 0}]),
    ))
}
