//! Templates: the root file systems that sandboxes start from, and what they are made of.

mod build;
mod catalog;
pub mod context;
pub mod dockerfile;
mod host;
mod language;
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
mod wildcards;

pub use crate::build::{
    Build, BuildRecord, BuildStatus, Dockerfile, ImageSettings, LogLine, LogStream, MemoryBudget,
    Peers, Recipe, SYSTEM, TemplateRecord, Ticket,
};
pub use crate::catalog::{Built, Catalog, HOST, InUse, Package, SYSTEM_PREFIX, Template};
pub use crate::language::{LanguageSpec, Languages};
pub use crate::layers::compare::hiding;
pub use crate::layers::{Layers, MAX_LAYERS, Stack, TooLarge};
pub use crate::settings::{Settings, check_env, check_name, check_path};
pub use crate::spec::{BuildSpec, Step};
pub use crate::storage::{Blob, Storage};
pub use crate::templates::{
    BuildRequest, Builder, BuilderParts, Collector, Current, DEFAULT_TAG, Distribution, Naming,
    OneHost, Tag, TemplateIndex, TemplateView, check_tags, shown_name, split_tag, stands_for,
    with_tag,
};
pub use crate::variables::expand;

pub use simmer_common::Invalid;
