//! Templates: the root file systems that sandboxes start from, and what they are made of.

mod catalog;
pub mod context;
pub mod dockerfile;
mod host;
mod layers;
pub mod oci;
mod packaged;
pub mod plan;
mod rootfs;
pub mod selection;
mod settings;
mod spec;
pub mod storage;
mod variables;

pub use crate::catalog::{Built, Catalog, HOST, InUse, Parcel, SYSTEM_PREFIX, Template};
pub use crate::layers::{Layers, MAX_LAYERS, Stack, TooLarge};
pub use crate::settings::{Settings, check_env, check_name, check_path};
pub use crate::spec::{BuildSpec, Step};
pub use crate::storage::{Blob, Storage};
pub use crate::variables::expand;

/// A failure that the caller's input caused.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);
