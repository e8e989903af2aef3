//! Templates: the root file systems that sandboxes start from, and what they are made of.

mod build;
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
mod templates;
mod variables;

pub use crate::build::{
    Build, BuildRecord, BuildStatus, Dockerfile, ImageSettings, LogLine, LogStream, MemoryBudget,
    Recipe, SYSTEM, TemplateRecord, Ticket,
};
pub use crate::catalog::{Built, Catalog, HOST, InUse, Package, SYSTEM_PREFIX, Template};
pub use crate::layers::{Layers, MAX_LAYERS, Stack, TooLarge};
pub use crate::settings::{Settings, check_env, check_name, check_path};
pub use crate::spec::{BuildSpec, Step};
pub use crate::storage::{Blob, Storage};
pub use crate::templates::{
    BuildRequest, Builder, BuilderParts, Collector, Current, Distribution, Naming, OneHost,
    TemplateIndex, TemplateView, shown_name, stands_for,
};
pub use crate::variables::expand;

pub use simmer_common::Invalid;
