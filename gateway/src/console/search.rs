//! Searching a team's sandboxes, a page at a time.

use std::collections::BTreeMap;

use axum::Json;
use serde::Serialize;
use simmer_sandboxes::{Record, Status};
use utoipa::ToSchema;

use crate::call::Call;
use crate::error::{ApiError, Result, require};
use crate::routes::SandboxReply;
use crate::table::{Table, Who};

const MAX_WORDS: usize = 16;

pub fn routes(table: &mut Table) {
    table
        .add("GET /console/sandboxes", Who::Key, "Search sandboxes, or only tenants", search)
        .query(&["q", "status", "tenants", "limit", "offset"])
        .gives::<Found>("200");
}

#[derive(Serialize, ToSchema)]
struct Found {
    /// Those named exactly `q`, and then the newest first.
    sandboxes: Vec<SandboxReply>,
    total: usize,
    /// How many would be found with each `status`.
    states: BTreeMap<String, usize>,
}

/// Split at spaces, except between double quotes.
fn words(text: &str) -> Vec<String> {
    let mut is_quoted = false;
    let words = text.split(|letter: char| {
        is_quoted ^= letter == '"';
        letter.is_whitespace() && !is_quoted
    });
    words.map(|word| word.replace('"', "")).filter(|word| !word.is_empty()).collect()
}

fn has_pair(record: &Record, text: &str) -> bool {
    let is_it = |(key, value): (&String, &String)| {
        text.strip_prefix(key).and_then(|rest| rest.strip_prefix('=')) == Some(value)
    };
    record.metadata.iter().any(is_it)
}

fn has(record: &Record, word: &str) -> bool {
    if has_pair(record, word) {
        return true;
    }
    // Only the start of an id, or a few digits would be found in every other one.
    let word = word.to_lowercase();
    let template = simmer_snapshotter::shown_name(&record.template.tagged_key()).to_owned();
    let mut texts =
        [&record.name, &template].into_iter().chain(&record.tenant).chain(record.metadata.values());
    record.id.starts_with(&word) || texts.any(|text| text.to_lowercase().contains(&word))
}

fn find(call: &Call, text: &str, all: Vec<simmer_sandboxes::Found>) -> Result<Found> {
    let (words, only_tenants) = (words(text), call.query("tenants")?.unwrap_or(false));
    require(words.len() <= MAX_WORDS, "a search takes at most 16 words")?;
    let wanted =
        call.query_with("status", |it| Status::ALL.into_iter().find(|s| s.name() == it))?;
    let mut states = BTreeMap::from(Status::ALL.map(|status| (status.name().to_owned(), 0)));
    let mut rank = |record: &Record, status: Status| {
        // A pair is also found as it is shown, with spaces and no quotes.
        let matches = has_pair(record, text.trim()) || words.iter().all(|it| has(record, it));
        if (only_tenants && record.tenant.is_none()) || !matches {
            return None;
        }
        *states.get_mut(status.name())? += 1;
        let is_exact = !text.is_empty() && *record.tenant.as_ref().unwrap_or(&record.name) == text;
        wanted.is_none_or(|wanted| wanted == status).then_some(is_exact)
    };
    let mut found: Vec<_> = all.iter().filter_map(|it| Some((it.read(&mut rank)?, it))).collect();
    found.sort_by_key(|(is_exact, _)| !is_exact);
    let page = found.iter().skip(call.offset()?).take(call.limit(100)?);
    let sandboxes = page.map(|(_, sandbox)| SandboxReply::new(&call.app, sandbox.view())).collect();
    Ok(Found { sandboxes, total: found.len(), states })
}

/// The search runs on a thread of its own, since it reads every record of the team.
async fn search(call: Call) -> Result<Json<Found>> {
    let text: String = call.query("q")?.unwrap_or_default();
    let all = call.app.directory.survey(&call.owner.team_id, &text).await?;
    let found = tokio::task::spawn_blocking(move || find(&call, &text, all)).await;
    found.map_err(|panic| ApiError::internal(panic.to_string()))?.map(Json)
}

#[cfg(test)]
mod tests {
    #[test]
    fn quotes_keep_spaces_in_a_word() {
        let words = super::words(r#" acme  owner="Ada L" "" "not closed"#);
        assert_eq!(words, ["acme", "owner=Ada L", "not closed"]);
    }
}
