//! The routes that make, show and delete submissions.

use std::time::{Duration, Instant};

use axum::Json;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use simmer_common::Error;
use simmer_judge::jobs::{JobRow, NewJob};

use super::reply::{View, is_set};
use super::submission::{Faults, Given, MAX_BATCH, Submission};
use crate::bounded::List;
use crate::call::{Call, parse_large};
use crate::error::{ApiError, Code, Result, require};
use crate::headers::header_text;
use crate::runners::shared::caller;

/// The kind of the jobs that are submissions.
pub const KIND: &str = "judge0";
const LONGEST_WAIT: Duration = Duration::from_secs(900);
/// Clients look at once and then every 100 ms or more, so a look that waits a little saves them a round.
const GLANCE: Duration = Duration::from_millis(100);

type Answer = Result<(StatusCode, Json<Value>)>;

/// Queues those that are valid, and gives each one's token or its faults.
async fn submit(call: &Call, all: &[Given]) -> Result<Vec<std::result::Result<String, Faults>>> {
    let (caller, mut read, mut new) = (caller(call).await?, Vec::new(), Vec::new());
    for given in all {
        let submission =
            Submission::read(call, &caller, given, is_set(call, "base64_encoded")).await?;
        read.push(submission.map(|it| {
            new.push(NewJob {
                kind: KIND,
                request: json!(it).to_string(),
                callback_url: it.callback_url,
            })
        }));
    }
    let jobs = if new.is_empty() {
        Vec::new()
    } else {
        call.app.runner.jobs.submit(&call.owner.team_id, new).await?
    };
    let mut tokens = jobs.into_iter().map(|job| job.id);
    Ok(read.into_iter().map(|it| it.map(|()| tokens.next().unwrap_or_default())).collect())
}

async fn find(call: &Call, token: &str, wait: Duration) -> Result<JobRow> {
    let job = call.app.runner.jobs.get(&call.owner.team_id, token, wait).await?;
    if job.kind == KIND { Ok(job) } else { Err(Error::no_such("submission", token).into()) }
}

pub async fn create(mut call: Call) -> Answer {
    let (view, (body, share)) = (View::of(&call)?, call.submission(32 << 20, "32 MiB").await?);
    let token = match submit(&call, &[parse_large(body).await?]).await?.remove(0) {
        Ok(token) => token,
        Err(faults) => return Ok((StatusCode::UNPROCESSABLE_ENTITY, Json(json!(faults)))),
    };
    drop(share);
    let reply = match is_set(&call, "wait") {
        true => view
            .show(&call, &find(&call, &token, LONGEST_WAIT).await?)
            .await
            .unwrap_or_else(|error| json!({"token": token, "error": error.message})),
        false => json!({"token": token}),
    };
    Ok((StatusCode::CREATED, Json(reply)))
}

#[derive(Deserialize)]
struct Batch {
    submissions: List<Given, MAX_BATCH>,
}

pub async fn create_batch(mut call: Call) -> Answer {
    let (body, _share) = call.submission(32 << 20, "32 MiB").await?;
    let Batch { submissions: List(given) } = parse_large(body).await?;
    require(!given.is_empty(), "there should be at least one submission in a batch")?;
    let all = submit(&call, &given).await?;
    let status = if all.iter().any(|it| it.is_ok()) {
        StatusCode::CREATED
    } else {
        StatusCode::UNPROCESSABLE_ENTITY
    };
    Ok((
        status,
        Json(
            all.into_iter()
                .map(|it| it.map_or_else(|faults| json!(faults), |token| json!({"token": token})))
                .collect(),
        ),
    ))
}

pub async fn get(call: Call) -> Result<Json<Value>> {
    View::of(&call)?.show(&call, &find(&call, call.subject(), GLANCE).await?).await.map(Json)
}

/// One that is unknown is null.
async fn show_all(call: &Call, tokens: &[impl AsRef<str>], wait: Duration) -> Result<Vec<Value>> {
    let (view, began, mut all, mut size) = (View::of(call)?, Instant::now(), Vec::new(), 0);
    for token in tokens {
        match find(call, token.as_ref(), wait.saturating_sub(began.elapsed())).await {
            Ok(job) => {
                let shown = view.show(call, &job).await?;
                size += shown
                    .as_object()
                    .into_iter()
                    .flatten()
                    .filter_map(|(_, it)| it.as_str())
                    .map(str::len)
                    .sum::<usize>();
                require(
                    size <= 256 << 20,
                    "these submissions are larger than 256 MiB: ask for fewer, or for fewer fields",
                )?;
                all.push(shown);
            }
            Err(ApiError { code: Code::NotFound, .. }) => all.push(Value::Null),
            Err(error) => return Err(error),
        }
    }
    Ok(all)
}

pub async fn get_batch(call: Call) -> Result<Json<Value>> {
    let list = call
        .query::<String>("tokens")?
        .or(header_text(&call.head, "tokens").map(String::from))
        .unwrap_or_default();
    let tokens: Vec<_> = list.split(',').map(str::trim).filter(|it| !it.is_empty()).collect();
    require((1..=MAX_BATCH).contains(&tokens.len()), "a batch has 1 to 20 tokens")?;
    Ok(Json(json!({"submissions": show_all(&call, &tokens, GLANCE).await?})))
}

pub async fn list(call: Call) -> Result<Json<Value>> {
    let (page, size) =
        (call.query::<u32>("page")?.unwrap_or(1), call.query::<u32>("per_page")?.unwrap_or(20));
    require(
        page > 0 && (1..=1000).contains(&size),
        "page counts from 1, and per_page must be 1 to 1000",
    )?;
    let (page, size) = (i64::from(page), i64::from(size));
    let (tokens, count) =
        call.app.runner.jobs.list(&call.owner.team_id, KIND, size, (page - 1) * size).await?;
    let (pages, mut submissions) =
        ((count + size - 1) / size, show_all(&call, &tokens, Duration::ZERO).await?);
    submissions.retain(|it| !it.is_null());
    let (next, previous) = ((page < pages).then_some(page + 1), (page > 1).then_some(page - 1));
    let meta = json!({"current_page": page, "next_page": next, "prev_page": previous, "total_pages": pages, "total_count": count});
    Ok(Json(json!({"submissions": submissions, "meta": meta})))
}

pub async fn delete(call: Call) -> Result<Json<Value>> {
    let (mut view, job) = (View::of(&call)?, find(&call, call.subject(), Duration::ZERO).await?);
    require(job.status.is_final(), "a submission cannot be deleted until it has finished")?;
    view.is_base64 = true;
    let shown = view.show(&call, &job).await?;
    call.app.runner.jobs.delete(&job).await?;
    Ok(Json(shown))
}
