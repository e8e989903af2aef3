//! Writing records, with their variables encrypted, and counting their sandboxes' usage.

use std::sync::Arc;

use simmer_common::Result;
use simmer_egress::Egress;
use simmer_egress::secrets::Variables;
use simmer_store::{Store, UsageLog};

use crate::ownership::Ownership;

pub struct Records {
    pub store: Store,
    pub usage: UsageLog,
    pub egress: Arc<Egress>,
    pub ownership: Arc<dyn Ownership>,
}

impl Records {
    pub async fn seal(&self, team_id: &str, variables: &mut Variables) -> Result<()> {
        if variables.needs_sealing() && self.ownership.may_seal() {
            self.egress.vault.seal_variables(team_id, variables).await?;
        }
        Ok(())
    }
}
