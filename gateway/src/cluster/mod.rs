//! The edge of a host in a cluster: it takes any call, and passes on those that are another's.

mod follow;
mod forward;
mod route;
mod tape;
mod target;

use std::collections::HashMap;

use parking_lot::Mutex;
use simmer_cluster::Subject;

pub use self::follow::{keep_following, over_link};
pub use self::route::route;

const MAX_ROUTES: usize = 100_000;

#[derive(Default)]
pub struct Routing {
    /// The host that last served each. A wrong one costs a hop, and its reply corrects it.
    routes: Mutex<HashMap<Subject, String>>,
    catching_up: tokio::sync::Mutex<()>,
}

impl Routing {
    fn known(&self, subject: &Subject) -> Option<String> {
        self.routes.lock().get(subject).cloned()
    }

    fn learn(&self, subject: &Subject, host: Option<&str>) {
        let mut routes = self.routes.lock();
        match host {
            Some(host) if routes.get(subject).is_some_and(|known| known == host) => {}
            Some(host) => {
                if routes.len() >= MAX_ROUTES {
                    // The map's order is random, so this drops a random half.
                    let mut keep = false;
                    routes.retain(|_, _| {
                        keep = !keep;
                        keep
                    });
                }
                routes.insert(subject.clone(), host.into());
            }
            None => drop(routes.remove(subject)),
        }
    }
}
