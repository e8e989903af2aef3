//! Settings: the file, overridden by variables and flags.

mod cluster;
mod judge;
mod period;

use std::collections::BTreeMap;
use std::fs::File;
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::{Parser, ValueEnum};
use serde::Deserialize;
use simmer_gateway::Tls;
use simmer_pool::MemorySettings;
use simmer_runtime::{firecracker, gvisor};
use simmer_snapshotter::ImageSettings;

pub use self::cluster::ClusterSettings;
pub use self::period::Period;

const SYSTEM_FILE: &str = "/etc/simmer/simmer.toml";

#[derive(Debug, Clone, Copy, PartialEq, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum BackendChoice {
    Auto,
    Firecracker,
    Gvisor,
    Namespace,
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub listen: SocketAddr,
    pub max_connections: NonZeroU32,
    pub expose_without_limits: bool,
    pub data_dir: PathBuf,
    pub database: Option<String>,
    pub storage: Option<String>,
    pub cluster: ClusterSettings,
    pub uploads: cluster::Uploads,
    pub backend: BackendChoice,
    pub default_template: Option<String>,
    pub template_aliases: BTreeMap<String, String>,
    pub images: ImageSettings,
    pub cgroup_parent: Option<PathBuf>,
    pub idle_pause: Period,
    pub idle_to_disk: Period,
    pub audit_retention: Period,
    pub judge: judge::Judge,
    pub memory: MemorySettings,
    pub tls: Option<Tls>,
    pub preview_domain: Option<String>,
    pub traces: TraceSettings,
    pub egress: simmer_egress::Settings,
    pub firecracker: firecracker::Settings,
    pub gvisor: gvisor::Settings,
    pub templates: BTreeMap<String, simmer_snapshotter::Settings>,
}

impl Default for Config {
    fn default() -> Self {
        let seconds = Period::seconds;
        Self {
            listen: ([127, 0, 0, 1], 8787).into(),
            max_connections: const { NonZeroU32::new(20_000).unwrap() },
            expose_without_limits: false,
            data_dir: user_data_dir().unwrap_or("/var/lib/simmer".into()),
            database: None,
            storage: None,
            cluster: Default::default(),
            uploads: Default::default(),
            backend: BackendChoice::Auto,
            default_template: None,
            template_aliases: BTreeMap::new(),
            images: ImageSettings::default(),
            cgroup_parent: None,
            idle_pause: seconds(30),
            idle_to_disk: seconds(600),
            audit_retention: seconds(90 * 86_400),
            judge: Default::default(),
            memory: MemorySettings::default(),
            tls: None,
            preview_domain: None,
            traces: Default::default(),
            egress: Default::default(),
            firecracker: firecracker::Settings::default(),
            gvisor: gvisor::Settings::default(),
            templates: BTreeMap::new(),
        }
    }
}

// Which gateway a command is about. A doc comment here would replace each command's own help.
#[derive(Debug, Parser)]
pub struct Location {
    /// Where the gateway keeps everything [default: /var/lib/simmer, or without root
    /// ~/.local/share/simmer]
    #[arg(long, global = true, env = "SIMMER_DATA_DIR", value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// A TOML file of settings [default: /etc/simmer/simmer.toml, if there is one]
    #[arg(long, global = true, env = "SIMMER_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// What isolates sandboxes [default: auto]
    #[arg(long, global = true, env = "SIMMER_BACKEND")]
    pub backend: Option<BackendChoice>,
}

#[derive(Debug, clap::Args)]
pub struct DatabaseArg {
    /// Keep the records in PostgreSQL
    #[arg(long, env = "SIMMER_DATABASE", value_name = "postgres://…", hide_env_values = true)]
    database: Option<String>,
}

impl DatabaseArg {
    pub fn apply(&self, config: &mut Config) {
        config.database =
            self.database.clone().or(config.database.take()).filter(|url| !url.is_empty());
    }
}

impl Location {
    pub fn from_environment() -> Self {
        Self::parse_from(["simmer"])
    }

    pub fn load(&self) -> Result<Config> {
        let system = || Some(Path::new(SYSTEM_FILE)).filter(|path| File::open(path).is_ok());
        let mut config = match self.config.as_deref().or_else(system) {
            Some(path) => read(path).with_context(|| format!("cannot use {}", path.display()))?,
            None => Config::default(),
        };
        config.data_dir = self.data_dir.clone().unwrap_or(config.data_dir);
        config.backend = self.backend.unwrap_or(config.backend);
        let variable =
            |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        config.firecracker.kernel = variable("SIMMER_KERNEL").or(config.firecracker.kernel);
        config.firecracker.modules =
            variable("SIMMER_KERNEL_MODULES").or(config.firecracker.modules);
        Ok(config)
    }
}

/// Reads a variable of this process's environment, and trims it. A blank one counts as unset.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// A text file's contents, without a byte order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path)?;
    if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") || bytes.contains(&0) {
        bail!("it is UTF-16 or binary: save it as UTF-8");
    }
    let text = String::from_utf8(bytes).context("it is not UTF-8: save it as that")?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

fn read(path: &Path) -> Result<Config> {
    let config = parse(&read_text(path)?)?;
    ensure!(config.memory.overcommit >= 1.0, "memory.overcommit must be at least 1");
    if let Some(domain) = &config.preview_domain {
        let is_plain =
            simmer_egress::Domain::try_from(domain.clone()).is_ok() && !domain.starts_with('*');
        ensure!(is_plain, "preview_domain must be a domain, such as preview.example.com");
    }
    for (name, settings) in &config.templates {
        settings.check().with_context(|| format!("in [templates.{name}]"))?;
    }
    Ok(config)
}

/// Errors give a line's number and never its text, which may hold a proxy's password.
fn parse(text: &str) -> Result<Config> {
    toml::from_str(text).or_else(|error: toml::de::Error| {
        let line = text[..error.span().map_or(0, |span| span.start)].matches('\n').count() + 1;
        // Serde quotes the unknown word, and then each one that it expected.
        let mut quoted = error.message().split('`').skip(1).step_by(2);
        let unknown = quoted.next().filter(|_| error.message().starts_with("unknown"));
        let distance =
            |known: &&str| strsim::damerau_levenshtein(unknown.unwrap_or_default(), known);
        match unknown.zip(quoted.min_by_key(distance)) {
            Some((unknown, nearest)) => {
                bail!("line {line}: `{unknown}` is unknown; the nearest is `{nearest}`")
            }
            None => bail!("line {line}: {}", error.message()),
        }
    })
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TraceSettings {
    pub endpoint: Option<String>,
    pub sample_ratio: Option<f64>,
}

pub fn is_rootless() -> bool {
    simmer_runtime::rootless::is_entered() || !rustix::process::geteuid().is_root()
}

/// The default data folder of a user who is not root.
fn user_data_dir() -> Option<PathBuf> {
    let folder = |name| std::env::var_os(name).map(PathBuf::from).filter(|it| it.is_absolute());
    let share = folder("XDG_DATA_HOME").or_else(|| Some(folder("HOME")?.join(".local/share")));
    Some(share.filter(|_| is_rootless())?.join("simmer"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistake_has_its_line_and_the_nearest_key() {
        for (text, expected) in [
            (
                "# a\r\nidle_puase = \"1s\"",
                "line 2: `idle_puase` is unknown; the nearest is `idle_pause`",
            ),
            (
                "[templates.a]\n\nmemory = 1",
                "line 3: `memory` is unknown; the nearest is `memory_mib`",
            ),
            ("backend = \"namspace\"", "line 1: `namspace` is unknown; the nearest is `namespace`"),
        ] {
            assert_eq!(parse(text).unwrap_err().to_string(), expected);
        }
    }
}
