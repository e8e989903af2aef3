//! The processes that an owner wants a sandbox to keep running.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use simmer_common::Result;
use simmer_egress::Egress;
use simmer_egress::secrets::Variables;
use simmer_protocol::Context;
use simmer_protocol::supervision::Restart;

/// What a service or a schedule runs.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Invocation {
    pub command: String,
    pub env: Variables,
    pub working_dir: Option<String>,
    pub user: Option<String>,
}

impl Invocation {
    pub(crate) fn context(&self, defaults: &Context, egress: &Egress) -> Result<Context> {
        let mut context = defaults.clone();
        context.env.extend(egress.vault.open_variables(&self.env)?);
        context.user = self.user.clone().unwrap_or(context.user);
        context.working_dir = self.working_dir.clone().unwrap_or(context.working_dir);
        Ok(context)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Service {
    /// An empty command stands for the template's.
    pub invocation: Invocation,
    pub restart: Restart,
    pub keep_awake: bool,
    pub(crate) revision: u64,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Services {
    pub all: BTreeMap<String, Service>,
    /// Once this is set, memory that was saved earlier may hold a service that has since been deleted.
    pub(crate) has_had_any: bool,
}
