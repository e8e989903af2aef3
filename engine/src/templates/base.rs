//! What a build starts from: an image, or another template.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use async_trait::async_trait;
use reqwest::Url;
use serde::Deserialize;
use simmer_egress::Egress;
use simmer_protocol::Env;
use simmer_runtime::blocking;
use simmer_snapshotter::oci::{self, Credentials, Pull, Route, Source};
use simmer_snapshotter::plan::Habits;
use simmer_snapshotter::{Invalid, Settings, Stack, Template, TooLarge};

use super::SYSTEM;
use super::build::{Failure, Job, OrFail};
use crate::{DEFAULT_TEAM, Engine};

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ImageSettings {
    pub mirrors: BTreeMap<String, String>,
    pub insecure: Vec<String>,
    pub docker_config: Option<PathBuf>,
    pub max_mib: u64,
    /// The most that a team may ask for, for a template's sandboxes.
    pub max_vcpu: u32,
    pub max_memory_mib: u32,
    pub max_disk_mib: u32,
}

impl Default for ImageSettings {
    fn default() -> Self {
        let in_home = || Some(std::env::home_dir()?.join(".docker"));
        let folder = std::env::var_os("DOCKER_CONFIG").map(PathBuf::from).or_else(in_home);
        let docker_config = folder.map(|folder| folder.join("config.json"));
        Self {
            mirrors: BTreeMap::new(),
            insecure: Vec::new(),
            docker_config,
            max_mib: 20 << 10,
            max_vcpu: 4,
            max_memory_mib: 4096,
            max_disk_mib: 8192,
        }
    }
}

impl Engine {
    /// With every size given, and within what a team may ask for.
    pub fn sized(&self, mut settings: Settings) -> crate::Result<Settings> {
        let most = &self.settings.images;
        for (name, value, default, least, most) in [
            ("vcpu", &mut settings.vcpu, 1, 1, most.max_vcpu),
            ("memory_mib", &mut settings.memory_mib, 1024, 256, most.max_memory_mib),
            ("disk_mib", &mut settings.disk_mib, 4096, 1024, most.max_disk_mib),
        ] {
            if !(least..=most).contains(value.get_or_insert(default.min(most))) {
                let rule = format!("{name} must be {least} to {most}, which is images.max_{name}");
                return Err(crate::Error::Invalid(rule));
            }
        }
        Ok(settings)
    }
}

/// What a stage starts from, and what it ends as.
#[derive(Clone, Default)]
pub struct Foundation {
    pub stack: Stack,
    pub settings: Settings,
    pub habits: Habits,
    pub arguments: Env,
}

pub enum Base<'a> {
    Image(Source),
    Template(&'a str),
    Nothing,
}

pub fn login_label(template_id: &str) -> String {
    format!("registry {template_id}")
}

impl<'a> Base<'a> {
    pub fn parse(from: &'a str) -> Result<Self, Invalid> {
        Ok(match from.strip_prefix("template:") {
            Some(name) => Self::Template(name),
            None if from == "scratch" => Self::Nothing,
            None => Self::Image(from.parse()?),
        })
    }

    /// To be stored. It names the registry, so that a later `from` cannot send it to another.
    pub fn login(
        &self,
        Credentials { username, password }: &Credentials,
    ) -> Result<String, Invalid> {
        let registry = if let Self::Image(source) = self { source.registry() } else { None };
        match registry {
            _ if username.len() + password.len() > 16 << 10 => {
                Err(Invalid("credentials are larger than 16 KiB".into()))
            }
            Some(registry) => Ok(serde_json::json!([registry, username, password]).to_string()),
            None => Err(Invalid("credentials are only for an image in a registry".into())),
        }
    }
}

struct Guarded {
    egress: Arc<Egress>,
    is_admin: bool,
    mirrors: Vec<Url>,
}

#[async_trait]
impl Route for Guarded {
    async fn client(&self, url: &Url) -> Result<reqwest::Client> {
        let is_mirror = self.mirrors.iter().any(|mirror| mirror.origin() == url.origin());
        self.egress.dialer.client(url, self.is_admin || is_mirror).await
    }
}

fn is_loopback(registry: &str) -> bool {
    let url = Url::parse(&format!("http://{registry}")).ok();
    let host = url.as_ref().and_then(Url::host_str).unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

impl Job {
    /// Waits for a system template to be built, so it must not hold a lane.
    pub async fn parent(&self, name: &str) -> Result<Arc<Template>, Failure> {
        self.build.log.say(format_args!("starting from the template {name}"));
        let pool = self.engine.pool_within(&self.template.team_id, name, Duration::MAX).await;
        Ok(pool.or_fail("image_pull_failed")?.template())
    }

    pub async fn foundation_of(&self, parent: Arc<Template>) -> Result<Foundation, Failure> {
        let (catalog, settings) = (
            self.engine.catalog.clone(),
            Settings { min: None, max: None, ..parent.settings.clone() },
        );
        let stack =
            blocking(move || catalog.stack_of(&parent)).await.or_fail("image_pull_failed")?;
        Ok(Foundation { stack, settings, ..Foundation::default() })
    }

    pub async fn image(&self, source: &Source) -> Result<Foundation, Failure> {
        let pulled = self.pull(source).await.map_err(|error| {
            Failure::new(
                if error.is::<TooLarge>() { "image_too_large" } else { "image_pull_failed" },
                error,
            )
        })?;
        let workdir = pulled.workdir.map(|path| simmer_protocol::absolute("/", &path));
        let settings =
            Settings { env: pulled.env, user: pulled.user, workdir, ..Settings::default() };
        Ok(Foundation {
            stack: pulled.stack,
            settings,
            habits: pulled.habits,
            arguments: Env::new(),
        })
    }

    async fn pull(&self, source: &Source) -> Result<oci::Pulled> {
        ensure!(
            self.is_admin || !source.names_host_path(),
            "an image on the gateway's host needs an admin key"
        );
        let Some(registry) = source.registry() else { return self.pull_as(source, None).await };
        if let Some(own) = self.own_login(registry) {
            return self.pull_as(source, Some(own)).await;
        }
        let Some(login) = self.operators_login(registry).await? else {
            return self.pull_as(source, None).await;
        };
        match self.pull_as(source, Some(login)).await {
            // A login that has expired must not keep a public image out.
            Err(error) if !error.is::<TooLarge>() => {
                self.pull_as(source, None).await.map_err(|_| error)
            }
            pulled => pulled,
        }
    }

    async fn pull_as(
        &self,
        source: &Source,
        credentials: Option<Credentials>,
    ) -> Result<oci::Pulled> {
        let (settings, build) = (&self.engine.settings.images, self.build.clone());
        let mirrors = settings.mirrors.values().flat_map(|url| Url::parse(url)).collect();
        let loopback = source.registry().filter(|registry| is_loopback(registry));
        let options = Pull {
            route: Arc::new(Guarded {
                egress: self.engine.egress.clone(),
                is_admin: self.is_admin,
                mirrors,
            }),
            team: self.template.team_id.clone(),
            credentials,
            mirrors: settings.mirrors.clone(),
            insecure: settings.insecure.iter().cloned().chain(loopback.map(String::from)).collect(),
            max_bytes: settings.max_mib.saturating_mul(1 << 20),
            progress: Arc::new(move |line| build.log.say(line)),
        };
        oci::pull(source, options, &self.engine.catalog.layers).await
    }

    fn own_login(&self, registry: &str) -> Option<Credentials> {
        let kept = self
            .engine
            .egress
            .vault
            .kept(&self.template.team_id, &login_label(&self.template.id))?;
        let [known, username, password] = serde_json::from_str::<[String; 3]>(&kept).ok()?;
        (known == registry).then_some(Credentials { username, password })
    }

    async fn operators_login(&self, registry: &str) -> Result<Option<Credentials>> {
        let file = self.engine.settings.images.docker_config.clone();
        let is_operators = [DEFAULT_TEAM, SYSTEM].contains(&&*self.template.team_id);
        let (Some(file), registry) = (file.filter(|_| is_operators), registry.to_owned()) else {
            return Ok(None);
        };
        match blocking(move || Credentials::from_docker_config(&file, &registry)).await {
            Err(error) if error.is::<oci::Unusable>() => {
                self.build.log.say(format_args!("pulling with no login: {}", error.root_cause()));
                Ok(None)
            }
            found => found,
        }
    }
}
