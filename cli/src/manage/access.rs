//! `simmer secret`, `key` and `team`

use std::io::{IsTerminal, Read};

use anyhow::{Context, Result};
use reqwest::Method;
use rustix::termios::{self, LocalModes, OptionalActions};
use serde_json::{Value, json};

use super::Call;
use crate::client::escaped;

const SECRET: &str = "name auth_type hosts updated_at last_used_at";
const TEAM: &str = "id name max_sandboxes max_memory_mib max_disk_mib requests_per_second";

#[derive(clap::Subcommand)]
pub enum Secret {
    /// Create a secret, whose value is read from standard input
    Create {
        name: String,
        /// One of `simmer secret providers`
        #[arg(long, required_unless_present = "host", conflicts_with_all = ["host", "header", "username"])]
        provider: Option<String>,
        /// A domain to send it to, as a bearer token unless you say otherwise
        #[arg(long)]
        host: Vec<String>,
        /// Send it in this header
        #[arg(long, conflicts_with = "username")]
        header: Option<String>,
        /// Send it as this user's Basic password
        #[arg(long)]
        username: Option<String>,
    },
    /// Replace its value, from standard input
    Rotate { name: String },
    /// List the secrets, without their values
    List,
    /// Show the requests that used one
    Audit { name: String },
    /// Delete one, so that its stand-ins stop working
    Delete { name: String },
    /// List the presets
    Providers,
    /// Encrypt every secret with a new key
    RotateKey,
}

/// A value never comes from an argument, which other users and the shell's history could see.
fn read_value() -> Result<String> {
    let (input, mut value) = (std::io::stdin(), String::new());
    if input.is_terminal() {
        eprint!("Value: ");
        let before = termios::tcgetattr(&input)?;
        let mut quiet = before.clone();
        quiet.local_modes = (quiet.local_modes - LocalModes::ECHO) | LocalModes::ECHONL;
        termios::tcsetattr(&input, OptionalActions::Now, &quiet)?;
        let read = input.read_line(&mut value);
        termios::tcsetattr(&input, OptionalActions::Now, &before)?;
        read?;
    } else {
        input.take(1 << 20).read_to_string(&mut value).context("the value must be UTF-8 text")?;
    }
    Ok(value.trim_start_matches('\u{feff}').into())
}

impl Secret {
    pub fn call(self) -> Result<Call> {
        let at = |name: String| format!("/secrets/{}", escaped(&name));
        Ok(match self {
            Self::Create { name, provider, host, header, username } => {
                let auth = match (header, username) {
                    (Some(header), _) => json!({"type": "api-key", "header": header}),
                    (_, Some(username)) => json!({"type": "basic", "username": username}),
                    _ => json!({"type": "bearer"}),
                };
                let (hosts, auth) = provider.is_none().then_some((host, auth)).unzip();
                let body = json!({"name": name, "value": read_value()?, "provider": provider, "hosts": hosts, "auth": auth});
                Call::new(Method::POST, "/secrets", SECRET).with(body)
            }
            Self::Rotate { name } => {
                Call::new(Method::PATCH, at(name), SECRET).with(json!({"value": read_value()?}))
            }
            Self::List => Call::new(Method::GET, "/secrets", SECRET),
            Self::Audit { name } => {
                Call::new(Method::GET, at(name) + "/audit", "ts sandbox_id method host path status")
            }
            Self::Delete { name } => Call::new(Method::DELETE, at(name), ""),
            Self::Providers => Call::new(Method::GET, "/providers", "name display hosts"),
            Self::RotateKey => Call::new(Method::POST, "/secrets-key/rotate", "secrets"),
        })
    }
}

#[derive(clap::Subcommand)]
pub enum Key {
    /// Create an API key. It is shown only this once
    Create {
        name: Option<String>,
        /// [default: your own]
        #[arg(long, value_name = "ID")]
        team: Option<String>,
        #[arg(long)]
        admin: bool,
    },
    /// List the keys
    List,
    /// Revoke one at once
    Revoke { id: String },
}

impl Key {
    pub fn call(self) -> Call {
        match self {
            Self::Create { name, team, admin } => Call::new(Method::POST, "/keys", "id key")
                .with(json!({"name": name, "team_id": team, "admin": admin})),
            Self::List => Call::new(
                Method::GET,
                "/keys?limit=1000",
                "id name team_id admin revoked created_at",
            ),
            Self::Revoke { id } => Call::new(Method::DELETE, format!("/keys/{}", escaped(&id)), ""),
        }
    }
}

/// A quota, which `none` lifts.
#[derive(Clone, serde::Serialize)]
pub struct Quota(Option<serde_json::Number>);

impl std::str::FromStr for Quota {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let number = (text != "none").then(|| text.parse()).transpose();
        number.map(Self).map_err(|_| "give a number, or none")
    }
}

#[derive(clap::Args)]
pub struct Quotas {
    #[arg(long, value_name = "N|none")]
    max_sandboxes: Option<Quota>,
    #[arg(long, value_name = "N|none")]
    max_memory_mib: Option<Quota>,
    #[arg(long, value_name = "N|none")]
    max_disk_mib: Option<Quota>,
    #[arg(long, value_name = "N|none")]
    requests_per_second: Option<Quota>,
}

impl Quotas {
    /// It has only the fields that were given, since null would lift a quota.
    fn body(self, name: Option<String>) -> Value {
        let quotas = [
            ("max_sandboxes", self.max_sandboxes),
            ("max_memory_mib", self.max_memory_mib),
            ("max_disk_mib", self.max_disk_mib),
            ("requests_per_second", self.requests_per_second),
        ];
        let given = quotas.into_iter().filter_map(|(field, quota)| Some((field, json!(quota?))));
        given.chain(name.map(|name| ("name", name.into()))).collect()
    }
}

#[derive(clap::Subcommand)]
pub enum Team {
    /// Create a team, whose sandboxes no other can see
    Create {
        name: String,
        #[command(flatten)]
        quotas: Quotas,
    },
    /// Change the quotas that are given, or the name
    Set {
        id: String,
        #[arg(long)]
        name: Option<String>,
        #[command(flatten)]
        quotas: Quotas,
    },
    /// List the teams
    List,
    /// Delete one that has no sandboxes, workspaces, snapshots or templates
    Delete { id: String },
}

impl Team {
    pub fn call(self) -> Call {
        let at = |id: String| format!("/teams/{}", escaped(&id));
        match self {
            Self::Create { name, quotas } => {
                Call::new(Method::POST, "/teams", TEAM).with(quotas.body(Some(name)))
            }
            Self::Set { id, name, quotas } => {
                Call { body: Some(quotas.body(name)), ..Call::new(Method::PATCH, at(id), TEAM) }
            }
            Self::List => Call::new(Method::GET, "/teams?limit=1000", TEAM),
            Self::Delete { id } => Call::new(Method::DELETE, at(id), ""),
        }
    }
}
