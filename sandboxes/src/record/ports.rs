//! The ports that a sandbox has published.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub const MAX_PORTS: usize = 64;
/// A desktop's viewer listens here.
pub const VIEWER_PORT: u16 = 6080;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Ports {
    /// This applies to a port that is published with no access of its own.
    pub private_by_default: bool,
    /// Whether its owner said that those are public.
    #[serde(default)]
    pub is_public_asked: bool,
    pub published: BTreeMap<u16, Port>,
    /// How every port that is not published is open all the same, if it is.
    pub others: Option<Port>,
    /// Previews' requests get this as their `Host`, with the number in place of `${PORT}`.
    #[serde(default)]
    pub host_mask: Option<String>,
    /// This only grows, so that publishing a port again revives none of its old tokens.
    last_version: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Port {
    pub is_private: bool,
    /// Whether its owner said that it is public.
    #[serde(default)]
    pub is_public_asked: bool,
    pub token_version: u32,
}

impl Port {
    /// Gives the port as it is at a tenant's address, which can be guessed from its key.
    pub fn at_tenants_address(self) -> Self {
        Self { is_private: self.is_private || !self.is_public_asked, ..self }
    }
}

#[derive(Debug, Clone, Copy)]
pub enum PortChange {
    Publish { is_private: Option<bool> },
    RevokeTokens,
    Unpublish,
}

impl Ports {
    pub(super) fn apply(&mut self, number: u16, change: PortChange) {
        self.last_version += 1;
        let token_version = self.last_version;
        match change {
            PortChange::Publish { is_private } => {
                let new = Port {
                    is_private: self.private_by_default,
                    is_public_asked: self.is_public_asked,
                    token_version,
                };
                let port = self.published.entry(number).or_insert(new);
                if let Some(is_private) = is_private {
                    (port.is_private, port.is_public_asked) = (is_private, !is_private);
                }
            }
            PortChange::RevokeTokens => {
                self.published.entry(number).and_modify(|port| port.token_version = token_version);
            }
            PortChange::Unpublish => drop(self.published.remove(&number)),
        }
    }
}
