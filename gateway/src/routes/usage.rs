//! What a team's sandboxes have used, as JSON or CSV.

use axum::Json;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::Value;
use simmer_protocol::unix_ms;
use simmer_snapshotter::shown_name;
use simmer_store::{GroupBy, UsageQuery, UsageRow};
use utoipa::ToSchema;

use crate::call::{Call, instant, timestamp};
use crate::error::{ApiError, Result, require};
use crate::headers::header_text;
use crate::table::{Table, Who};

const DAY_MS: i64 = 86_400_000;
const DEFAULT_DAYS: i64 = 31;
const MAX_DAYS: i64 = 400;
/// A reply that would have more rows is refused, since a bill must not be cut short in silence.
const MAX_ROWS: usize = 100_000;
const SUMS: [&str; 6] = [
    "cpu_seconds",
    "active_seconds",
    "memory_mib_seconds",
    "disk_mib_hours",
    "egress_bytes",
    "runs",
];

pub fn routes(table: &mut Table) {
    table
        .add("GET /usage", Who::Key, "Sum what sandboxes have used", report)
        .query(&[
            "group_by",
            "from",
            "to",
            "tenant",
            "sandbox_id",
            "format",
            "team_id",
            "limit",
            "offset",
        ])
        .gives_list::<Usage>("200");
}

/// It has only those of the four names that it is grouped by.
#[derive(Serialize, ToSchema)]
#[schema(as = Consumption)]
struct Usage {
    /// This is null for sandboxes that are no tenant's.
    #[serde(skip_serializing_if = "Option::is_none")]
    tenant: Option<Option<String>>,
    /// This is null for sandboxes for one call.
    #[serde(skip_serializing_if = "Option::is_none")]
    sandbox_id: Option<Option<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    template: Option<String>,
    /// The date in UTC.
    #[serde(skip_serializing_if = "Option::is_none")]
    day: Option<String>,
    cpu_seconds: f64,
    active_seconds: f64,
    /// The memory that it was given, for as long as it was active.
    memory_mib_seconds: f64,
    /// The size of its disk, for as long as it existed.
    disk_mib_hours: f64,
    /// The bytes that its connections carried, both ways.
    egress_bytes: i64,
    runs: i64,
}

impl Usage {
    fn new(row: UsageRow, group_by: GroupBy) -> Self {
        Self {
            tenant: matches!(group_by, GroupBy::Tenant | GroupBy::Sandbox).then_some(row.tenant),
            sandbox_id: (group_by == GroupBy::Sandbox).then_some(row.sandbox_id),
            template: row.template.map(|key| shown_name(&key).into()),
            day: row.day_ms.map(|ms| timestamp(ms as u64)[..10].into()),
            cpu_seconds: row.cpu_us as f64 / 1e6,
            active_seconds: row.active_ms as f64 / 1e3,
            memory_mib_seconds: row.memory_mib_ms as f64 / 1e3,
            disk_mib_hours: (row.disk_mib_seconds as f64 / 3600.0 * 1e6).round() / 1e6,
            egress_bytes: row.egress_bytes,
            runs: row.runs,
        }
    }
}

fn csv(rows: &[Usage], names: &[&str]) -> anyhow::Result<Vec<u8>> {
    let (mut writer, columns) = (csv::Writer::from_writer(Vec::new()), [names, &SUMS].concat());
    writer.write_record(&columns)?;
    for row in rows {
        let row = serde_json::to_value(row)?;
        writer.write_record(columns.iter().map(|column| match &row[column] {
            // A spreadsheet would run such a name as a formula.
            Value::String(text) if text.trim_start().starts_with(['=', '+', '-', '@']) => {
                format!("'{text}")
            }
            Value::String(text) => text.clone(),
            other => other.as_f64().map(|number| number.to_string()).unwrap_or_default(),
        }))?;
    }
    Ok(writer.into_inner()?)
}

async fn report(call: Call) -> Result<Response> {
    let (group_by, names): (_, &[&str]) = match call.query::<String>("group_by")?.as_deref() {
        None | Some("tenant") => (GroupBy::Tenant, &["tenant"]),
        Some("sandbox") => (GroupBy::Sandbox, &["sandbox_id", "tenant"]),
        Some("template") => (GroupBy::Template, &["template"]),
        Some("day") => (GroupBy::Day, &["day"]),
        Some(_) => {
            return Err(ApiError::bad_request("group_by must be tenant, sandbox, template or day"));
        }
    };
    let now = unix_ms() as i64;
    let (from, to) = (call.query_with("from", instant)?, call.query_with("to", instant)?);
    // An end goes back to a whole hour, and this one must not leave out the present.
    let to_ms = to.unwrap_or(now.max(from.unwrap_or(0)) + DAY_MS);
    let from_ms = from.unwrap_or((to_ms.min(now) - DEFAULT_DAYS * DAY_MS).max(0));
    require(from_ms <= to_ms, "from is after to")?;
    let is_short = group_by != GroupBy::Day || to_ms.min(now) - from_ms <= MAX_DAYS * DAY_MS;
    require(is_short, "group_by=day covers at most 400 days")?;
    let wants_csv = match call
        .query_with("format", |it| ["json", "csv"].into_iter().find(|known| *known == it))?
    {
        Some(format) => format == "csv",
        None => {
            header_text(&call.head, "accept").is_some_and(|types| types.starts_with("text/csv"))
        }
    };
    let (tenant, sandbox_id) = (call.query("tenant")?, call.query("sandbox_id")?);
    let (team_id, offset, limit) =
        (call.team_in_query()?, call.offset()?, call.limit(MAX_ROWS + 1)?);
    call.app.registry.count_usage(&team_id);
    let query = UsageQuery { team_id, group_by, from_ms, to_ms, tenant, sandbox_id, offset, limit };
    let rows = call.app.usage.report(&query).await?;
    require(
        rows.len() <= MAX_ROWS,
        "there are more than 100,000 rows: ask for a shorter time, or give limit and offset",
    )?;
    let rows: Vec<_> = rows.into_iter().map(|row| Usage::new(row, group_by)).collect();
    Ok(match wants_csv {
        true => ([(header::CONTENT_TYPE, "text/csv; charset=utf-8")], csv(&rows, names)?)
            .into_response(),
        false => Json(rows).into_response(),
    })
}
