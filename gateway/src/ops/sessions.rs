//! Claiming, creating or waking the sandbox that a call is about.

use simmer_judge::Caller;
use simmer_pool::Session;
use simmer_protocol::Language;
use simmer_sandboxes::{NewSandbox, Origin};

use crate::call::{About, Call, check_key};
use crate::error::{Result, require};

pub const WAKE: &str = "X-Simmer-Wake";

/// Gives whom fresh sandboxes of a template are for.
pub async fn caller(call: &Call, template: Option<&str>) -> Result<Caller> {
    Ok(Caller::new(
        call.owner.clone(),
        call.app.builder.ready(&call.owner.team_id, template).await?,
    ))
}

/// Wakes the call's lasting sandbox unless the call forbids that, and creates no tenant.
pub async fn open_existing(call: &Call) -> Result<Session> {
    require(!call.params.is_empty(), "name the sandbox in X-Superserve-Sandbox-Id")?;
    let (sandboxes, sandbox) = (&call.app.sandboxes, call.sandbox()?);
    Ok(match call.head.headers.get(WAKE) {
        None => sandboxes.enter(&sandbox, call.arrived).await?,
        Some(wake) => {
            require(wake == "never", "X-Simmer-Wake may only be never")?;
            sandboxes.enter_if_awake(&sandbox, call.arrived).await?
        }
    })
}

/// Wakes the call's lasting sandbox. A tenant that does not exist is made from `template`.
pub async fn open_session(
    call: &Call,
    template: Option<String>,
    language: Option<Language>,
) -> Result<Session> {
    if call.about != About::Tenant || call.head.headers.contains_key(WAKE) {
        return open_existing(call).await;
    }
    check_key("a tenant's key", call.subject())?;
    let tenant = Some(call.subject().into());
    let new = NewSandbox { tenant, language, ..NewSandbox::new(Origin::Template(template)) };
    Ok(call.app.creator.enter_tenant(&call.owner, new, call.arrived).await?)
}

/// This is `open_session` for a call that runs cells, and so would like a kernel to be waiting.
pub async fn open_for_cells(call: &Call, template: Option<String>) -> Result<Session> {
    let language = call.app.templates.kernel_language(&call.owner.team_id, template.as_deref());
    open_session(call, template, language).await
}
