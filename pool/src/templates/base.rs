//! What a build starts from: an image, or another template.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use reqwest::Url;
use serde::Deserialize;
use simmer_egress::Egress;
use simmer_runtime::blocking;
use simmer_snapshotter::oci::{self, Credentials, Pull, Route, Source};
use simmer_snapshotter::{Invalid, Settings, Stack, Template, TooLarge};

use super::SYSTEM;
use super::build::{Failure, Job, OrFail};
use crate::DEFAULT_TEAM;

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ImageSettings {
    pub mirrors: BTreeMap<String, String>,
    pub insecure: Vec<String>,
    pub docker_config: Option<PathBuf>,
    pub max_mib: u64,
}

impl Default for ImageSettings {
    fn default() -> Self {
        let in_home = || Some(std::env::home_dir()?.join(".docker"));
        let folder = std::env::var_os("DOCKER_CONFIG").map(PathBuf::from).or_else(in_home);
        let docker_config = folder.map(|folder| folder.join("config.json"));
        Self { mirrors: BTreeMap::new(), insecure: Vec::new(), docker_config, max_mib: 20 << 10 }
    }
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
    pub async fn parent(&self) -> Result<Option<Arc<Template>>, Failure> {
        let Ok(Base::Template(name)) = Base::parse(&self.template.recipe.spec.from) else {
            return Ok(None);
        };
        self.build.log.say(format_args!("starting from the template {name}"));
        let pool = self.engine.pool_within(&self.template.team_id, name, Duration::MAX).await;
        Ok(Some(pool.or_fail("image_pull_failed")?.template()))
    }

    pub async fn base(&self, parent: Option<Arc<Template>>) -> Result<(Stack, Settings), Failure> {
        if let Some(parent) = parent {
            let (catalog, settings) = (
                self.engine.catalog.clone(),
                Settings { min: None, max: None, ..parent.settings.clone() },
            );
            return Ok((
                blocking(move || catalog.stack_of(&parent)).await.or_fail("image_pull_failed")?,
                settings,
            ));
        }
        let Ok(Base::Image(source)) = Base::parse(&self.template.recipe.spec.from) else {
            return Ok(Default::default());
        };
        let pulled = self.pull(&source).await.map_err(|error| {
            Failure::new(
                if error.is::<TooLarge>() { "image_too_large" } else { "image_pull_failed" },
                error,
            )
        })?;
        let workdir = pulled.workdir.map(|path| simmer_protocol::absolute("/", &path));
        Ok((
            pulled.stack,
            Settings { env: pulled.env, user: pulled.user, workdir, ..Settings::default() },
        ))
    }

    async fn pull(&self, source: &Source) -> Result<oci::Pulled> {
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
            credentials: source
                .registry()
                .map(|registry| self.credentials(registry))
                .transpose()?
                .flatten(),
            mirrors: settings.mirrors.clone(),
            insecure: settings.insecure.iter().cloned().chain(loopback.map(String::from)).collect(),
            max_bytes: settings.max_mib.saturating_mul(1 << 20),
            progress: Arc::new(move |line| build.log.say(line)),
        };
        oci::pull(source, options, &self.engine.catalog.layers).await
    }

    fn credentials(&self, registry: &str) -> Result<Option<Credentials>> {
        let team_id = &*self.template.team_id;
        let kept = self.engine.egress.vault.kept(team_id, &login_label(&self.template.id));
        if let Some([known, username, password]) =
            kept.and_then(|text| serde_json::from_str::<[String; 3]>(&text).ok())
            && known == registry
        {
            return Ok(Some(Credentials { username, password }));
        }
        let file = self.engine.settings.images.docker_config.as_ref();
        let file = file.filter(|_| [DEFAULT_TEAM, SYSTEM].contains(&team_id));
        match file.map_or(Ok(None), |file| Credentials::from_docker_config(file, registry)) {
            Err(error) if error.is::<oci::Unusable>() => {
                self.build.log.say(&format!("pulling with no login: {}", error.root_cause()));
                Ok(None)
            }
            found => found,
        }
    }
}
