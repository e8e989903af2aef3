//! A gateway that has no root, and is root in a [`user_namespace`] of its own.

pub(crate) mod tree;
mod user_namespace;

pub use self::user_namespace::enter;
pub(crate) use self::user_namespace::{check_data_dir, read_only};
pub use crate::privilege::is_entered;

/// A refusal of something that only a gateway with root can do.
#[derive(Debug, thiserror::Error)]
#[error("{0} needs a gateway that runs as root")]
pub struct NeedsRoot(pub &'static str);
