//! A team's load over time, worked out from what runs now and the events that led to it.

use std::collections::HashSet;

use axum::Json;
use serde_json::{Value, json};
use simmer_common::Error;
use simmer_protocol::unix_ms;
use simmer_sandboxes::{EventKind, Query, Status};
use simmer_store::EventQuery;

use crate::call::{Call, timestamp};
use crate::error::{ApiError, Result, require};
use crate::table::{Table, Who};

const MAX_EVENTS: usize = 200_000;
const MAX_POINTS: u64 = 720;
const LEAST_STEP_S: u64 = 5;
const DEFAULT_SPAN_S: u64 = 7 * 86_400;

pub fn routes(table: &mut Table) {
    table.add("GET /e2b/teams/{id}/metrics", Who::Key, "", series).query(&["start", "end"]);
    table
        .add("GET /e2b/teams/{id}/metrics/max", Who::Key, "", peak)
        .query(&["start", "end", "metric"]);
}

struct Point {
    at_s: u64,
    /// The most that ran at once, from `at_s` until the next point.
    running: usize,
    starts_per_second: f64,
}

/// The oldest is first.
async fn points(call: &Call) -> Result<Vec<Point>> {
    let (team_id, now_s) = (call.team_id(), unix_ms() / 1000);
    if call.subject() != team_id {
        return Err(Error::no_such("team", call.subject()).into());
    }
    let end = call.query("end")?.unwrap_or(now_s).min(now_s);
    let start = call.query("start")?.unwrap_or(end.saturating_sub(DEFAULT_SPAN_S));
    require(start <= end, "start is after end")?;
    call.app.registry.store_events(&team_id).await;
    let active = Query { statuses: Some(vec![Status::Active]), ..Query::default() };
    let active = call.app.directory.sandboxes(&team_id, &active).await?;
    let mut running: HashSet<_> =
        active.iter().map(|it| it.read(|record, _| record.id.clone())).collect();
    let (starts, ends) = (
        [EventKind::Created, EventKind::Resumed].map(EventKind::name),
        [EventKind::Paused, EventKind::Deleted].map(EventKind::name),
    );
    let kinds = [starts, ends].concat().into_iter().map(String::from).collect();
    let query = EventQuery {
        team_id,
        kinds,
        from_ms: start as i64 * 1000,
        limit: MAX_EVENTS,
        is_brief: true,
        ..EventQuery::default()
    };
    let events = call.app.webhooks.events(&query).await?;
    require(events.len() < MAX_EVENTS, "there are 200,000 events since then: give a later start")?;

    let step = (end - start).div_ceil(MAX_POINTS).max(LEAST_STEP_S);
    let (mut events, mut points) = (events.into_iter().peekable(), Vec::new());
    // Takes back the events from a time on. Gives the most that ran meanwhile, and how many started.
    let mut go_back_to = |at_s: u64| {
        let (mut most, mut started) = (running.len(), 0);
        while let Some(event) = events.next_if(|it| it.at_ms >= at_s as i64 * 1000) {
            if starts.contains(&&*event.kind) {
                started += 1;
                running.remove(&event.sandbox_id);
            } else if event.data["was_paused"] != true {
                running.insert(event.sandbox_id);
            }
            most = most.max(running.len());
        }
        (most, started)
    };
    go_back_to(end + 1);
    for at_s in (0..=(end - start) / step).rev().map(|index| start + index * step) {
        let (running, started) = go_back_to(at_s);
        points.push(Point { at_s, running, starts_per_second: f64::from(started) / step as f64 });
    }
    points.reverse();
    Ok(points)
}

async fn series(call: Call) -> Result<Json<Vec<Value>>> {
    let show = |Point { at_s, running, starts_per_second }| {
        json!({
            "timestamp": timestamp(at_s * 1000), "timestampUnix": at_s,
            "concurrentSandboxes": running, "sandboxStartRate": starts_per_second,
        })
    };
    Ok(Json(points(&call).await?.into_iter().map(show).collect()))
}

async fn peak(call: Call) -> Result<Json<Value>> {
    let points = points(&call).await?;
    let measure: fn(&Point) -> f64 = match call.query::<String>("metric")?.as_deref() {
        Some("concurrent_sandboxes") => |it| it.running as f64,
        Some("sandbox_start_rate") => |it| it.starts_per_second,
        _ => {
            return Err(ApiError::bad_request(
                "metric must be concurrent_sandboxes or sandbox_start_rate",
            ));
        }
    };
    let all = points.iter().map(|it| (it.at_s, measure(it)));
    let (at_s, value) = all.max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or_default();
    Ok(Json(json!({"timestamp": timestamp(at_s * 1000), "timestampUnix": at_s, "value": value})))
}
