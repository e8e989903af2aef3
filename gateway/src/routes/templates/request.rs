//! What to build, as requests give it.

use std::collections::BTreeMap;

use serde::Deserialize;
use simmer_protocol::Language;
use simmer_snapshotter::oci::Credentials;
use simmer_snapshotter::plan::Op;
use simmer_snapshotter::{BuildRequest, BuildSpec, Dockerfile, Recipe, Settings};
use utoipa::ToSchema;

use crate::call::Call;
use crate::egress::Network;
use crate::error::{ApiError, Result};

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
            /// Give this in place of `build_spec`.
            dockerfile: Option<String>,
            /// These three are for a Dockerfile.
            build_args: Option<BTreeMap<String, String>>,
            build_secrets: Option<BTreeMap<String, String>>,
            target: Option<String>,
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
                if self.build_args.is_some() || self.target.is_some() {
                    let Some(dockerfile) = &mut recipe.dockerfile else {
                        return Err(ApiError::bad_request(
                            "build_args and target need a dockerfile",
                        ));
                    };
                    if let Some(given) = self.build_args {
                        dockerfile.arguments = given;
                    }
                    dockerfile.target =
                        self.target.or(dockerfile.target.take()).filter(|it| !it.is_empty());
                }
                recipe.settings = call.app.builder.settings().sized(given.over(recipe.settings))?;
                recipe.context = self.context.or(recipe.context);
                recipe.network = self.network.map_or(Ok(recipe.network), |rules| rules.policy())?;
                let recipe = Some(recipe).filter(|recipe| recipe.hash() != before);
                Ok(BuildRequest {
                    recipe,
                    credentials,
                    secrets: self.build_secrets,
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
    let has_source = stored.dockerfile.is_some() || !stored.spec.from.is_empty();
    let (spec, dockerfile) = match (spec, dockerfile) {
        (Some(spec), None) => (spec.taken_literally(), None),
        (None, Some(text)) => {
            (BuildSpec::default(), Some(Dockerfile { text, ..Dockerfile::default() }))
        }
        (None, None) if has_source => return Ok(stored),
        _ => return Err(ApiError::bad_request("give either build_spec or dockerfile")),
    };
    let default_workdir = dockerfile.as_ref().map(|_| "/".into());
    let mut recipe =
        Recipe { spec, dockerfile, default_workdir, step_contexts: Default::default(), ..stored };
    // The stored commands would hide the new ones. A faulty Dockerfile is refused later.
    let tasks =
        recipe.plan().into_iter().flat_map(|plan| plan.stages).flat_map(|stage| stage.tasks);
    let starts = tasks.into_iter().any(|task| matches!(task.op, Op::Cmd(_) | Op::Entrypoint(_)));
    recipe.settings.start_cmd.take_if(|_| starts || recipe.spec.start_cmd.is_some());
    recipe.settings.ready_cmd.take_if(|_| recipe.spec.ready_cmd.is_some());
    Ok(recipe)
}
