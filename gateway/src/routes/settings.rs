//! The settings of sandboxes and tenants, as requests give them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use simmer_sandboxes::Changes;
use simmer_snapshotter::check_env;
use utoipa::ToSchema;

use super::previews::Access;
use crate::call::{Call, check_label, nullable};
use crate::egress::{Network, bind};
use crate::error::{Result, require};

const YEAR: u64 = 366 * 86_400;

/// Declares a request with the settings that all of them have, and `changes` to check those.
/// Serde cannot refuse unknown fields beside a flattened structure.
macro_rules! request_with_settings {
    ($name:ident { $($(#[$attribute:meta])* $field:ident: $kind:ty,)* }) => {
        #[derive(Deserialize, Serialize, ToSchema)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            $($(#[$attribute])* pub $field: $kind,)*
            name: Option<String>,
            /// Replaced whole.
            metadata: Option<BTreeMap<String, String>>,
            /// Replaced whole.
            env_vars: Option<BTreeMap<String, String>>,
            /// Replaced whole.
            network: Option<Network>,
            /// Variables, and the name of the secret that each stands in for. Replaced whole.
            secrets: Option<BTreeMap<String, String>>,
            /// The access for ports that are published without saying.
            preview_access: Option<Access>,
            #[serde(default, deserialize_with = "nullable")]
            idle_pause_seconds: Option<Option<f64>>,
            #[serde(default, deserialize_with = "nullable")]
            timeout_seconds: Option<Option<u64>>,
            #[serde(default, deserialize_with = "nullable")]
            auto_delete_seconds: Option<Option<u64>>,
        }

        impl $name {
            pub fn changes(&self, call: &Call) -> Result<Changes> {
                checked(Changes {
                    name: self.name.clone(),
                    metadata: self.metadata.clone(),
                    env_vars: self.env_vars.clone(),
                    idle_pause_seconds: self.idle_pause_seconds,
                    timeout_seconds: self.timeout_seconds,
                    auto_delete_seconds: self.auto_delete_seconds,
                    policy: self.network.as_ref().map(Network::policy).transpose()?,
                    secrets: self.secrets.as_ref().map(|names| bind(call, names)).transpose()?,
                    private_by_default: self.preview_access.map(Access::is_private),
                    ..Changes::default()
                })
            }
        }
    };
}

request_with_settings!(CreateSandbox {
    from_template: Option<String>,
    from_snapshot: Option<String>,
    workspace: Option<String>,
});

request_with_settings!(PatchSandbox {});

request_with_settings!(PutTenant {
    /// Applies at creation.
    template: Option<String>,
    /// Applies at creation.
    workspace: Option<String>,
});

pub fn checked(changes: Changes) -> Result<Changes> {
    check_label("name", changes.name.as_deref())?;
    changes.env_vars.iter().try_for_each(|env| check_env("env_vars", env))?;
    let metadata = || changes.metadata.iter().flatten();
    require(metadata().count() <= 64, "metadata has more than 64 keys")?;
    require(
        metadata().all(|(key, _)| (1..=256).contains(&key.len())),
        "metadata keys must be 1 to 256 bytes",
    )?;
    require(
        metadata().all(|(_, value)| value.len() <= 2048),
        "a metadata value is larger than 2 KiB",
    )?;
    let size: usize = metadata().map(|(key, value)| key.len() + value.len()).sum();
    require(size <= 16 << 10, "metadata is larger than 16 KiB")?;
    let idle_fits =
        changes.idle_pause_seconds.flatten().is_none_or(|s| (0.0..=YEAR as f64).contains(&s));
    require(idle_fits, "idle_pause_seconds must be from 0 to a year")?;
    let timeout_fits = changes.timeout_seconds.flatten().is_none_or(|s| (1..=YEAR).contains(&s));
    require(timeout_fits, "timeout_seconds must be from 1 to a year")?;
    let delete_fits = changes.auto_delete_seconds.flatten().is_none_or(|s| s <= 30 * 86_400);
    require(delete_fits, "auto_delete_seconds must be at most 30 days")?;
    Ok(changes)
}
