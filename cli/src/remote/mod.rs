//! Commands that work inside a sandbox.

mod attach;
pub mod copy;
pub mod exec;
pub mod forward;
pub mod judge;
mod source;
mod test_cases;

use reqwest::Method;

use crate::client::{self, escaped};

/// Gives the route of a sandbox's id, or else of a tenant's key. A key may look like an id.
pub async fn route(gateway: &client::Args, name: &str) -> String {
    let [sandbox, tenant] =
        ["sandboxes", "tenants"].map(|kind| format!("/{kind}/{}", escaped(name)));
    let exists = async |path| gateway.call(Method::GET, path, None).await.is_ok();
    let is_key =
        uuid::Uuid::try_parse(name).is_err() || (!exists(&sandbox).await && exists(&tenant).await);
    if is_key { tenant } else { sandbox }
}

/// Quotes text as one word for `sh`.
fn quoted(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}
