//! Network rules and secrets as requests give them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use simmer_egress::secrets::Binding;
use simmer_egress::{Policy, Rule};
use simmer_snapshotter::check_env;
use utoipa::ToSchema;

use crate::call::Call;
use crate::error::{ApiError, Result};

/// Addresses, CIDRs, domains and `*.` wildcards.
#[derive(Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Network {
    /// Up to 256 addresses, CIDRs, domains or `*.` domains. Alone, it allows only these. It wins over `deny_out`.
    allow_out: Option<Vec<String>>,
    /// Up to 256 of the same. Alone, it allows all but these. `0.0.0.0/0` denies everything.
    deny_out: Option<Vec<String>>,
}

impl Network {
    pub fn policy(&self) -> Result<Policy> {
        let [allow, deny] =
            [&self.allow_out, &self.deny_out].map(|list| list.as_deref().unwrap_or_default());
        Policy::parse(allow, deny)
            .map_err(|error| ApiError::bad_request(format!("network.{error}")))
    }
}

impl From<Policy> for Network {
    fn from(Policy { allow_out, deny_out }: Policy) -> Self {
        let texts = |rules: Vec<Rule>| Some(rules.into_iter().map(String::from).collect());
        Self { allow_out: texts(allow_out), deny_out: texts(deny_out) }
    }
}

/// Takes variables, each with a secret's name.
pub fn bind(call: &Call, names: &BTreeMap<String, String>) -> Result<BTreeMap<String, Binding>> {
    check_env("secrets", names)?;
    let bind = |(variable, name): (&String, &String)| {
        let binding = call.app.egress.vault.bind(&call.owner.team_id, name);
        // A 404 would say that the sandbox is missing.
        Ok((variable.clone(), binding.map_err(|error| ApiError::bad_request(error.to_string()))?))
    };
    names.iter().map(bind).collect()
}
