//! E2B's build steps, as Simmer's.

use serde::Deserialize;
use simmer_snapshotter::oci::Credentials;
use simmer_snapshotter::{BuildRequest, BuildSpec, Recipe, Settings, Step};

use crate::call::Call;
use crate::e2b::refuse;
use crate::e2b::sandboxes::origin_name;
use crate::error::{ApiError, Result};

/// The image that the SDKs build on unless they are told otherwise.
const BASE_IMAGE: &str = "e2bdev/base";

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Plan {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Option<Login>,
    force: Option<bool>,
    #[serde(default)]
    steps: Vec<Instruction>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
}

/// Other fields are those of the kinds that are refused.
#[derive(Deserialize)]
struct Login {
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    username: String,
    #[serde(default)]
    password: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Instruction {
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    args: Vec<String>,
    files_hash: Option<String>,
    force: Option<bool>,
    /// These three tell the SDK itself how to upload.
    #[serde(rename = "forceUpload")]
    _force_upload: Option<bool>,
    #[serde(rename = "resolveSymlinks")]
    _resolve_symlinks: Option<bool>,
    #[serde(rename = "gzip")]
    _gzip: Option<bool>,
}

/// E2B's commands are written for bash.
fn in_bash(command: &str) -> String {
    format!("exec \"$(command -v bash || echo sh)\" -c '{}'", command.replace('\'', r"'\''"))
}

fn as_user(name: &str) -> Step {
    Step::User { name: name.into(), sudo: false, existing: true }
}

impl Instruction {
    /// `user` is the one that steps run as, and this may change it.
    fn steps(&self, user: &mut String) -> Option<Vec<Step>> {
        let args: Vec<_> = self.args.iter().map(String::as_str).collect();
        Some(match (&*self.kind, &args[..]) {
            ("RUN", [command]) => vec![Step::Run(in_bash(command))],
            ("RUN", [command, other]) => {
                vec![as_user(other), Step::Run(in_bash(command)), as_user(user)]
            }
            ("WORKDIR", [folder]) => vec![Step::Workdir(folder.to_string())],
            ("USER", [name]) => {
                *user = name.to_string();
                vec![as_user(name)]
            }
            ("ENV", pairs) if pairs.len() % 2 == 0 => {
                let set = |pair: &[&str]| Step::Env { key: pair[0].into(), value: pair[1].into() };
                pairs.chunks(2).map(set).collect()
            }
            ("COPY", [source, destination, options @ ..]) => {
                let option = |index| options.get(index).copied().filter(|it: &&str| !it.is_empty());
                vec![Step::Copy {
                    sources: vec![source.to_string()],
                    destination: destination.to_string(),
                    owner: Some(option(0).unwrap_or(user).into()),
                    mode: option(1).map(|mode| u32::from_str_radix(mode, 8)).transpose().ok()?,
                    keep_links: true,
                }]
            }
            _ => return None,
        })
    }
}

impl Plan {
    pub fn request(self, call: &Call, settings: Settings) -> Result<BuildRequest> {
        let login = self.from_image_registry;
        refuse(
            login.as_ref().is_some_and(|it| it.kind != "registry"),
            "AWS or GCP registry logins",
        )?;
        let parent = match (&self.from_image, &self.from_template) {
            (Some(image), None) => (image == BASE_IMAGE).then_some("base"),
            (None, Some(name)) => Some(origin_name(call, name)),
            _ => return Err(ApiError::bad_request("give either fromImage or fromTemplate")),
        };
        let inherited =
            parent.and_then(|name| call.app.templates.get(&call.owner.team_id, name).ok());
        let inherited =
            inherited.and_then(|it| Some(it.current?.image.prestart.context.user.clone()));
        let mut user = inherited.filter(|user| user != "root").unwrap_or_else(|| "user".into());

        let mut recipe = Recipe { settings, ..Recipe::default() };
        let mut steps =
            vec![Step::User { name: user.clone(), sudo: parent.is_none(), existing: false }];
        for (number, instruction) in (1..).zip(&self.steps) {
            let Instruction { kind, files_hash, .. } = instruction;
            let unknown =
                || ApiError::bad_request(format!("step {number}: cannot read this {kind}"));
            recipe.step_contexts.extend(files_hash.clone().map(|hash| (steps.len(), hash)));
            steps.extend(instruction.steps(&mut user).ok_or_else(unknown)?);
        }
        // The name `root` is what a template has if it chose no user, and that means `user` here.
        steps.extend((user == "root").then(|| as_user("0")));
        let from = parent.map(|name| format!("template:{name}")).or(self.from_image);
        let [start_cmd, ready_cmd] =
            [self.start_cmd, self.ready_cmd].map(|it| it.as_deref().map(in_bash));
        let spec = BuildSpec { from: from.unwrap_or_default(), steps, start_cmd, ready_cmd };
        recipe.spec = spec.taken_literally();
        Ok(BuildRequest {
            recipe: Some(recipe),
            credentials: login
                .map(|Login { username, password, .. }| Credentials { username, password }),
            no_cache: self
                .steps
                .iter()
                .map(|it| it.force)
                .chain([self.force])
                .any(|it| it == Some(true)),
            is_admin: call.is_admin,
            ..BuildRequest::default()
        })
    }
}
