//! The only way out of a sandbox: DNS, network rules, and putting secrets into requests.
//!
//! Each sandbox has a [`Gate`], which holds its rules and serves what lands on its sockets.

mod authority;
mod closed;
mod dialer;
mod dns;
mod gate;
mod headers;
pub mod outbox;
mod policy;
mod proxy;
pub mod secrets;
mod serve;
mod settings;
mod threads;
mod traffic;
mod upstream;

use std::path::Path;
use std::sync::{Arc, LazyLock};

use anyhow::Result;
use rustix::process::{Resource, getrlimit};
use simmer_protocol::Context;
use simmer_store::{NetworkLog, Store};
use tokio::sync::Semaphore;

use crate::authority::Authority;
pub use crate::dialer::{Dialer, Refusal};
pub use crate::gate::{Gate, Rules};
pub use crate::headers::{HeaderRules, Headers};
pub use crate::policy::{Domain, Policy, Rule};
use crate::secrets::Vault;
pub use crate::serve::serve;
pub use crate::settings::Settings;

/// What reads sandboxes' bytes, for `simmer-fuzz`.
#[doc(hidden)]
pub mod parsers {
    pub use crate::proxy::mask::Mask;
    pub use crate::proxy::sniff::{Opening, Sniffer};
}

/// The most that one proxied connection holds: two sockets and two pipes.
const DESCRIPTORS_EACH: u64 = 6;

pub struct Egress {
    pub dialer: Dialer,
    pub vault: Vault,
    pub log: NetworkLog,
    authority: Authority,
    max_connections: usize,
    /// All sandboxes together must leave the gateway descriptors to serve with.
    all_connections: Arc<Semaphore>,
}

impl Egress {
    /// `own_port` is the gateway's, which no sandbox may reach.
    pub async fn open(
        settings: &Settings,
        data_dir: &Path,
        store: &Store,
        own_port: u16,
    ) -> Result<Arc<Self>> {
        let vault = Vault::open(store.clone(), settings.key_file(data_dir)).await?;
        // They are started now, so that no claim waits for them.
        LazyLock::force(&threads::CARRIERS);
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(1 << 20);
        Ok(Arc::new(Self {
            dialer: Dialer::new(settings, own_port)?,
            authority: Authority::open(&vault).await?,
            log: NetworkLog::start(store.clone()),
            max_connections: settings.max_connections,
            all_connections: Semaphore::new((descriptors / 2 / DESCRIPTORS_EACH) as usize).into(),
            vault,
        }))
    }

    /// Gives a sandbox's programs the stand-ins and certificates that its rules call for.
    pub fn equip(&self, context: &mut Context, rules: &Rules) {
        let stand_ins =
            rules.secrets.iter().map(|(name, bound)| (name.clone(), bound.stand_in.clone()));
        context.env.extend(stand_ins);
        context.trust = self.trust(rules.ends_tls());
    }

    /// The certificates that a sandbox needs besides its own.
    pub fn trust(&self, has_secrets: bool) -> Option<String> {
        let own = if has_secrets { self.authority.certificate() } else { "" };
        Some([self.dialer.extra_authorities(), own].concat()).filter(|pem| !pem.is_empty())
    }
}
