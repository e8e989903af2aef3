//! Telling from its head which host a call is for.

use axum::http::request::Parts;
use axum::http::{Method, header};
use percent_encoding::percent_decode_str;
use simmer_cluster::Subject;

use crate::guard::{header_text, key_of};
use crate::{App, e2b, preview};

#[derive(Clone)]
pub enum Target {
    /// Unless its handler finds otherwise.
    Here,
    Owner(Subject),
    Lead {
        needs_templates: bool,
    },
    /// A signed URL that names no sandbox, so that each host must try its own.
    Signer,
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

fn of_tenant(app: &App, head: &Parts, key: &str) -> Option<Target> {
    let key = percent_decode_str(key).decode_utf8().ok().filter(|key| key.len() <= 256)?;
    Some(Target::Owner(Subject::Tenant(key_of(app, head).ok()??.team_id, key.into())))
}

/// The dialects name things alike, behind their prefixes.
fn path_parts(head: &Parts) -> impl Iterator<Item = &str> {
    head.uri.path().split('/').skip(1).skip_while(|part| ["e2b", "v2", "v3"].contains(part))
}

/// The caller's team, if the call is to delete a sandbox or a tenant.
pub fn sandbox_deleter(app: &App, head: &Parts) -> Option<String> {
    let names_one =
        matches!(path_parts(head).collect::<Vec<_>>()[..], ["sandboxes" | "tenants", _]);
    let key = (head.method == Method::DELETE && names_one).then(|| key_of(app, head));
    Some(key?.ok()??.team_id)
}

impl Target {
    pub fn of(app: &App, head: &Parts) -> Self {
        if let Some((_, label)) = preview::parse_host(app, preview::host(&head.headers)) {
            return of_preview(app, &label);
        } else if let Some(id) = header_text(head, "e2b-sandbox-id") {
            return sandbox(id);
        } else if e2b::is_signed(&head.uri) {
            return Self::Signer;
        }
        let mut parts = path_parts(head);
        match (parts.next().unwrap_or_default(), parts.next()) {
            ("sandboxes" | "envd", Some(id)) => {
                sandbox(&percent_decode_str(id).decode_utf8_lossy())
            }
            ("tenants", Some(key)) => of_tenant(app, head, key).unwrap_or(Self::Here),
            ("exec" | "files" | "folders" | "code" | "contexts", _) => {
                header_text(head, "x-superserve-sandbox-id").map_or(Self::Here, sandbox)
            }
            // Its path is on this host.
            ("templates", Some("import")) => Self::Here,
            ("templates" | "build-contexts" | "uploads", _) => Self::Lead { needs_templates: true },
            ("keys" | "teams" | "secrets" | "secrets-key" | "snapshots", _)
                if head.method != Method::GET =>
            {
                Self::Lead { needs_templates: false }
            }
            _ => Self::Here,
        }
    }
}

/// Whether a refusal to claim here can still be turned into a call on another host.
pub fn may_spill(head: &Parts) -> bool {
    !head.headers.contains_key(header::UPGRADE) && !head.uri.path().ends_with("/mcp")
}
