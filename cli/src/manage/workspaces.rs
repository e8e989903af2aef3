//! `simmer workspace`

use reqwest::Method;
use serde_json::json;

use super::Call;
use crate::client::escaped;

const WORKSPACE: &str = "name size_mib attached_to created_at";
const VERSION: &str = "version label size_bytes created_at";

#[derive(clap::Subcommand)]
pub enum Workspace {
    /// Create a workspace, for sandboxes to mount
    Create {
        name: String,
        /// [default: 4096]
        #[arg(long)]
        size_mib: Option<u32>,
    },
    /// List the workspaces
    List,
    /// Keep its files as a version, which many sandboxes can mount
    Keep {
        name: String,
        #[arg(long)]
        label: Option<String>,
    },
    /// List its versions
    Versions { name: String },
    /// Replace its files with a version's
    Restore { name: String, version: u32 },
    /// Delete one of its versions
    Forget { name: String, version: u32 },
    /// Delete one, with its files and its versions
    Delete { name: String },
}

impl Workspace {
    pub fn call(self) -> Call {
        let at = |name: String, rest: &str| format!("/workspaces/{}{rest}", escaped(&name));
        match self {
            Self::Create { name, size_mib } => Call::new(Method::POST, "/workspaces", WORKSPACE)
                .with(json!({"name": name, "size_mib": size_mib})),
            Self::List => Call::new(Method::GET, "/workspaces?limit=1000", WORKSPACE),
            Self::Keep { name, label } => Call::new(Method::POST, at(name, "/versions"), VERSION)
                .with(json!({"label": label})),
            Self::Versions { name } => {
                Call::new(Method::GET, at(name, "/versions?limit=1000"), VERSION)
            }
            Self::Restore { name, version } => {
                Call::new(Method::POST, at(name, "/restore"), "").with(json!({"version": version}))
            }
            Self::Forget { name, version } => {
                Call::new(Method::DELETE, at(name, &format!("/versions/{version}")), "")
            }
            Self::Delete { name } => Call::new(Method::DELETE, at(name, ""), ""),
        }
    }
}
