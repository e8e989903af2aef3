//! How a secret's value goes into a request.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hyper::header::{self, HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Domain;

const PLACEHOLDERS: [&str; 2] = ["{{ value }}", "{{value}}"];
/// These frame or route a request.
const RESERVED: [&str; 6] =
    ["host", "content-length", "transfer-encoding", "connection", "upgrade", "accept-encoding"];

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
#[schema(as = AuthType)]
pub enum Kind {
    Bearer,
    Basic,
    ApiKey,
    Custom,
    #[serde(rename = "per_host")]
    PerHost,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Auth {
    /// `bearer` and `basic` set `Authorization`, `api-key` one header, and `custom` several. Leave it out beside
    /// `per_host`.
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    kind: Option<Kind>,
    /// For `api-key`, which needs it: the header's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    header: Option<String>,
    /// For `api-key`: text before the value. The default is none.
    #[serde(skip_serializing_if = "Option::is_none")]
    prefix: Option<String>,
    /// For `basic`: the user, whose password is the value.
    #[serde(skip_serializing_if = "Option::is_none")]
    username: Option<String>,
    /// For `custom`, which needs it: headers, in which `{{ value }}` stands for the value.
    #[serde(skip_serializing_if = "Option::is_none")]
    headers: Option<BTreeMap<String, String>>,
    /// A form for each group of hosts, in place of `type`. All of `auth` may be 16 KiB.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(no_recursion)]
    per_host: Option<Vec<Auth>>,
    /// Only within `per_host`: the domains that this form is for.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<String>>)]
    hosts: Option<Vec<Domain>>,
}

pub(crate) fn is_settable(name: &str, value: &str) -> bool {
    HeaderName::try_from(name).is_ok_and(|name| !RESERVED.contains(&name.as_str()))
        && HeaderValue::try_from(value).is_ok()
}

impl Auth {
    pub fn kind(&self) -> Kind {
        self.kind.unwrap_or(Kind::PerHost)
    }

    /// The hosts that its forms name.
    pub(super) fn hosts(&self) -> Vec<Domain> {
        self.per_host
            .iter()
            .flatten()
            .flat_map(|form| form.hosts.iter().flatten())
            .cloned()
            .collect()
    }

    pub(super) fn check(&self) -> Result<(), String> {
        if serde_json::json!(self).to_string().len() > 16 << 10 {
            return Err("auth is larger than 16 KiB".into());
        }
        self.check_form(false)?;
        self.per_host.iter().flatten().try_for_each(|form| form.check_form(true))
    }

    fn check_form(&self, is_inner: bool) -> Result<(), String> {
        let kind = self.kind();
        if kind == Kind::PerHost && (is_inner || self.per_host.is_none()) {
            return Err("auth needs a type: bearer, basic, api-key or custom".into());
        }
        for (field, is_given, is_taken, is_needed) in [
            ("header", self.header.is_some(), kind == Kind::ApiKey, true),
            ("prefix", self.prefix.is_some(), kind == Kind::ApiKey, false),
            ("username", self.username.is_some(), kind == Kind::Basic, false),
            ("headers", self.headers.is_some(), kind == Kind::Custom, true),
            ("per_host", self.per_host.is_some(), kind == Kind::PerHost, true),
            ("hosts", self.hosts.is_some(), is_inner, true),
        ] {
            match (is_given, is_taken) {
                (true, false) => return Err(format!("this form of auth does not take {field}")),
                (false, true) if is_needed => {
                    return Err(format!("this form of auth needs {field}"));
                }
                _ => {}
            }
        }
        if kind == Kind::Custom && self.lines("a", "") == self.lines("b", "") {
            return Err("no header of auth has {{ value }} in it".into());
        }
        match self.lines("", "").into_iter().find(|(name, value)| !is_settable(name, value)) {
            Some((name, _)) => Err(format!("auth cannot set the header {name:?} to that")),
            None => Ok(()),
        }
    }

    pub(super) fn for_host(&self, host: &str) -> Option<&Self> {
        let Some(forms) = &self.per_host else { return Some(self) };
        forms.iter().find(|form| form.hosts.iter().flatten().any(|domain| domain.matches(host)))
    }

    /// The headers to set. `user` is the client's own Basic user name.
    pub(crate) fn lines(&self, value: &str, user: &str) -> Vec<(String, String)> {
        let authorization = |text| vec![(header::AUTHORIZATION.to_string(), text)];
        match self.kind() {
            Kind::Bearer => authorization(format!("Bearer {value}")),
            Kind::Basic => {
                let pair = format!("{}:{value}", self.username.as_deref().unwrap_or(user));
                authorization(format!("Basic {}", STANDARD.encode(pair)))
            }
            Kind::ApiKey => {
                let text = format!("{}{value}", self.prefix.as_deref().unwrap_or_default());
                vec![(self.header.clone().unwrap_or_default(), text)]
            }
            Kind::Custom | Kind::PerHost => {
                let [spaced, tight] = PLACEHOLDERS;
                let fill = |text: &String| text.replace(tight, spaced).replace(spaced, value);
                self.headers
                    .iter()
                    .flatten()
                    .map(|(name, text)| (name.clone(), fill(text)))
                    .collect()
            }
        }
    }
}
