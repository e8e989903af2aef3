//! A host's part in a cluster: its lease, and finding, taking and handing over sandboxes.
//!
//! Hosts agree on nothing among themselves. Whatever must be decided is one statement in the store.
//! A host indexes only what it owns, and asks the store about the rest.

mod cluster;
mod directory;
mod drain;
mod fencing;
mod keyring;
mod link;
mod locator;
mod membership;
mod message;
mod reporter;
mod rescue;
mod roster;
mod settings;
mod template_sync;
mod transfers;
mod versions;

pub use crate::cluster::{Cluster, ClusterParts};
pub use crate::directory::StoreDirectory;
pub use crate::fencing::Fencing;
pub use crate::keyring::SharedKeyring;
pub use crate::link::{Failure, Link};
pub use crate::locator::{LocalGuard, Location, Lookup};
pub use crate::membership::{Membership, register};
pub use crate::message::{Ask, HOPS};
pub use crate::reporter::Reporter;
pub use crate::roster::{Peer, Report};
pub use crate::settings::Settings;
pub use crate::template_sync::TemplateSync;
