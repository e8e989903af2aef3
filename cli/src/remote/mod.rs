//! Commands that work inside a sandbox.

mod attach;
pub mod copy;
pub mod exec;
pub mod forward;
pub mod judge;
mod source;
mod test_cases;

use crate::client::escaped;

/// The route of a sandbox's id, or else of a tenant's key.
pub fn route(name: &str) -> String {
    let kind = if uuid::Uuid::try_parse(name).is_ok() { "sandboxes" } else { "tenants" };
    format!("/{kind}/{}", escaped(name))
}

/// Quotes text as one word for `sh`.
fn quoted(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}
