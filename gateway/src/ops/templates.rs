//! Operations on templates that must also look at sandboxes.

use futures_util::FutureExt;

use crate::call::Call;
use crate::error::Result;

pub async fn delete_template(call: &Call, name: &str) -> Result<()> {
    let app = call.app.clone();
    let is_used = |key: String| {
        async move {
            let has_snapshot = !app.snapshots.index.filter(|it| it.template.key == key).is_empty();
            Ok(has_snapshot || app.directory.has_sandbox_of(&key).await?)
        }
        .boxed()
    };
    Ok(call.app.builder.delete(&call.owner.team_id, name, call.is_admin, Box::new(is_used)).await?)
}
