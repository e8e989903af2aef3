//! The settings of sandboxes and tenants, as requests give them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use simmer_sandboxes::{Changes, Size};
use simmer_snapshotter::check_env;
use utoipa::ToSchema;

use super::previews::Access;
use crate::call::{Call, check_label, nullable};
use crate::egress::{Network, bind};
use crate::error::{Result, require};
use crate::mounts::Mount;

const YEAR: u64 = 366 * 86_400;

/// Declares a request with the settings that all of them have, and `changes` to check those.
/// An idempotency key's digest is of its JSON, so a field that is added must be left out when absent.
/// Serde cannot refuse unknown fields beside a flattened structure.
macro_rules! request_with_settings {
    ($name:ident { $($(#[$attribute:meta])* $field:ident: $kind:ty,)* }) => {
        #[derive(Deserialize, Serialize, ToSchema)]
        #[serde(deny_unknown_fields)]
        #[schema(example = json!({"metadata": {"owner": "Ada"}, "idle_pause_seconds": 300}))]
        pub struct $name {
            $($(#[$attribute])* pub $field: $kind,)*
            /// Up to 64 characters. It need not be unique.
            name: Option<String>,
            /// Labels to find it by: up to 64 keys of 256 bytes, values of 2 KiB, and 16 KiB in all. Replaced
            /// whole.
            metadata: Option<BTreeMap<String, String>>,
            /// Variables for every program: 127 KiB each, and 1 MiB in all. Replaced whole.
            env_vars: Option<BTreeMap<String, String>>,
            /// What it may reach. The default is the public internet. Replaced whole.
            network: Option<Network>,
            /// Up to 32 variables, and the name of the secret that each stands in for. Replaced whole.
            secrets: Option<BTreeMap<String, String>>,
            /// The access for ports that are published without saying. The default is `public`.
            preview_access: Option<Access>,
            /// Pauses it after this long idle. 0 is never. The default, null, is the gateway's setting.
            #[serde(default, deserialize_with = "nullable")]
            idle_pause_seconds: Option<Option<f64>>,
            /// Pauses it after this long active, busy or not. The default, null, is never.
            #[serde(default, deserialize_with = "nullable")]
            timeout_seconds: Option<Option<u64>>,
            /// Deletes it after this long paused, up to 30 days. The default, null, is never.
            #[serde(default, deserialize_with = "nullable")]
            auto_delete_seconds: Option<Option<u64>>,
            /// CPUs, from 1 to 32. The default is the template's.
            #[serde(skip_serializing_if = "Option::is_none")]
            vcpu: Option<u32>,
            /// Memory, from 64 MiB. The default is the template's.
            #[serde(skip_serializing_if = "Option::is_none")]
            memory_mib: Option<u32>,
            /// The disk's size, from 32 MiB. The default is the template's. It only grows.
            #[serde(skip_serializing_if = "Option::is_none")]
            disk_mib: Option<u32>,
            /// One writable, and up to 4 that are read-only. Replaced whole, but a writable one stays.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub mounts: Option<Vec<Mount>>,
        }

        impl $name {
            pub fn size(&self) -> Result<Size> {
                Ok(Size { vcpu: self.vcpu, memory_mib: self.memory_mib, disk_mib: self.disk_mib }.check()?)
            }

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
    /// A template's name, with an optional `:tag`. The default is the gateway's.
    from_template: Option<String>,
    /// The id of a snapshot to start from, in place of a template.
    from_snapshot: Option<String>,
    /// A workspace to mount, writable, at `/workspace`.
    workspace: Option<String>,
});

request_with_settings!(PatchSandbox {});

request_with_settings!(PutTenant {
    /// It applies at creation. An upgrade changes it afterwards.
    template: Option<String>,
    /// A workspace to mount, writable, at `/workspace`.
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
