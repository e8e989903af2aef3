//! Moving a sandbox to another version of a template.

use axum::Json;
use serde::{Deserialize, Serialize};
use simmer_sandboxes::Upgraded;
use utoipa::ToSchema;

use super::LASTING;
use super::sandboxes::SandboxReply;
use crate::call::Call;
use crate::error::Result;
use crate::table::{Table, Who};

pub fn routes(table: &mut Table) {
    for prefix in LASTING {
        table
            .add(
                &format!("POST {prefix}/upgrade"),
                Who::Key,
                "Move to a template's newest version",
                upgrade,
            )
            .takes::<Upgrade>()
            .gives::<UpgradeReply>("200");
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"at_next_wake": true}))]
struct Upgrade {
    /// The template to move to. The default is its own.
    template: Option<String>,
    /// Up to 64 absolute paths. Under them, its own files that hide changed ones of the template are dropped.
    drop: Option<Vec<String>>,
    /// Whether to wait until it next wakes from a pause. The default is false.
    at_next_wake: Option<bool>,
}

#[derive(Serialize, ToSchema)]
struct UpgradeReply {
    #[serde(flatten)]
    sandbox: SandboxReply,
    /// This is false if it had the version already, or if the upgrade waits.
    upgraded: bool,
    previous_version: String,
    /// The snapshot of it as it was. It goes with the next upgrade, unless it is given a name.
    snapshot_id: Option<String>,
    /// The first 1,000 of its own files that hide changed ones of the template. A folder ends in a slash.
    hiding: Vec<String>,
    hiding_count: usize,
    dropped_count: usize,
}

async fn upgrade(mut call: Call) -> Result<Json<UpgradeReply>> {
    let (sandbox, request) = (call.sandbox()?, call.json::<Upgrade>().await?);
    let upgrader = &call.app.upgrader;
    let plan = upgrader
        .plan(&sandbox, request.template.as_deref(), request.drop.unwrap_or_default())
        .await?;
    let done = if request.at_next_wake == Some(true) {
        upgrader.put_off(&sandbox, plan).await?;
        Upgraded { previous_version: sandbox.record().template.version, ..Upgraded::default() }
    } else {
        let done = upgrader.upgrade(&call.owner, &sandbox, plan, call.arrived).await?;
        // An older upload has the files of the version before. After a failure, the call can be repeated.
        call.app.sandboxes.await_upload(&sandbox).await?;
        done
    };
    let Upgraded { previous_version, snapshot_id, activation, hiding, hiding_count, dropped_count } =
        done;
    Ok(Json(UpgradeReply {
        sandbox: SandboxReply::opened(&call.app, &sandbox, activation),
        upgraded: snapshot_id.is_some(),
        previous_version,
        snapshot_id,
        hiding,
        hiding_count,
        dropped_count,
    }))
}
