//! What only the operator decides.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::Rule;

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub open: Vec<Opening>,
    pub ca_certificates: Vec<PathBuf>,
    pub proxy: Option<String>,
    pub resolvers: Vec<Resolver>,
    pub max_connections: usize,
    pub key_file: Option<PathBuf>,
}

impl Default for Settings {
    fn default() -> Self {
        let (open, ca_certificates, resolvers) = Default::default();
        Self { open, ca_certificates, proxy: None, resolvers, max_connections: 256, key_file: None }
    }
}

impl Settings {
    pub fn key_file(&self, data_dir: &Path) -> PathBuf {
        self.key_file.clone().unwrap_or_else(|| data_dir.join("secrets.key"))
    }
}

/// A closed destination that may be reached after all.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Opening {
    pub rule: Rule,
    pub port: Option<u16>,
}

impl TryFrom<String> for Opening {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let with_port = || {
            let (rule, port) = text.rsplit_once(':')?;
            let rule = rule.trim_start_matches('[').trim_end_matches(']').parse().ok()?;
            Some(Self { rule, port: Some(port.parse().ok()?) })
        };
        text.parse().map(|rule| Self { rule, port: None }).or_else(|error| with_port().ok_or(error))
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Resolver(pub SocketAddr);

impl TryFrom<String> for Resolver {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let address = text.parse::<IpAddr>().map(|address| (address, 53).into());
        address
            .or_else(|_| text.parse())
            .map(Self)
            .map_err(|_| format!("{text:?} is not an address"))
    }
}
