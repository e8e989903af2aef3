//! Lengths of time, as settings and flags give them.

use std::str::FromStr;
use std::time::Duration;

use serde::Deserialize;

/// A length of time, or never.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub struct Period(pub Option<Duration>);

impl Period {
    pub fn seconds(count: u64) -> Self {
        Self(Some(Duration::from_secs(count)))
    }
}

impl FromStr for Period {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if ["off", "never", "0"].contains(&text) {
            return Ok(Self(None));
        }
        let period = humantime::parse_duration(text)
            .map_err(|_| "expected a time such as 30s or 10m, or off")?;
        Ok(Self(Some(period).filter(|period| !period.is_zero())))
    }
}

impl TryFrom<String> for Period {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}
