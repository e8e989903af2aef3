//! The web console: its files, its sign-in, and the few routes that only it needs. For the rest
//! it calls the API as any client does.

mod assets;
mod history;
mod overview;
mod search;
mod sessions;
mod sign_in;

use std::sync::Arc;

use axum::Extension;
use axum::http::request::Parts;
use parking_lot::Mutex;

pub use self::sign_in::signed_in;
use crate::App;
use crate::table::Table;

#[derive(Default)]
pub struct Console {
    sessions: Mutex<sessions::Sessions>,
    history: Mutex<history::History>,
}

impl Console {
    fn of(head: &Parts) -> &Arc<Self> {
        head.extensions.get().expect("`start` gives every request one")
    }
}

/// Starts recording for the overview. Gives a layer to put around the routes.
pub fn start(app: &Arc<App>) -> Extension<Arc<Console>> {
    let console = Arc::new(Console::default());
    tokio::spawn(history::record(Arc::downgrade(app), console.clone()));
    Extension(console)
}

pub fn routes(table: &mut Table) {
    assets::routes(table);
    sign_in::routes(table);
    overview::routes(table);
    search::routes(table);
}
