//! Telling from a request's address which host it is for.

use axum::http::Method;
use serde::Deserialize;
use simmer_common::Subject;

use crate::call::About;
use crate::dispatch::Address;
use crate::e2b::Plane;
use crate::router::Matched;
use crate::{App, preview};

pub enum Target {
    Here,
    /// It makes something new, so its body says where that is best done.
    New,
    Owner(Subject),
    Lead {
        needs_templates: bool,
    },
    /// A signed URL names no sandbox, so each host must try its own.
    Signer,
}

/// What the body of a request that makes something says about where to make it, in any dialect.
#[derive(Default, Deserialize)]
pub struct Needs {
    #[serde(alias = "from_template", alias = "templateID")]
    pub template: Option<String>,
    pub from_snapshot: Option<String>,
    #[serde(alias = "from_workspace")]
    pub workspace: Option<String>,
    pub language: Option<String>,
    #[serde(default)]
    pub mounts: Vec<Mounted>,
    #[serde(rename = "volumeMounts")]
    pub volumes: Option<Vec<Named>>,
}

#[derive(Deserialize)]
pub struct Named {
    pub name: String,
}

#[derive(Deserialize)]
pub struct Mounted {
    pub workspace: String,
    pub version: Option<u32>,
}

fn sandbox(id: &str) -> Target {
    // Anything else names none, and is not worth asking the database about.
    let is_id = uuid::Uuid::try_parse(id).is_ok();
    if is_id { Target::Owner(Subject::Sandbox(id.into())) } else { Target::Here }
}

fn of_preview(app: &App, label: &str) -> Target {
    match sandbox(label) {
        Target::Here => preview::tenant_of(app, label).map_or(Target::Here, |(team_id, key)| {
            Target::Owner(Subject::Tenant(team_id, key.into()))
        }),
        by_id => by_id,
    }
}

impl Target {
    /// `team_id` is that of the request's key, if it has a good one.
    pub fn of(app: &App, address: &Address, team_id: Option<&str>) -> Self {
        if let Some((_, label)) = &address.preview {
            return of_preview(app, label);
        } else if let Some((Plane::Data { id, .. }, _)) = &address.e2b {
            return id.as_deref().map_or(Self::Signer, sandbox);
        }
        let Ok(Matched { route, params, .. }) = &address.route else { return Self::Here };
        let named = team_id
            .map(String::from)
            .zip(params.first().filter(|name| name.len() <= 256 && !name.contains('\0')).cloned());
        match (route.about, named) {
            (About::Sandbox, _) => params.first().map_or(Self::Here, |id| sandbox(id)),
            (About::Tenant, Some((team_id, key))) => Self::Owner(Subject::Tenant(team_id, key)),
            (About::Workspace, Some((team_id, name))) => {
                Self::Owner(Subject::Workspace(team_id, name))
            }
            (About::Templates, _) => Self::Lead { needs_templates: true },
            _ if route.method == Method::GET => Self::Here,
            (About::Run | About::NewSandbox | About::NewWorkspace, _) => Self::New,
            (About::Shared, _) => Self::Lead { needs_templates: false },
            _ => Self::Here,
        }
    }
}
