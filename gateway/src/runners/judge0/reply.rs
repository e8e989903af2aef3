//! A submission as Judge0 shows it, with the fields that were asked for.

use serde_json::{Map, Value, json};
use simmer_judge::jobs::{JobRow, JobStatus};

use super::perform::{Ran, stored};
use super::submission::{FLAGS, NUMBERS, Submission, decoded};
use crate::call::{Call, parse_json, timestamp};
use crate::error::{ApiError, ErrorDetail, Result};

/// Their ids count from 1.
pub const STATUSES: [&str; 14] = [
    "In Queue",
    "Processing",
    "Accepted",
    "Wrong Answer",
    "Time Limit Exceeded",
    "Compilation Error",
    "Runtime Error (SIGSEGV)",
    "Runtime Error (SIGXFSZ)",
    "Runtime Error (SIGFPE)",
    "Runtime Error (SIGABRT)",
    "Runtime Error (NZEC)",
    "Runtime Error (Other)",
    "Internal Error",
    "Exec Format Error",
];
const USUAL: [&str; 8] =
    ["token", "stdout", "stderr", "compile_output", "message", "time", "memory", "status"];
/// The official SDK fails on any field beyond these and the two lists of the request's.
const OF_RESULT: [&str; 6] =
    ["exit_code", "exit_signal", "wall_time", "created_at", "finished_at", "status_id"];
const OF_REQUEST: [&str; 9] = [
    "source_code",
    "language_id",
    "language",
    "stdin",
    "expected_output",
    "compiler_options",
    "command_line_arguments",
    "callback_url",
    "additional_files",
];
const IN_BASE64: [&str; 7] =
    ["source_code", "stdin", "expected_output", "stdout", "stderr", "compile_output", "message"];

/// Which fields a call wants, and in what form.
pub struct View {
    fields: Vec<&'static str>,
    pub is_base64: bool,
}

fn of_request() -> impl Iterator<Item = &'static str> {
    OF_REQUEST.into_iter().chain(NUMBERS.iter().map(|it| it.name)).chain(FLAGS)
}

pub fn is_set(call: &Call, name: &str) -> bool {
    call.query.iter().any(|(key, value)| key == name && value.eq_ignore_ascii_case("true"))
}

fn result(job: &JobRow) -> Value {
    let text = job.result.as_deref().unwrap_or_default();
    let ran = match job.status {
        JobStatus::Queued => Ran { status_id: 1, ..Ran::default() },
        JobStatus::Running => Ran { status_id: 2, ..Ran::default() },
        _ => serde_json::from_str(text).unwrap_or_else(|_| {
            let cause =
                serde_json::from_str::<ErrorDetail>(text).map(|it| it.message).unwrap_or_default();
            Ran {
                status_id: if cause.contains("Exec format error") { 14 } else { 13 },
                message: stored(cause),
                ..Ran::default()
            }
        }),
    };
    let mut all = json!(ran);
    all["status"] =
        json!({"id": ran.status_id, "description": STATUSES.get(ran.status_id.wrapping_sub(1))});
    all["token"] = json!(job.id);
    all["created_at"] = json!(timestamp(job.created_us as u64 / 1000));
    all["finished_at"] = json!(job.finished_ms.map(|ms| timestamp(ms as u64)));
    all
}

fn request(submission: &Submission) -> Value {
    let mut all = json!(submission);
    all["language"] = json!({"id": submission.language_id, "name": submission.language_name});
    for (number, value) in
        NUMBERS.iter().filter_map(|it| Some((it, *submission.numbers.get(it.name)?)))
    {
        all[number.name] =
            if number.is_time() { json!(format!("{value:?}")) } else { json!(value as u64) };
    }
    FLAGS.iter().for_each(|flag| all[flag] = submission.has(flag).into());
    all
}

/// A callback has the usual fields, always in base64.
pub fn callback(job: &JobRow) -> Value {
    let mut all = result(job);
    USUAL.into_iter().map(|field| (field, all[field].take())).collect()
}

impl View {
    pub fn of(call: &Call) -> Result<Self> {
        let known = || USUAL.into_iter().chain(OF_RESULT).chain(of_request());
        let asked: String = call.query("fields")?.unwrap_or_default();
        let asked: Vec<_> = asked.split(',').map(str::trim).filter(|it| !it.is_empty()).collect();
        let unknown: Vec<_> = asked
            .iter()
            .copied()
            .filter(|it| *it != "*" && known().all(|field| field != *it))
            .collect();
        if !unknown.is_empty() {
            return Err(ApiError::bad_request(format!("invalid fields: [{}]", unknown.join(", "))));
        }
        let is_asked = |field: &&str| asked.contains(&"*") || asked.contains(field);
        let fields =
            if asked.is_empty() { USUAL.into() } else { known().filter(is_asked).collect() };
        Ok(Self { fields, is_base64: is_set(call, "base64_encoded") })
    }

    pub async fn show(&self, call: &Call, job: &JobRow) -> Result<Value> {
        let (mut result, mut asked, mut shown) = (result(job), Value::Null, Map::new());
        if of_request().any(|field| self.fields.contains(&field)) {
            asked = request(&parse_json(call.app.runner.jobs.request(job).await?.as_bytes())?);
        }
        for field in &self.fields {
            let mut value =
                result.get_mut(field).or(asked.get_mut(field)).map(Value::take).unwrap_or_default();
            if let Some(bytes) = decoded(
                &value
                    .as_str()
                    .filter(|_| !self.is_base64 && IN_BASE64.contains(field))
                    .map(String::from),
            ) {
                let message =
                    "a field of this submission is not UTF-8: ask with base64_encoded=true";
                value = str::from_utf8(&bytes).map_err(|_| ApiError::bad_request(message))?.into();
            }
            shown.insert((*field).into(), value);
        }
        Ok(shown.into())
    }
}
