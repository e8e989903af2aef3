//! Deleting a team, which must look at all that a team can own.

use simmer_common::{DEFAULT_TEAM, Error};
use simmer_sandboxes::Query;

use crate::App;
use crate::call::Call;
use crate::error::Result;

fn refusal(why: &str) -> Result<()> {
    Err(Error::Conflict(why.into()).into())
}

/// It refuses while the team has anything that holds users' files.
pub async fn delete_team(call: Call) -> Result<()> {
    let (app, id) = (&call.app, call.subject());
    app.access.team(id)?;
    if id == DEFAULT_TEAM {
        return refusal("the default team cannot be deleted");
    }
    if id == call.owner.team_id {
        return refusal("a key cannot delete its own team");
    }
    // The first look spares a team that is in use from having its calls refused.
    check_is_empty(app, id).await?;
    let _closed = app.access.close_team(id).await?;
    check_is_empty(app, id).await?;
    // The store refuses this if another host has just made something, so nothing else goes before it.
    app.access.delete_team(id).await?;
    for secret in app.egress.vault.list(id) {
        app.egress.vault.delete(id, &secret.record.name).await?;
    }
    for webhook in app.webhooks.list(id).await? {
        app.webhooks.delete(id, &webhook.id).await?;
    }
    Ok(())
}

async fn check_is_empty(app: &App, id: &str) -> Result<()> {
    let one = Query { limit: Some(1), ..Query::default() };
    let owned = [
        ("sandboxes", !app.directory.sandboxes(id, &one).await?.is_empty()),
        ("workspaces", !app.directory.workspaces(id, 0, 1).await?.is_empty()),
        ("snapshots", !app.snapshots.index.list(id, None).is_empty()),
        ("templates", app.templates.list(id).iter().any(|it| it.team_id.as_deref() == Some(id))),
    ];
    let left: Vec<_> = owned.into_iter().filter_map(|(kind, has)| has.then_some(kind)).collect();
    if left.is_empty() {
        return Ok(());
    }
    let left = left.join(" and ");
    refusal(&format!("the team still has {left}: delete those with one of its keys"))
}
