//! What to build, as requests give it.

use serde::Deserialize;
use simmer_pool::{BuildRequest, Recipe};
use simmer_protocol::Language;
use simmer_snapshotter::oci::Credentials;
use simmer_snapshotter::{BuildSpec, Settings, dockerfile};
use utoipa::ToSchema;

use crate::call::Call;
use crate::egress::Network;
use crate::error::{ApiError, Result, require};

/// Declares a request with the fields of a recipe, and `for_build` to lay those over a stored one.
macro_rules! request_with_recipe {
    ($name:ident { $field:ident: $kind:ty }) => {
        #[derive(Deserialize, ToSchema)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            pub $field: $kind,
            /// `{from, steps, start_cmd, ready_cmd}`.
            #[schema(value_type = Option<Object>)]
            build_spec: Option<BuildSpec>,
            /// In place of `build_spec`.
            dockerfile: Option<String>,
            context: Option<String>,
            vcpu: Option<u32>,
            memory_mib: Option<u32>,
            disk_mib: Option<u32>,
            start_cmd: Option<String>,
            ready_cmd: Option<String>,
            claim_cmd: Option<String>,
            #[schema(value_type = Option<Vec<String>>)]
            interpreters: Option<Vec<Language>>,
            preload: Option<Vec<String>>,
            network: Option<Network>,
            /// `{username, password}`.
            #[schema(value_type = Option<Object>)]
            credentials: Option<Credentials>,
        }

        impl $name {
            pub fn for_build(self, call: &Call, stored: Recipe) -> Result<BuildRequest> {
                let Self { vcpu, memory_mib, disk_mib, interpreters, preload, .. } = self;
                let Self { start_cmd, ready_cmd, claim_cmd, credentials, .. } = self;
                let sizes = Settings { vcpu, memory_mib, disk_mib, ..Settings::default() };
                let given = Settings { start_cmd, ready_cmd, claim_cmd, ..sizes };
                let given = Settings { interpreters, preload, ..given };
                let before = stored.hash();
                let mut recipe = with_spec(stored, self.build_spec, self.dockerfile)?;
                recipe.settings = sized(given.over(recipe.settings))?;
                recipe.context = self.context.or(recipe.context);
                recipe.network = self.network.map_or(Ok(recipe.network), |rules| rules.policy())?;
                let recipe = Some(recipe).filter(|recipe| recipe.hash() != before);
                Ok(BuildRequest {
                    recipe,
                    credentials,
                    is_admin: call.is_admin,
                    ..Default::default()
                })
            }
        }
    };
}

request_with_recipe!(CreateTemplate { name: String });
request_with_recipe!(Rebuild { no_cache: Option<bool> });

fn with_spec(
    stored: Recipe,
    spec: Option<BuildSpec>,
    dockerfile: Option<String>,
) -> Result<Recipe> {
    let (spec, default_workdir) = match (spec, dockerfile) {
        (Some(spec), None) => (spec.taken_literally(), None),
        (None, Some(text)) => (dockerfile::parse(text)?, Some("/".into())),
        (None, None) if !stored.spec.from.is_empty() => return Ok(stored),
        _ => return Err(ApiError::bad_request("give either build_spec or dockerfile")),
    };
    let mut settings = stored.settings;
    // These would hide the new spec's own.
    settings.start_cmd = settings.start_cmd.filter(|_| spec.start_cmd.is_none());
    settings.ready_cmd = settings.ready_cmd.filter(|_| spec.ready_cmd.is_none());
    Ok(Recipe { spec, default_workdir, settings, step_contexts: Default::default(), ..stored })
}

/// With every size given, and within what a team may ask for.
pub fn sized(mut settings: Settings) -> Result<Settings> {
    for (name, value, default, range) in [
        ("vcpu", &mut settings.vcpu, 1, 1..=4),
        ("memory_mib", &mut settings.memory_mib, 1024, 256..=4096),
        ("disk_mib", &mut settings.disk_mib, 4096, 1024..=8192),
    ] {
        let message = format!("{name} must be {} to {}", range.start(), range.end());
        require(range.contains(value.get_or_insert(default)), &message)?;
    }
    Ok(settings)
}
