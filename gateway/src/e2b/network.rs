//! Network rules, and who may reach a sandbox's ports.

use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use simmer_egress::Policy;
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
    rules: Option<serde_json::Map<String, Value>>,
    dns_servers: Option<Vec<Value>>,
    https_ports: Option<Vec<Value>>,
    egress_proxy: Option<Value>,
    mask_request_host: Option<String>,
}

impl Network {
    /// `None` if it says nothing of where the sandbox may connect.
    pub fn policy(self) -> Result<Option<Policy>> {
        let has_any = |list: Option<Vec<Value>>| list.is_some_and(|list| !list.is_empty());
        refuse(self.rules.is_some_and(|rules| !rules.is_empty()), "per-host request rules")?;
        refuse(has_any(self.dns_servers), "DNS servers for one sandbox")?;
        refuse(has_any(self.https_ports), "ports that speak HTTPS")?;
        refuse(self.egress_proxy.is_some(), "an egress proxy for one sandbox")?;
        refuse(self.mask_request_host.is_some(), "masking a request's host")?;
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
}

pub fn describe(record: &Record) -> NetworkReply {
    let Policy { allow_out, deny_out } = &record.network.policy;
    NetworkReply {
        allow_out: allow_out.iter().map(ToString::to_string).collect(),
        deny_out: deny_out.iter().map(ToString::to_string).collect(),
        allow_public_traffic: record.ports.others.is_some_and(|port| !port.is_private),
    }
}

/// What the request leaves out is cleared.
pub async fn replace(mut call: Call) -> Result<StatusCode> {
    let network: Network = call.json().await?;
    require(network.allow_public_traffic.is_none(), "allowPublicTraffic is set at creation")?;
    let policy = Some(network.policy()?.unwrap_or_default());
    update(&call, Changes { policy, ..Changes::default() }).await
}
