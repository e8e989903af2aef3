//! Commands that run at the times of a cron line.

use croner::parser::{CronParser, Seconds, Year};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};
use simmer_common::{Error, Result};

use super::service::Invocation;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Schedule {
    pub cron: String,
    pub timezone: String,
    pub invocation: Invocation,
    pub timeout_s: f64,
    /// It moves on as a run begins, which is what makes a time fire once.
    pub next_ms: Option<u64>,
}

impl Schedule {
    /// Gives its first time after this one.
    pub(crate) fn next_after(&self, unix_ms: u64) -> Result<u64> {
        let invalid = |field: &str, error: String| Error::Invalid(format!("{field}: {error}"));
        let parser = CronParser::builder().seconds(Seconds::Optional).year(Year::Disallowed);
        let cron = parser.sloppy_ranges(true).build().parse(&self.cron);
        let cron = cron.map_err(|error| invalid("cron", error.to_string()))?;
        let unknown = |_| {
            invalid("timezone", format!("{:?} is not one such as \"Europe/Paris\"", self.timezone))
        };
        let zone = TimeZone::get(&self.timezone).map_err(unknown)?;
        let now = Timestamp::from_second(unix_ms as i64 / 1000).map_err(anyhow::Error::from)?;
        let next = cron.find_next_occurrence(&now.to_zoned_datetime(zone), false);
        Ok(next
            .map_err(|_| invalid("cron", "its time never comes".into()))?
            .timestamp()
            .as_millisecond() as u64)
    }
}

#[cfg(test)]
mod tests {
    use simmer_egress::secrets::Variables;

    use super::*;

    fn next(cron: &str, timezone: &str, after: &str) -> Result<String> {
        let (env, command) = (Variables::Plain(Default::default()), String::new());
        let invocation = Invocation { command, env, working_dir: None, user: None };
        let schedule = Schedule {
            cron: cron.into(),
            timezone: timezone.into(),
            invocation,
            timeout_s: 1.0,
            next_ms: None,
        };
        let at = schedule.next_after(after.parse::<Timestamp>().unwrap().as_millisecond() as u64)?;
        Ok(Timestamp::from_millisecond(at as i64).unwrap().to_string())
    }

    #[test]
    fn a_time_fires_once_when_the_clocks_change() {
        let nightly = |after| next("30 2 * * *", "Europe/Paris", after).unwrap();
        // That night has no half past two.
        assert_eq!(nightly("2027-03-27T12:00:00Z"), "2027-03-28T01:00:00Z");
        // This one has two.
        assert_eq!(nightly("2027-10-30T12:00:00Z"), "2027-10-31T00:30:00Z");
        assert_eq!(nightly("2027-10-31T00:30:00.200Z"), "2027-11-01T01:30:00Z");
    }

    #[test]
    fn lines_read_as_a_crontabs_do() {
        for (cron, first) in [
            ("0 9 * * 1", "2027-01-04T09:00:00Z"),
            ("0 9 * * 7", "2027-01-03T09:00:00Z"),
            ("@monthly", "2027-02-01T00:00:00Z"),
            ("*/10 * * * * *", "2027-01-01T00:00:10Z"),
        ] {
            assert_eq!(next(cron, "UTC", "2027-01-01T00:00:00Z").unwrap(), first, "{cron}");
        }
        for cron in ["", "* * * *", "61 * * * *", "0 0 30 2 *"] {
            assert!(next(cron, "UTC", "2027-01-01T00:00:00Z").is_err(), "{cron}");
        }
    }
}
