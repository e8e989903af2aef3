//! The settings of builds, judging and jobs.

use std::num::NonZeroU16;
use std::time::Duration;

use serde::Deserialize;

use super::period::Period;

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Judge {
    template: Option<String>,
    parallel: Option<NonZeroU16>,
    cache_mib: u32,
    build_timeout: Period,
    job_retention: Period,
}

impl Default for Judge {
    fn default() -> Self {
        Self {
            template: None,
            parallel: None,
            cache_mib: 256,
            build_timeout: Period::seconds(30),
            job_retention: Period::seconds(86_400),
        }
    }
}

impl Judge {
    pub fn settings(&self) -> simmer_judge::Settings {
        let day = Duration::from_secs(86_400);
        simmer_judge::Settings {
            template: self.template.clone(),
            // Fewer would leave cores idle while sandboxes start and end.
            parallel: self.parallel.map_or(4 * simmer_runtime::cores(), |count| count.get().into()),
            cache_bytes: u64::from(self.cache_mib) << 20,
            build_timeout: self.build_timeout.0.map_or(day, |limit| limit.min(day)),
            job_retention: self.job_retention.0.unwrap_or(Duration::MAX),
        }
    }
}
