//! Network rules, and who may reach a sandbox's ports.

use std::collections::BTreeMap;

use axum::http::StatusCode;
use axum::http::uri::Authority;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use simmer_egress::{Domain, HeaderRules, Headers, Policy};
use simmer_sandboxes::{Changes, Record};

use super::refuse;
use super::sandboxes::update;
use crate::call::Call;
use crate::error::{ApiError, Result, require};

const EVERYTHING: &str = "0.0.0.0/0";

#[derive(Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Network {
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    #[serde(rename = "allow_internet_access")]
    pub allow_internet_access: Option<bool>,
    pub allow_public_traffic: Option<bool>,
    expose_localhost_ports: Option<bool>,
    rules: Option<BTreeMap<String, Vec<Rule>>>,
    dns_servers: Option<Vec<Value>>,
    https_ports: Option<Vec<Value>>,
    egress_proxy: Option<Value>,
    mask_request_host: Option<String>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    transform: Option<Transform>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Transform {
    headers: Option<Headers>,
}

impl Network {
    pub async fn headers(&mut self, call: &Call) -> Result<Option<HeaderRules>> {
        let Some(rules) = self.rules.take().filter(|it| !it.is_empty()) else { return Ok(None) };
        let read = |(host, rules): (String, Vec<Rule>)| {
            let host = Domain::try_from(host)
                .map_err(|why| ApiError::bad_request(format!("network.rules: {why}")))?;
            let headers: Headers =
                rules.into_iter().filter_map(|it| it.transform?.headers).flatten().collect();
            refuse(
                headers.values().any(|it| it.contains("${e2b.identity.")),
                "workload identity tokens",
            )?;
            Ok((host, headers))
        };
        let by_host = rules.into_iter().map(read).collect::<Result<_>>()?;
        Ok(Some(HeaderRules::new(&call.app.egress.vault, &call.owner.team_id, by_host).await?))
    }

    pub fn host_mask(&self) -> Result<Option<String>> {
        let is_host = |mask: &String| {
            mask.len() <= 260 && Authority::try_from(mask.replace("${PORT}", "80")).is_ok()
        };
        require(self.mask_request_host.iter().all(is_host), "maskRequestHost is not a host name")?;
        Ok(self.mask_request_host.clone())
    }

    /// `None` if it says nothing of where the sandbox may connect.
    pub fn policy(self) -> Result<Option<Policy>> {
        let has_any = |list: Option<Vec<Value>>| list.is_some_and(|list| !list.is_empty());
        refuse(has_any(self.dns_servers), "DNS servers for one sandbox")?;
        refuse(has_any(self.https_ports), "ports that speak HTTPS")?;
        refuse(self.egress_proxy.is_some(), "an egress proxy for one sandbox")?;
        refuse(self.expose_localhost_ports == Some(false), "hiding ports on the loopback")?;
        let deny = match self.allow_internet_access {
            Some(false) => Some(vec![EVERYTHING.into()]),
            _ => self.deny_out,
        };
        if self.allow_out.is_none() && deny.is_none() {
            return Ok(None);
        }
        let policy = Policy::parse(&self.allow_out.unwrap_or_default(), &deny.unwrap_or_default());
        policy.map(Some).map_err(|error| ApiError::bad_request(format!("network.{error}")))
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NetworkReply {
    allow_out: Vec<String>,
    deny_out: Vec<String>,
    allow_public_traffic: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    mask_request_host: Option<String>,
}

pub fn describe(record: &Record) -> NetworkReply {
    let Policy { allow_out, deny_out } = &record.network.policy;
    NetworkReply {
        allow_out: allow_out.iter().map(ToString::to_string).collect(),
        deny_out: deny_out.iter().map(ToString::to_string).collect(),
        mask_request_host: record.ports.host_mask.clone(),
        allow_public_traffic: record.ports.others.is_some_and(|port| !port.is_private),
    }
}

/// What the request leaves out is cleared.
pub async fn replace(mut call: Call) -> Result<StatusCode> {
    let mut network: Network = call.json().await?;
    require(network.allow_public_traffic.is_none(), "allowPublicTraffic is set at creation")?;
    require(network.mask_request_host.is_none(), "maskRequestHost is set at creation")?;
    let headers = Some(network.headers(&call).await?);
    let policy = Some(network.policy()?.unwrap_or_default());
    update(&call, Changes { policy, headers, ..Changes::default() }).await
}
