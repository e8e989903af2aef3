//! Claiming, creating or waking the sandbox that a call is about.

use simmer_egress::Rules;
use simmer_pool::{Run, Session};
use simmer_protocol::Language;
use simmer_sandboxes::{NewSandbox, Origin};

use crate::call::{About, Call, check_key};
use crate::error::{Result, require};

/// Gives a sandbox that is destroyed with the session.
pub async fn open_fresh(
    call: &Call,
    template: Option<&str>,
    language: Option<Language>,
    network: Rules,
) -> Result<Session> {
    let template = call.app.builder.ready(&call.owner.team_id, template).await?;
    let run = Run { language, network, needs_lasting: false, arrived: call.arrived };
    Ok(call.app.pools.run(&call.owner, &template, run).await?)
}

/// Wakes the call's lasting sandbox, and creates no tenant.
pub async fn open_existing(call: &Call) -> Result<Session> {
    require(!call.params.is_empty(), "name the sandbox in X-Superserve-Sandbox-Id")?;
    Ok(call.app.sandboxes.enter(&call.sandbox()?, call.arrived).await?)
}

/// Wakes the call's lasting sandbox. A tenant that does not exist is made from `template`.
pub async fn open_session(
    call: &Call,
    template: Option<String>,
    language: Option<Language>,
) -> Result<Session> {
    if call.about != About::Tenant {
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
