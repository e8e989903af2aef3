//! `simmer sandbox`, `tenant` and `pool`

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use reqwest::Method;
use serde_json::{Value, json};

use super::Call;
use crate::client::{self, escaped};
use crate::variables::{Variables, parse_pair};

const SANDBOX: &str = "id name status template tenant created_at after_restart";
const TENANT: &str = "key status template template_version sandbox_id created_at after_restart";
const SNAPSHOT: &str = "id name sandbox_id size_bytes created_at";
pub const POOL: &str = "template ready starting target min max error";

#[derive(clap::Args)]
pub struct Settings {
    #[arg(long, value_name = "NAME")]
    template: Option<String>,
    #[arg(long, value_name = "NAME")]
    workspace: Option<String>,
    /// A workspace and its path. With @VERSION it is read-only
    #[arg(long, value_name = "NAME[@VERSION]:PATH", value_parser = parse_mount)]
    mount: Option<Vec<Value>>,
    #[arg(long)]
    vcpu: Option<u32>,
    #[arg(long)]
    memory_mib: Option<u32>,
    #[arg(long)]
    disk_mib: Option<u32>,
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = parse_pair)]
    metadata: Vec<(String, String)>,
    #[command(flatten)]
    variables: Variables,
    /// A variable that stands in for a secret
    #[arg(long, value_name = "VARIABLE=SECRET", value_parser = parse_pair)]
    secret: Vec<(String, String)>,
    /// An address, CIDR or domain that it may reach
    #[arg(long, value_name = "RULE")]
    allow: Vec<String>,
    /// One that it may not
    #[arg(long, value_name = "RULE")]
    deny: Vec<String>,
}

fn parse_mount(text: &str) -> Result<Value> {
    let (name, path) = text.split_once(':').context("it has no colon before its path")?;
    let (name, version) = name.split_once('@').map_or((name, None), |(name, it)| (name, Some(it)));
    Ok(
        json!({"workspace": name, "path": path, "version": version.map(str::parse::<u32>).transpose()?}),
    )
}

impl Settings {
    fn body(self, template_field: &str) -> Result<Value> {
        let given = |pairs: BTreeMap<String, String>| Some(pairs).filter(|pairs| !pairs.is_empty());
        let has_rules = !(self.allow.is_empty() && self.deny.is_empty());
        Ok(json!({
            template_field: self.template,
            "workspace": self.workspace,
            "mounts": self.mount,
            "vcpu": self.vcpu,
            "memory_mib": self.memory_mib,
            "disk_mib": self.disk_mib,
            "env_vars": given(self.variables.read()?),
            "metadata": given(self.metadata.into_iter().collect()),
            "secrets": given(self.secret.into_iter().collect()),
            "network": has_rules.then(|| json!({"allow_out": self.allow, "deny_out": self.deny})),
        }))
    }
}

/// What sandboxes and tenants have in common.
#[derive(clap::Subcommand)]
pub enum Common {
    /// Show one, without waking it
    Get { name: String },
    /// Delete one, with its files
    Delete { name: String },
    /// End its processes, and start it from its files
    Restart { name: String },
    /// Move it to its template's newest version, with its files
    Upgrade {
        name: String,
        /// In place of its own
        #[arg(long, value_name = "NAME")]
        template: Option<String>,
        /// Under this path, let the template's changed files replace its own
        #[arg(long, value_name = "PATH")]
        drop: Vec<String>,
    },
    /// Show where it has connected
    Network { name: String },
    /// Give a port a preview URL
    Publish {
        name: String,
        port: u16,
        /// Require a token
        #[arg(long)]
        private: bool,
        /// Require none, at a tenant's address too
        #[arg(long, conflicts_with = "private")]
        public: bool,
    },
    /// Take a port's preview URL away
    Unpublish { name: String, port: u16 },
    /// Make a token for a private port
    Token { name: String, port: u16 },
}

impl Common {
    fn call(self, kind: &str, columns: &'static str) -> Call {
        let at = |name: String, rest: &str| format!("/{kind}/{}{rest}", escaped(&name));
        match self {
            Self::Get { name } => Call::new(Method::GET, at(name, ""), columns),
            Self::Delete { name } => Call::new(Method::DELETE, at(name, ""), ""),
            Self::Restart { name } => Call::new(Method::POST, at(name, "/restart"), columns),
            Self::Upgrade { name, template, drop } => {
                let columns =
                    "upgraded previous_version template_version snapshot_id dropped_count hiding";
                Call::new(Method::POST, at(name, "/upgrade"), columns)
                    .with(json!({"template": template, "drop": drop}))
            }
            Self::Network { name } => Call::new(
                Method::GET,
                at(name, "/network"),
                "ts host dst_ip dst_port verdict match_rule bytes_recv",
            ),
            Self::Publish { name, port, private, public } => {
                let access = private.then_some("private").or(public.then_some("public"));
                let body = json!({"port": port, "access": access});
                Call::new(Method::POST, at(name, "/preview-ports"), "url access").with(body)
            }
            Self::Unpublish { name, port } => {
                Call::new(Method::DELETE, at(name, &format!("/preview-ports/{port}")), "")
            }
            Self::Token { name, port } => Call::new(
                Method::POST,
                at(name, &format!("/preview-ports/{port}/token")),
                "url token",
            ),
        }
    }
}

#[derive(clap::Subcommand)]
pub enum Sandbox {
    /// Create a lasting sandbox
    Create {
        #[arg(long)]
        name: Option<String>,
        /// In place of a template
        #[arg(long, value_name = "ID")]
        snapshot: Option<String>,
        #[command(flatten)]
        settings: Box<Settings>,
    },
    /// List sandboxes, newest first
    List {
        #[arg(long, value_parser = ["active", "paused"])]
        status: Option<String>,
        #[arg(short, long, value_name = "KEY=VALUE", value_parser = parse_pair)]
        metadata: Vec<(String, String)>,
    },
    /// Pause one until its next call
    Pause { id: String },
    /// Wake one
    Resume { id: String },
    /// Replace the settings that are given, such as its size
    Set {
        id: String,
        #[command(flatten)]
        settings: Box<Settings>,
    },
    /// Start copies of one
    Fork {
        id: String,
        #[arg(long)]
        count: Option<u32>,
    },
    /// Take a snapshot
    Snapshot {
        id: String,
        #[arg(long)]
        name: Option<String>,
    },
    /// List its snapshots
    Snapshots { id: String },
    /// Go back to one of its snapshots
    Rollback { id: String, snapshot: String },
    #[command(flatten)]
    Common(Common),
}

impl Sandbox {
    /// Puts its sandbox's id in place of a tenant's key.
    pub async fn with_id(mut self, gateway: &client::Args) -> Result<Self> {
        use Common::*;
        let name = match &mut self {
            Self::Create { .. } | Self::List { .. } => return Ok(self),
            Self::Pause { id }
            | Self::Resume { id }
            | Self::Set { id, .. }
            | Self::Snapshots { id } => id,
            Self::Fork { id, .. } | Self::Snapshot { id, .. } | Self::Rollback { id, .. } => id,
            Self::Common(
                Get { name }
                | Delete { name }
                | Network { name }
                | Restart { name }
                | Upgrade { name, .. },
            ) => name,
            Self::Common(Publish { name, .. } | Unpublish { name, .. } | Token { name, .. }) => {
                name
            }
        };
        let route = crate::remote::route(gateway, name).await;
        if route.starts_with("/tenants/") {
            let tenant: Value = gateway.call(Method::GET, &route, None).await?.json().await?;
            *name = tenant["sandbox_id"].as_str().unwrap_or_default().into();
        }
        Ok(self)
    }

    pub fn call(self) -> Result<Call> {
        let at = |id: String, action: &str| format!("/sandboxes/{}/{action}", escaped(&id));
        let post = |id, action, columns| Call::new(Method::POST, at(id, action), columns);
        Ok(match self {
            Self::Create { name, snapshot, settings } => {
                let mut body = settings.body("from_template")?;
                (body["name"], body["from_snapshot"]) = (json!(name), json!(snapshot));
                Call::new(Method::POST, "/sandboxes", SANDBOX).with(body)
            }
            Self::List { status, metadata } => {
                let pairs = metadata
                    .iter()
                    .map(|(key, value)| format!("metadata.{}={}", escaped(key), escaped(value)));
                let query: Vec<_> =
                    pairs.chain(status.map(|status| format!("status={status}"))).collect();
                Call::new(Method::GET, format!("/sandboxes?{}", query.join("&")), SANDBOX)
            }
            Self::Pause { id } => post(id, "pause", ""),
            Self::Resume { id } => post(id, "activate", SANDBOX),
            Self::Set { id, settings } => {
                Call::new(Method::PATCH, format!("/sandboxes/{}", escaped(&id)), "")
                    .with(settings.body("template")?)
            }
            Self::Fork { id, count } => post(id, "fork", SANDBOX).with(json!({"count": count})),
            Self::Snapshot { id, name } => {
                post(id, "snapshot", SNAPSHOT).with(json!({"name": name}))
            }
            Self::Snapshots { id } => Call::new(Method::GET, at(id, "snapshots"), SNAPSHOT),
            Self::Rollback { id, snapshot } => {
                post(id, "rollback", SANDBOX).with(json!({"snapshot_id": snapshot}))
            }
            Self::Common(common) => common.call("sandboxes", SANDBOX),
        })
    }
}

#[derive(clap::Subcommand)]
pub enum Tenant {
    /// Create a tenant, or replace the settings that are given
    Set {
        key: String,
        #[command(flatten)]
        settings: Box<Settings>,
    },
    /// List up to 1,000 tenants, by key
    List {
        #[arg(long, value_name = "KEY")]
        after: Option<String>,
    },
    #[command(flatten)]
    Common(Common),
}

impl Tenant {
    pub fn call(self) -> Result<Call> {
        Ok(match self {
            Self::Set { key, settings } => {
                Call::new(Method::PUT, format!("/tenants/{}", escaped(&key)), TENANT)
                    .with(settings.body("template")?)
            }
            Self::List { after } => Call::new(
                Method::GET,
                format!("/tenants?limit=1000&after={}", escaped(&after.unwrap_or_default())),
                TENANT,
            ),
            Self::Common(common) => common.call("tenants", TENANT),
        })
    }
}

#[derive(clap::Subcommand)]
pub enum Pool {
    /// List the pools
    List,
    /// Set a pool's bounds
    Set {
        template: String,
        #[arg(long)]
        min: Option<u32>,
        #[arg(long)]
        max: Option<u32>,
    },
}

impl Pool {
    pub fn call(self) -> Call {
        match self {
            Self::List => Call::new(Method::GET, "/pools", POOL),
            Self::Set { template, min, max } => {
                Call::new(Method::PUT, format!("/pools/{}", escaped(&template)), POOL)
                    .with(json!({"min": min, "max": max}))
            }
        }
    }
}
