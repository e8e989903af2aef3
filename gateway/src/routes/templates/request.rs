//! What to build, as requests give it.

use std::collections::BTreeMap;

use serde::Deserialize;
use simmer_protocol::Language;
use simmer_snapshotter::oci::Credentials;
use simmer_snapshotter::plan::Op;
use simmer_snapshotter::{BuildRequest, BuildSpec, Dockerfile, Languages, Recipe, Settings};
use utoipa::ToSchema;

use crate::call::Call;
use crate::egress::Network;
use crate::error::{ApiError, Result};

/// Declares a request with the fields of a recipe, and `for_build` to lay those over a stored one.
macro_rules! request_with_recipe {
    ($(#[$outer:meta])* $name:ident { $($(#[$attribute:meta])* $field:ident: $kind:ty)? }) => {
        #[derive(Deserialize, ToSchema)]
        #[serde(deny_unknown_fields)]
        $(#[$outer])*
        pub struct $name {
            $(
                $(#[$attribute])*
                pub $field: $kind,
            )?
            /// An image, and the steps to take on it.
            build_spec: Option<BuildSpec>,
            /// A Dockerfile's text, in place of `build_spec`.
            dockerfile: Option<String>,
            /// Values for a Dockerfile's `ARG`s.
            build_args: Option<BTreeMap<String, String>>,
            /// Values for a Dockerfile's secret mounts. They are in no layer or log.
            build_secrets: Option<BTreeMap<String, String>>,
            /// The stage of a Dockerfile to build. The default is the last.
            target: Option<String>,
            /// The id from `POST /build-contexts` of the files that steps may copy.
            context: Option<String>,
            /// CPUs, from 1 to the operator's limit. The default is 1.
            vcpu: Option<u32>,
            /// Memory, from 256 to the operator's limit. The default is 1,024.
            memory_mib: Option<u32>,
            /// The size of a sandbox's disk, from 1,024 to the operator's limit. The default is 4,096.
            disk_mib: Option<u32>,
            /// A script that is already running in every sandbox. The default is a Dockerfile's `CMD`.
            start_cmd: Option<String>,
            /// A script that is tried until it succeeds, before a sandbox counts as ready.
            ready_cmd: Option<String>,
            /// A script that runs once, when a sandbox is given out.
            claim_cmd: Option<String>,
            /// Which of `python`, `ipython`, `javascript` and `bash` wait in a pool member. The default is `python`
            /// and `javascript`.
            #[schema(value_type = Option<Vec<String>>)]
            interpreters: Option<Vec<Language>>,
            /// Modules that a waiting Python has imported. The default is none.
            preload: Option<Vec<String>>,
            /// Further languages by name, laid over those that it has.
            #[schema(value_type = Option<BTreeMap<String, simmer_snapshotter::LanguageSpec>>)]
            languages: Option<Languages>,
            /// What the steps may reach. The default is the public internet.
            network: Option<Network>,
            /// The tags to move to the result, up to 64. The default is `["default"]`, which a bare name means.
            tags: Option<Vec<String>>,
            /// A login for the image's registry. It is stored encrypted, for rebuilds.
            credentials: Option<Credentials>,
            /// Whether to run every step again. The default is false.
            no_cache: Option<bool>,
        }

        impl $name {
            pub fn for_build(self, call: &Call, stored: Recipe) -> Result<BuildRequest> {
                let Self { vcpu, memory_mib, disk_mib, interpreters, preload, .. } = self;
                let Self { start_cmd, ready_cmd, claim_cmd, credentials, .. } = self;
                let sizes = Settings { vcpu, memory_mib, disk_mib, ..Settings::default() };
                let given = Settings { start_cmd, ready_cmd, claim_cmd, ..sizes };
                let given = Settings {
                    interpreters,
                    preload,
                    languages: self.languages.unwrap_or_default(),
                    ..given
                };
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
                    tags: self.tags.unwrap_or_default(),
                    is_admin: call.is_admin,
                    no_cache: self.no_cache.unwrap_or(false),
                    ..Default::default()
                })
            }
        }
    };
}

request_with_recipe!(
    #[schema(example = json!({"name": "my-app", "dockerfile": "FROM template:base\nRUN echo hello >/greeting"}))]
    CreateTemplate {
        /// Up to 64 of `a-z`, `0-9`, `.`, `_` and `-`.
        name: String
    }
);
request_with_recipe!(
    /// A field that is left out keeps what the last build had. But a new `dockerfile` resets `build_args` and
    /// `target`, and `start_cmd` too if it has a `CMD` or an `ENTRYPOINT`.
    #[schema(example = json!({"no_cache": true}))]
    Rebuild {}
);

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
