//! What the dialects have in common: each limit is checked here, and each session opened here.

mod limits;
mod sessions;
mod teams;
mod templates;

pub use self::limits::{
    DEFAULT_TIMEOUT, check_argument, check_code, check_source, check_timeout, resolve,
};
pub use self::sessions::{WAKE, caller, open_existing, open_for_cells, open_session};
pub use self::teams::delete_team;
pub use self::templates::delete_template;
