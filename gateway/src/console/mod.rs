//! The web console: its files, its sign-in, and the few routes that only it needs. For the rest
//! it calls the API as any client does.

mod assets;
mod history;
mod overview;
mod search;
mod sessions;
mod shared;
mod sign_in;

use std::sync::Arc;

use parking_lot::Mutex;

pub use self::sign_in::signed_in;
use crate::App;
use crate::table::Table;

#[derive(Default)]
pub struct Console {
    sessions: Mutex<sessions::Sessions>,
    history: Mutex<history::History>,
}

/// Starts recording for the overview.
pub fn start(app: &Arc<App>) {
    tokio::spawn(history::record(Arc::downgrade(app)));
}

pub fn routes(table: &mut Table) {
    assets::routes(table);
    sign_in::routes(table);
    overview::routes(table);
    search::routes(table);
}
