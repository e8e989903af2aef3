//! What a template is built from: an image, and steps to take on it.

use serde::{Deserialize, Serialize};
use simmer_protocol::Env;
use utoipa::ToSchema;

pub(crate) use crate::settings::{MAX_COMMAND, check_text};
use crate::variables::{check_expansion, plain_but_for};
use crate::{Invalid, check_env};

pub const MAX_STEPS: usize = 256;
pub(crate) const MAX_PATH: usize = 4095;
const MAX_NAME: usize = 255;
pub(crate) const MAX_SOURCES: usize = 1024;
const MAX_SPEC: usize = 2 << 20;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct BuildSpec {
    /// An image, such as `python:3.12-slim`, or `template:NAME`.
    pub from: String,
    /// Up to 256. The default is none.
    #[serde(default)]
    pub steps: Vec<Step>,
    /// A script that is already running in every sandbox.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_cmd: Option<String>,
    /// A script that is tried until it succeeds, before a sandbox counts as ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready_cmd: Option<String>,
}

// All text but commands and keys may refer to variables, and goes through `expand`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = BuildStep)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
pub enum Step {
    /// A script to run.
    Run(String),
    /// A variable for later steps and for sandboxes.
    Env {
        /// Its name.
        key: String,
        /// Its value, which may extend the one that it has, as in `/opt/bin:$PATH`.
        value: String,
    },
    /// A variable for later steps, which the template does not keep. An `Env` hides it.
    Arg {
        /// Its name.
        key: String,
        /// Its value.
        value: String,
    },
    /// Where later steps and programs start.
    Workdir(String),
    /// Whom later steps and programs run as.
    User {
        /// The user, who is made if need be.
        name: String,
        /// Whether the user may use sudo. The default is false.
        #[serde(default)]
        sudo: bool,
        /// Whether to leave a missing user missing. The default is false.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        existing: bool,
    },
    /// Files to copy from the context.
    Copy {
        /// Up to 1,024 paths or globs in the context.
        sources: Vec<String>,
        /// Where they go.
        destination: String,
        /// A user, with an optional `:group`. The default is root.
        #[serde(skip_serializing_if = "Option::is_none")]
        owner: Option<String>,
        /// Their permissions, in decimal. The default is their own.
        #[serde(skip_serializing_if = "Option::is_none")]
        mode: Option<u32>,
        /// Whether a link is copied as that, and not as what it leads to. The default is false.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        keep_links: bool,
    },
}

impl BuildSpec {
    /// This is for a spec whose writer meant its text as it stands. A variable may still extend
    /// itself.
    pub fn taken_literally(mut self) -> Self {
        let plain = |text: &mut String| *text = plain_but_for("", text);
        for step in &mut self.steps {
            match step {
                Step::Run(_) => {}
                Step::Env { key, value } | Step::Arg { key, value } => {
                    *value = plain_but_for(key, value)
                }
                Step::Workdir(text) | Step::User { name: text, .. } => plain(text),
                Step::Copy { sources, destination, owner, .. } => {
                    sources.iter_mut().chain(owner).chain([destination]).for_each(plain);
                }
            }
        }
        self
    }

    pub fn check(&self) -> Result<(), Invalid> {
        check_text("from", &self.from, MAX_PATH)?;
        if self.steps.len() > MAX_STEPS {
            return Err(Invalid(format!("a build may have at most {MAX_STEPS} steps")));
        }
        for (number, step) in (1..).zip(&self.steps) {
            step.check().map_err(|fault| Invalid(format!("step {number}: {fault}")))?;
        }
        for (field, command) in [("start_cmd", &self.start_cmd), ("ready_cmd", &self.ready_cmd)] {
            command.iter().try_for_each(|command| check_text(field, command, MAX_COMMAND))?;
        }
        if !serde_json::to_vec(self).is_ok_and(|json| json.len() <= MAX_SPEC) {
            return Err(Invalid("the build spec is larger than 2 MiB".into()));
        }
        Ok(())
    }
}

impl Step {
    pub(crate) fn check(&self) -> Result<(), Invalid> {
        match self {
            Self::Run(command) => check_text("run", command, MAX_COMMAND),
            Self::Env { key, value } | Self::Arg { key, value } => {
                check_env("the variable", &Env::from([(key.clone(), value.clone())]))?;
                if key.contains(char::is_whitespace) {
                    return Err(Invalid(format!("{key:?} is not a variable's name")));
                }
                check_expansion(value)
            }
            Self::Workdir(path) => check_expandable("workdir", path, MAX_PATH),
            Self::User { name, .. } => check_user("user", name),
            Self::Copy { sources, destination, owner, mode, .. } => {
                if !(1..=MAX_SOURCES).contains(&sources.len()) {
                    return Err(Invalid(format!("copy needs 1 to {MAX_SOURCES} sources")));
                }
                if mode.is_some_and(|mode| mode > 0o7777) {
                    return Err(Invalid("mode must be at most 4095 (7777 in octal)".into()));
                }
                sources.iter().try_for_each(|path| check_expandable("a source", path, MAX_PATH))?;
                owner.iter().try_for_each(|owner| check_user("owner", owner))?;
                check_expandable("destination", destination, MAX_PATH)
            }
        }
    }
}

pub(crate) fn check_user(field: &str, name: &str) -> Result<(), Invalid> {
    check_expandable(field, name, MAX_NAME)?;
    if name.starts_with('-') || name.contains(|c: char| c.is_whitespace() || c.is_control()) {
        return Err(Invalid(format!("{field} {name:?} is not a user's name")));
    }
    Ok(())
}

pub(crate) fn check_expandable(field: &str, text: &str, limit: usize) -> Result<(), Invalid> {
    check_text(field, text, limit)?;
    check_expansion(text)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read(step: &Value) -> Result<BuildSpec, String> {
        let spec = json!({"from": "alpine", "steps": [step]});
        let spec: BuildSpec = serde_json::from_value(spec).map_err(|error| error.to_string())?;
        spec.check().map(|()| spec).map_err(|error| error.0)
    }

    #[test]
    fn steps_keep_their_wire_shape() {
        for step in [
            json!({"run": "true"}),
            json!({"env": {"key": "A", "value": ""}}),
            json!({"workdir": "/srv"}),
            json!({"user": {"name": "app", "sudo": true}}),
            json!({"copy": {"sources": ["a"], "destination": "/b", "mode": 0o755}}),
        ] {
            assert_eq!(json!(read(&step).unwrap()), json!({"from": "alpine", "steps": [step]}));
        }
    }

    #[test]
    fn a_bad_step_is_named() {
        for (step, cause) in [
            (json!({"jump": "x"}), "jump"),
            (json!({"user": {"name": "app", "root": true}}), "root"),
            (json!({"user": {"name": "a\nb"}}), "not a user's name"),
            (json!({"run": "a\0"}), "step 1: run contains a NUL"),
            (json!({"env": {"key": "A=", "value": ""}}), "not a variable's name"),
            (json!({"workdir": "${A"}), "not closed"),
            (json!({"copy": {"sources": [], "destination": "/"}}), "sources"),
        ] {
            let error = read(&step).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
