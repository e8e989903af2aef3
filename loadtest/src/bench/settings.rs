//! The settings files of the gateways under test.

use super::args::Backend;
use super::workload::{Setup, Workload};
use super::{bucket, postgres};

pub const TEMPLATE: &str = "bench";
pub const POOL: u32 = 8;

#[derive(Debug, Clone, Copy)]
pub struct Settings {
    pub pool: u32,
    /// Whether the template `host` has a pool too, with Python waiting.
    pub pools_host: bool,
    pub interpreters: &'static [&'static str],
    pub preload: &'static [&'static str],
    /// Whether the template has a `start_cmd` that takes five seconds to be ready.
    pub starts_slowly: bool,
    pub idle_pause: &'static str,
    pub idle_to_disk: &'static str,
    pub resolver: Option<&'static str>,
    pub membership: Option<Membership>,
}

#[derive(Debug, Clone, Copy)]
pub struct Membership {
    /// Names the database, and the prefix in the bucket.
    pub cluster: &'static str,
    pub host: &'static str,
    /// The lines of `[uploads]`.
    pub uploads: &'static str,
}

impl Membership {
    fn to_toml(self) -> String {
        let Self { cluster, host, uploads } = self;
        let (database, storage) = (postgres::url(cluster), bucket::url(cluster));
        format!(
            "database = {database:?}\nstorage = {storage:?}\n\
             [cluster]\nname = {host:?}\n[uploads]\n{uploads}\n"
        )
    }
}

impl Settings {
    /// No interpreter waits, and nothing pauses by itself.
    pub const fn pool(pool: u32) -> Self {
        Self {
            pool,
            pools_host: false,
            interpreters: &[],
            preload: &[],
            starts_slowly: false,
            idle_pause: "off",
            idle_to_disk: "1h",
            resolver: None,
            membership: None,
        }
    }

    pub fn of(workload: Workload, setup: Setup) -> Self {
        let (interpreters, preload) = workload.prestart();
        match setup {
            Setup::Prestarted => Self { interpreters, preload, ..Self::pool(POOL) },
            Setup::Pooled => Self::pool(POOL),
            Setup::Unpooled => Self::pool(0),
        }
    }

    pub fn to_toml(self, backend: Backend) -> String {
        let Self { pool, interpreters, preload, idle_pause, idle_to_disk, resolver, .. } = self;
        let cluster = self.membership.map(Membership::to_toml).unwrap_or_default();
        let egress =
            resolver.map(|at| format!("[egress]\nresolvers = [{at:?}]\n")).unwrap_or_default();
        let host = self.pools_host.then(|| {
            format!("[templates.host]\nmin = {POOL}\nmax = {POOL}\ninterpreters = [\"python\"]\n")
        });
        let host = host.unwrap_or_default();
        let service = match self.starts_slowly {
            true => "start_cmd = 'sleep 5; touch /up; exec sleep 1d'\nready_cmd = 'test -e /up'\n",
            false => "",
        };
        let (memory_mib, interpreters) = match backend {
            Backend::Namespace | Backend::Gvisor => (512, interpreters),
            // These are part of the template's snapshot, which every gateway of a run shares.
            Backend::Firecracker => (256, &["python"][..]),
        };
        format!(
            "default_template = {TEMPLATE:?}\n\
             idle_pause = {idle_pause:?}\n\
             idle_to_disk = {idle_to_disk:?}\n\
             {cluster}\
             [templates.{TEMPLATE}]\n\
             min = {pool}\n\
             max = {pool}\n\
             memory_mib = {memory_mib}\n\
             interpreters = {interpreters:?}\n\
             preload = {preload:?}\n\
             {service}{host}{egress}"
        )
    }
}
