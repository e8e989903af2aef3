//! A template's settings, and the checks on names, paths and variables that others share.

use serde::{Deserialize, Serialize};
use simmer_protocol::{Context, Env, Language, Prestart};
use simmer_runtime::Resources;

use crate::Invalid;
use crate::language::{Languages, check_languages};

const MAX_POOL: u32 = 10_000;
const MAX_ENV_ENTRY: usize = 127 << 10;
const MAX_ENV: usize = 1 << 20;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub min: Option<u32>,
    pub max: Option<u32>,
    pub vcpu: Option<u32>,
    pub memory_mib: Option<u32>,
    pub disk_mib: Option<u32>,
    pub pids: Option<u32>,
    pub user: Option<String>,
    pub workdir: Option<String>,
    #[serde(default)]
    pub env: Env,
    pub interpreters: Option<Vec<Language>>,
    pub preload: Option<Vec<String>>,
    pub start_cmd: Option<String>,
    pub ready_cmd: Option<String>,
    pub ready_timeout_s: Option<u32>,
    pub claim_cmd: Option<String>,
    #[serde(default, skip_serializing_if = "Languages::is_empty")]
    pub languages: Languages,
}

impl Settings {
    /// These settings, with gaps filled from `under`.
    pub fn over(self, under: Self) -> Self {
        Self {
            min: self.min.or(under.min),
            max: self.max.or(under.max),
            vcpu: self.vcpu.or(under.vcpu),
            memory_mib: self.memory_mib.or(under.memory_mib),
            disk_mib: self.disk_mib.or(under.disk_mib),
            pids: self.pids.or(under.pids),
            user: self.user.or(under.user),
            workdir: self.workdir.or(under.workdir),
            env: under.env.into_iter().chain(self.env).collect(),
            interpreters: self.interpreters.or(under.interpreters),
            preload: self.preload.or(under.preload),
            // One template's test of readiness says nothing of another's process.
            ready_cmd: self.ready_cmd.or(under.ready_cmd.filter(|_| self.start_cmd.is_none())),
            ready_timeout_s: self.ready_timeout_s.or(under.ready_timeout_s),
            start_cmd: self.start_cmd.or(under.start_cmd),
            claim_cmd: self.claim_cmd.or(under.claim_cmd),
            languages: under.languages.into_iter().chain(self.languages).collect(),
        }
    }

    pub fn check(&self) -> Result<(), Invalid> {
        for (name, value, range) in [
            ("min", self.min, 0..=self.max.unwrap_or(MAX_POOL)),
            ("max", self.max, 0..=MAX_POOL),
            ("vcpu", self.vcpu, 1..=32),
            ("memory_mib", self.memory_mib, 64..=1 << 20),
            ("disk_mib", self.disk_mib, 32..=1 << 20),
            ("pids", self.pids, 16..=1 << 20),
            ("ready_timeout_s", self.ready_timeout_s, 1..=3600),
        ] {
            if value.is_some_and(|value| !range.contains(&value)) {
                return Err(Invalid(format!(
                    "{name} must be {} to {}",
                    range.start(),
                    range.end()
                )));
            }
        }
        let can_wait = [Language::Python, Language::Javascript, Language::Ipython];
        if !self.interpreters.iter().flatten().all(|language| can_wait.contains(language)) {
            return Err(Invalid("interpreters may be python, javascript and ipython".into()));
        }
        let is_module = |name: &&String| {
            name.split('.').all(|part| {
                !part.is_empty() && part.chars().all(|c| c.is_alphanumeric() || c == '_')
            })
        };
        if let Some(name) = self.preload.iter().flatten().find(|name| !is_module(name)) {
            return Err(Invalid(format!("preload: {name:?} is not a module's name")));
        }
        for (field, command) in [
            ("start_cmd", &self.start_cmd),
            ("ready_cmd", &self.ready_cmd),
            ("claim_cmd", &self.claim_cmd),
        ] {
            command.iter().try_for_each(|command| check_text(field, command, MAX_COMMAND))?;
        }
        self.workdir.iter().try_for_each(|path| check_path("workdir", path))?;
        check_languages(&self.languages)?;
        check_env("env", &self.env)
    }

    pub fn resources(&self) -> Resources {
        Resources {
            vcpu: self.vcpu.unwrap_or(1),
            memory_mib: self.memory_mib.unwrap_or(512),
            disk_mib: self.disk_mib.unwrap_or(4096),
            pids: self.pids.unwrap_or(1024),
        }
    }

    pub fn prestart(&self) -> Prestart {
        let both = || vec![Language::Python, Language::Javascript];
        Prestart {
            context: Context {
                user: self.user.clone().unwrap_or_else(|| "root".into()),
                working_dir: self.workdir.clone().unwrap_or_else(|| "/home/user".into()),
                env: self.env.clone(),
                trust: None,
            },
            languages: self.interpreters.clone().unwrap_or_else(both),
            preload: self.preload.clone().unwrap_or_default(),
            rehearse: false,
            only_languages: false,
        }
    }
}

/// The name of a template or a workspace.
pub fn check_name(name: &str) -> Result<(), Invalid> {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "._-".contains(c);
    if name.len() > 64 || !name.starts_with(char::is_alphanumeric) || !name.chars().all(allowed) {
        let rule = "1 to 64 of a-z, 0-9, '.', '_' and '-', and start with a letter or digit";
        return Err(Invalid(format!("a name must be {rule}")));
    }
    Ok(())
}

/// A path inside a sandbox.
pub fn check_path(field: &str, path: &str) -> Result<(), Invalid> {
    let fault = if path.len() > 4095 {
        "is longer than 4095 bytes".into()
    } else if path.contains('\0') {
        format!("{path:?} contains a NUL byte")
    } else if path.split('/').any(|part| part == "..") {
        format!("{path:?} contains \"..\"")
    } else if !path.starts_with('/') {
        format!("{path:?} is not absolute")
    } else {
        return Ok(());
    };
    Err(Invalid(format!("{field} {fault}")))
}

pub fn check_env(field: &str, env: &Env) -> Result<(), Invalid> {
    // The kernel counts each entry's pointer and terminator against its own limit.
    if env.iter().map(|(name, value)| name.len() + value.len() + 10).sum::<usize>() > MAX_ENV {
        return Err(Invalid(format!("{field} is larger than 1 MiB")));
    }
    for (name, value) in env {
        let fault = if name.contains('\0') || value.contains('\0') {
            "contains a NUL byte"
        } else if name.is_empty() || name.contains('=') {
            "is not a variable's name"
        } else if name.len() + 1 + value.len() > MAX_ENV_ENTRY {
            "is larger than 127 KiB"
        } else {
            continue;
        };
        return Err(Invalid(format!(
            "{field} {:?} {fault}",
            &name[..name.floor_char_boundary(100)]
        )));
    }
    Ok(())
}

/// The kernel's limit on one argument, less some room.
pub(crate) const MAX_COMMAND: usize = 127 << 10;

pub(crate) fn check_text(field: &str, text: &str, limit: usize) -> Result<(), Invalid> {
    let fault = if text.trim().is_empty() {
        "is empty".into()
    } else if text.len() > limit {
        format!("is longer than {limit} bytes")
    } else if text.contains('\0') {
        "contains a NUL byte".into()
    } else {
        return Ok(());
    };
    Err(Invalid(format!("{field} {fault}")))
}
