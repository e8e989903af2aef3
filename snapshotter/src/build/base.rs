//! What a build starts from: an image, or another template.

use std::net::IpAddr;
use std::sync::Arc;

use crate::oci::{self, Credentials, Pull, Route, Source};
use crate::plan::Inherited;
use crate::{Invalid, Settings, Stack, Template, TooLarge};
use anyhow::{Result, ensure};
use async_trait::async_trait;
use reqwest::Url;
use simmer_common::DEFAULT_TEAM;
use simmer_egress::Egress;
use simmer_protocol::Env;
use simmer_runtime::blocking;

use super::job::{Failure, Job, OrFail};
use super::record::SYSTEM;

/// What a stage starts from, and what it ends as.
#[derive(Clone, Default)]
pub struct StageImage {
    pub stack: Stack,
    pub settings: Settings,
    pub inherited: Inherited,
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

    /// Gives a login in the form that is to be stored. It names the registry, so that a later
    /// `from` cannot send it to another.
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

pub async fn image_of_template(job: &Job, parent: Arc<Template>) -> Result<StageImage, Failure> {
    let (catalog, settings) =
        (job.tools.catalog.clone(), Settings { min: None, max: None, ..parent.settings.clone() });
    let stack = blocking(move || catalog.stack_of(&parent)).await.or_fail("image_pull_failed")?;
    Ok(StageImage { stack, settings, ..StageImage::default() })
}

pub async fn pull_image(job: &Job, source: &Source) -> Result<StageImage, Failure> {
    let pulled = pull(job, source).await.map_err(|error| {
        Failure::new(
            if error.is::<TooLarge>() { "image_too_large" } else { "image_pull_failed" },
            error,
        )
    })?;
    let workdir = pulled.workdir.map(|path| simmer_protocol::absolute("/", &path));
    let settings = Settings { env: pulled.env, user: pulled.user, workdir, ..Settings::default() };
    Ok(StageImage {
        stack: pulled.stack,
        settings,
        inherited: pulled.inherited,
        arguments: Env::new(),
    })
}

async fn pull(job: &Job, source: &Source) -> Result<oci::Pulled> {
    ensure!(
        job.is_admin || !source.names_host_path(),
        "an image on the gateway's host needs an admin key"
    );
    let Some(registry) = source.registry() else { return pull_as(job, source, None).await };
    if let Some(own) = own_login(job, registry) {
        return pull_as(job, source, Some(own)).await;
    }
    let Some(login) = operators_login(job, registry).await? else {
        return pull_as(job, source, None).await;
    };
    match pull_as(job, source, Some(login)).await {
        // A login that has expired must not keep a public image out.
        Err(error) if !error.is::<TooLarge>() => {
            pull_as(job, source, None).await.map_err(|_| error)
        }
        pulled => pulled,
    }
}

async fn pull_as(
    job: &Job,
    source: &Source,
    credentials: Option<Credentials>,
) -> Result<oci::Pulled> {
    let (settings, build) = (&job.tools.images, job.build.clone());
    let mirrors = settings.mirrors.values().flat_map(|url| Url::parse(url)).collect();
    let loopback = source.registry().filter(|registry| is_loopback(registry));
    let options = Pull {
        route: Arc::new(Guarded {
            egress: job.tools.egress.clone(),
            is_admin: job.is_admin,
            mirrors,
        }),
        team: job.template.team_id.clone(),
        credentials,
        mirrors: settings.mirrors.clone(),
        insecure: settings.insecure.iter().cloned().chain(loopback.map(String::from)).collect(),
        max_bytes: settings.max_mib.saturating_mul(1 << 20),
        progress: Arc::new(move |line| build.log.say(line)),
    };
    oci::pull(source, options, &job.tools.catalog.layers).await
}

fn own_login(job: &Job, registry: &str) -> Option<Credentials> {
    let kept =
        job.tools.egress.vault.kept(&job.template.team_id, &login_label(&job.template.id))?;
    let [known, username, password] = serde_json::from_str::<[String; 3]>(&kept).ok()?;
    (known == registry).then_some(Credentials { username, password })
}

async fn operators_login(job: &Job, registry: &str) -> Result<Option<Credentials>> {
    let file = job.tools.images.docker_config.clone();
    let is_operators = [DEFAULT_TEAM, SYSTEM].contains(&&*job.template.team_id);
    let (Some(file), registry) = (file.filter(|_| is_operators), registry.to_owned()) else {
        return Ok(None);
    };
    match blocking(move || Credentials::from_docker_config(&file, &registry)).await {
        Err(error) if error.is::<oci::Unusable>() => {
            job.build.log.say(format_args!("pulling with no login: {}", error.root_cause()));
            Ok(None)
        }
        found => found,
    }
}
