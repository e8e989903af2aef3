//! What this host says about itself, in a cluster or not.

use std::sync::Arc;

use simmer_pool::{Admission, Pools};
use simmer_runtime::Backend;
use simmer_sandboxes::Registry;
use simmer_snapshotter::TemplateIndex;

use crate::roster::Report;

pub struct Reporter {
    pub backend: Arc<dyn Backend>,
    pub templates: Arc<TemplateIndex>,
    pub pools: Arc<Pools>,
    pub admission: Arc<Admission>,
    pub registry: Arc<Registry>,
}

impl Reporter {
    pub fn describe(&self, report: &mut Report) {
        let warm = self.pools.list().into_iter().filter(|pool| pool.ready > 0);
        report.warm = warm.map(|pool| (pool.template.tagged_key(), pool.ready)).collect();
        (report.memory_used, report.memory_budget) = self.admission.memory();
        (report.has_room, report.sandboxes) = (self.admission.has_room(), self.registry.count());
        report.fingerprint = self.backend.fingerprint().map(Into::into);
        (report.is_building, report.opens_variables) = (self.is_building(), true);
    }

    pub(crate) fn is_building(&self) -> bool {
        self.templates.running_builds().iter().any(|build| self.templates.is_own(build))
    }
}
