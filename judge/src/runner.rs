//! Putting this crate's parts together.

use std::sync::Arc;
use std::time::Duration;

use simmer_common::{Result, Tasks};
use simmer_egress::Egress;
use simmer_pool::Pools;
use simmer_store::Store;

use crate::builds::{Build, Builds, Source};
use crate::intake::Intake;
use crate::jobs::{self, Jobs, Work};
use crate::lender::{Caller, Lender};
use crate::toolchains::Toolchains;

pub struct Settings {
    /// This is the template of the calls that cannot name one.
    pub template: Option<String>,
    pub parallel: usize,
    pub cache_bytes: u64,
    pub build_timeout: Duration,
    pub job_retention: Duration,
}

pub struct Runner {
    pub template: Option<String>,
    pub lender: Arc<Lender>,
    pub builds: Builds,
    pub toolchains: Toolchains,
    pub intake: Intake,
    pub jobs: Arc<Jobs>,
    tasks: Tasks,
}

impl Runner {
    pub fn new(
        settings: Settings,
        pools: Arc<Pools>,
        egress: Arc<Egress>,
        store: Store,
        tasks: Tasks,
    ) -> Self {
        let lender = Lender::new(pools, settings.parallel);
        Self {
            template: settings.template,
            builds: Builds::new(lender.clone(), settings.cache_bytes, settings.build_timeout),
            toolchains: Toolchains::new(lender.clone()),
            intake: Intake::default(),
            jobs: Jobs::new(store, egress, settings.job_retention),
            lender,
            tasks,
        }
    }

    /// Builds a source whose run gets a verdict. A missing tool would fail there as a wrong program does.
    pub async fn build_to_judge(&self, caller: &Caller, source: Source) -> Result<Build> {
        let language = &source.language;
        if language.spec.build.is_none() && language.interpreter.is_none() {
            self.toolchains.require(caller, language).await?;
        }
        self.builds.build(caller, source).await
    }

    pub fn start_jobs(&self, work: Arc<dyn Work>) {
        jobs::start(self.jobs.clone(), work, self.lender.parallel, &self.tasks);
    }
}
