//! Summing usage over a span of time.

use anyhow::Result;
use simmer_protocol::unix_ms;

use super::{DAY_MS, HOUR_MS, HOURS_KEPT_MS, UsageLog, floor};
use crate::sql::{Row, Statement, sql};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum GroupBy {
    Tenant,
    Sandbox,
    Template,
    Day,
}

#[derive(Debug, Clone)]
pub struct UsageQuery {
    pub team_id: String,
    pub group_by: GroupBy,
    /// Both ends go back to a whole hour, or to a whole day where the hours are no longer kept. So spans
    /// that meet share nothing.
    pub from_ms: i64,
    pub to_ms: i64,
    pub tenant: Option<String>,
    pub sandbox_id: Option<String>,
    pub offset: usize,
    pub limit: usize,
}

/// It has only the names that it is grouped by.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct UsageRow {
    pub tenant: Option<String>,
    pub sandbox_id: Option<String>,
    pub template: Option<String>,
    pub day_ms: Option<i64>,
    pub cpu_us: i64,
    pub active_ms: i64,
    pub memory_mib_ms: i64,
    pub egress_bytes: i64,
    pub runs: i64,
    pub disk_mib_seconds: i64,
}

fn ceil(ms: i64, length: i64) -> i64 {
    floor(ms + length - 1, length)
}

impl UsageQuery {
    fn span(&self, now: i64) -> (i64, i64) {
        let step = |ms| if ms < now - HOURS_KEPT_MS { DAY_MS } else { HOUR_MS };
        (floor(self.from_ms, step(self.from_ms)), floor(self.to_ms, step(self.to_ms)))
    }

    fn keys(&self) -> &'static str {
        match self.group_by {
            GroupBy::Tenant => "tenant",
            GroupBy::Sandbox => "sandbox_id, tenant",
            GroupBy::Template => "template",
            GroupBy::Day => "day",
        }
    }

    fn add_filters(&self, sql: &mut Statement) {
        sql.push(" AND team_id = ?", &*self.team_id).push_if(" AND tenant = ?", &self.tenant);
        sql.push_if(" AND sandbox_id = ?", &self.sandbox_id);
    }

    fn statement(&self, now: i64) -> Statement {
        let ((from, to), keys) = (self.span(now), self.keys());
        let sum = |column| format!("CAST(sum({column}) AS BIGINT)");
        let sums = ["cpu_us", "active_ms", "memory_mib_ms", "egress_bytes", "runs", "disk"]
            .map(sum)
            .join(", ");
        let until = to.min(now).max(from);
        let periods: Vec<_> = match self.group_by {
            GroupBy::Day => (floor(from, DAY_MS)..=until).step_by(DAY_MS as usize).collect(),
            _ => vec![0],
        };
        let length = if self.group_by == GroupBy::Day { DAY_MS } else { until };
        let period = |day: &i64| {
            let ends = [*day, from.max(*day), until.min(day + length)];
            format!("({})", ends.map(|ms| format!("CAST({ms} AS BIGINT)")).join(", "))
        };
        let periods = periods.iter().map(period).collect::<Vec<_>>().join(", ");
        let mut sql = sql!(format!(
            "WITH periods (day, since, until) AS (VALUES {periods}) SELECT {sums}, {keys} FROM (\
             SELECT tenant, sandbox_id, template, day, \
             0 AS cpu_us, 0 AS active_ms, 0 AS memory_mib_ms, 0 AS egress_bytes, 0 AS runs, \
             size_mib * (CASE WHEN to_ms < until THEN to_ms ELSE until END \
             - CASE WHEN from_ms > since THEN from_ms ELSE since END) / 1000 AS disk \
             FROM disks, periods WHERE since < until AND from_ms < until AND (to_ms IS NULL OR to_ms > since)"
        ));
        self.add_filters(&mut sql);
        // Whole days come from their own rows, and only the two ends from those of hours.
        let first_day = ceil(from, DAY_MS).min(to);
        let last_day = floor(to, DAY_MS).max(first_day);
        for (length, since, until) in
            [(HOUR_MS, from, first_day), (DAY_MS, first_day, last_day), (HOUR_MS, last_day, to)]
        {
            sql.text += &format!(
                " UNION ALL SELECT tenant, sandbox_id, template, start_ms - start_ms % {DAY_MS}, \
                 cpu_us, active_ms, memory_mib_ms, egress_bytes, runs, 0 FROM usage \
                 WHERE length_ms = {length} AND start_ms >= {since} AND start_ms < {until}"
            );
            self.add_filters(&mut sql);
        }
        let order = if self.group_by == GroupBy::Day { "DESC" } else { "NULLS FIRST" };
        sql.push(
            &format!(") AS parts GROUP BY {keys} ORDER BY {keys} {order} LIMIT ?"),
            self.limit as i64,
        );
        sql.push(" OFFSET ?", i64::try_from(self.offset).unwrap_or(i64::MAX));
        sql
    }

    fn read(&self, row: &Row) -> UsageRow {
        let [cpu_us, active_ms, memory_mib_ms, egress_bytes, runs, disk_mib_seconds] =
            [0, 1, 2, 3, 4, 5].map(|column| row.number(column).unwrap_or(0));
        let sums = UsageRow {
            cpu_us,
            active_ms,
            memory_mib_ms,
            egress_bytes,
            runs,
            disk_mib_seconds,
            ..UsageRow::default()
        };
        match self.group_by {
            GroupBy::Tenant => UsageRow { tenant: row.text(6), ..sums },
            GroupBy::Sandbox => UsageRow {
                sandbox_id: row.text(6).filter(|id| !id.is_empty()),
                tenant: row.text(7),
                ..sums
            },
            GroupBy::Template => UsageRow { template: row.text(6), ..sums },
            GroupBy::Day => UsageRow { day_ms: row.number(6), ..sums },
        }
    }
}

impl UsageLog {
    /// It includes all that this host has counted, unless that cannot be written just now.
    pub async fn report(&self, query: &UsageQuery) -> Result<Vec<UsageRow>> {
        let _ = self.flush().await;
        let rows = self.store.read_aside(query.statement(unix_ms() as i64)).await?;
        Ok(rows.iter().map(|row| query.read(row)).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_that_meet_share_nothing() {
        let (now, minute) = (1000 * DAY_MS, HOUR_MS / 60);
        let span = |from_ms, to_ms| {
            let (team_id, tenant, sandbox_id, offset, limit) = Default::default();
            let group_by = GroupBy::Tenant;
            UsageQuery { team_id, group_by, from_ms, to_ms, tenant, sandbox_id, offset, limit }
                .span(now)
        };
        for boundary in [now - DAY_MS - 330 * minute, now - 200 * DAY_MS - 330 * minute] {
            assert_eq!(span(0, boundary).1, span(boundary, now).0);
        }
    }
}
