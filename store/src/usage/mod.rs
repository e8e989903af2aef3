//! What sandboxes have used, by the hour and by the day.

mod log;
mod report;

pub use self::log::{Amounts, Consumer, UsageLog};
pub use self::report::{GroupBy, UsageQuery, UsageRow};

pub(crate) const COLUMNS: &str = "team_id, length_ms, start_ms, sandbox_id, writer, tenant, template, \
    cpu_us, active_ms, memory_mib_ms, egress_bytes, runs";
const HOUR_MS: i64 = 3_600_000;
const DAY_MS: i64 = 24 * HOUR_MS;
/// Days are kept for good.
const HOURS_KEPT_MS: i64 = 92 * DAY_MS;

fn floor(ms: i64, length: i64) -> i64 {
    ms - ms.rem_euclid(length)
}
