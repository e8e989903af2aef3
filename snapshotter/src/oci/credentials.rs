//! Logins for registries, and Docker's file of them.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{fmt, fs, io};

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;

use super::source::canonical;

#[derive(Clone, PartialEq, Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Credentials {
    /// The account at the registry.
    pub username: String,
    /// Its password or token.
    pub password: String,
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Credentials").field("username", &self.username).finish_non_exhaustive()
    }
}

/// Docker has a login that we cannot use. A public image needs none.
#[derive(Debug, thiserror::Error)]
#[error("Docker's login is of no use: {0}")]
pub struct Unusable(String);

const HELPER_SECONDS: &str = "30";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DockerConfig {
    auths: BTreeMap<String, Login>,
    creds_store: Option<String>,
    cred_helpers: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Login {
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
}

impl Credentials {
    /// The login for `registry` in Docker's `config.json`, or in a helper that it names. Blocks.
    pub fn from_docker_config(path: &Path, registry: &str) -> Result<Option<Self>> {
        let found = match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.map_err(Into::into).and_then(|json| find(&json, &canonical(registry))),
        };
        found.with_context(|| format!("cannot read the login for {registry} from {path:?}"))
    }

    pub(super) fn header(&self) -> String {
        format!("Basic {}", BASE64_STANDARD.encode(format!("{}:{}", self.username, self.password)))
    }
}

fn find(json: &[u8], registry: &str) -> Result<Option<Credentials>> {
    let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
    // The parser's message could quote a secret.
    let config: DockerConfig = serde_json::from_slice(json)
        .map_err(|error| anyhow!("it is damaged at line {}", error.line()))?;
    let login = config.auths.into_iter().find(|(name, _)| canonical(name) == registry);
    let helper = config.cred_helpers.into_iter().find(|(name, _)| canonical(name) == registry);
    let server = login.as_ref().map_or(registry, |(name, _)| name).to_owned();
    let Login { auth, username, password, identitytoken } = login.unwrap_or_default().1;
    ensure!(identitytoken.is_empty(), Unusable("it is an identity token".into()));
    if !auth.is_empty() {
        let pair = BASE64_STANDARD.decode(auth).ok().and_then(|pair| String::from_utf8(pair).ok());
        let pair = pair.as_deref().and_then(|pair| pair.split_once(':'));
        let (username, password) = pair.context("auth is not name:password in base64")?;
        return Ok(Some(Credentials { username: username.into(), password: password.into() }));
    }
    if !username.is_empty() {
        return Ok(Some(Credentials { username, password }));
    }
    let helper = helper.map(|(_, helper)| helper).or(config.creds_store);
    helper.map_or(Ok(None), |helper| ask(&format!("docker-credential-{helper}"), &server))
}

fn ask(program: &str, server: &str) -> Result<Option<Credentials>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Answer {
        username: String,
        secret: String,
    }

    // A helper may wait for a person to unlock it.
    let mut command = Command::new("timeout");
    command.args(["--signal=KILL", HELPER_SECONDS, program, "get"]);
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let _ = child.stdin.take().map(|mut input| input.write_all(server.as_bytes()));
    let output = child.wait_with_output()?;
    match serde_json::from_slice(&output.stdout) {
        Ok(Answer { username, .. }) if username == "<token>" => {
            bail!(Unusable("it is an identity token".into()))
        }
        Ok(Answer { username, secret }) => {
            Ok(Some(Credentials { username, password: secret })
                .filter(|it| !it.password.is_empty()))
        }
        Err(_) if output.stdout.starts_with(b"credentials not found") => Ok(None),
        Err(_) => bail!(Unusable(format!("{program} gave none, and ended with {}", output.status))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn logins_are_found_and_missing_helpers_are_named() {
        let json = br#"{
            "auths": {"https://index.docker.io/v1/": {"auth": "bWU6YTpi"}, "kept.test": {}},
            "credsStore": "absent-store", "credHelpers": {"cloud.test": "absent-helper"}
        }"#;
        let login = Credentials { username: "me".into(), password: "a:b".into() };
        assert_eq!(find(json, "docker.io").unwrap(), Some(login));
        assert_eq!(find(b"{}", "other.test").unwrap(), None);
        for (registry, helper) in [("kept.test", "absent-store"), ("cloud.test", "absent-helper")] {
            let error = find(json, registry).unwrap_err();
            assert!(error.is::<Unusable>() && error.to_string().contains(helper));
        }
    }
}
