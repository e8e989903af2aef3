//! The edge of a host in a cluster: it takes any call, and passes on those that are another's.

mod follow;
mod forward;
mod replay;
mod route;
mod target;

use quick_cache::sync::Cache;
use simmer_common::Subject;

pub use self::follow::{keep_following, over_link};
pub use self::route::route;

const MAX_ROUTES: usize = 100_000;

pub struct Routing {
    /// The host that last served each subject. A wrong one costs a hop, and its reply corrects it.
    routes: Cache<Subject, String>,
    catching_up: tokio::sync::Mutex<()>,
}

impl Default for Routing {
    fn default() -> Self {
        Self { routes: Cache::new(MAX_ROUTES), catching_up: Default::default() }
    }
}
