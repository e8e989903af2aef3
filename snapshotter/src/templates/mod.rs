//! The templates that teams see: their names, their builds and their current versions.

mod builder;
mod collector;
mod distribution;
mod index;
mod names;
mod system;
mod tagger;
mod tags;

pub use self::builder::{BuildRequest, Builder, BuilderParts};
pub use self::collector::Collector;
pub use self::distribution::{Distribution, OneHost};
pub use self::index::{Current, TemplateIndex, TemplateView};
pub use self::names::{Naming, shown_name, stands_for};
pub use self::tags::{DEFAULT_TAG, Tag, check_tags, split_tag, with_tag};
