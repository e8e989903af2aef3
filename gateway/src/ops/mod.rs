//! What the dialects have in common: each limit is checked here, and each session opened here.

mod limits;
mod sessions;
mod templates;

pub use self::limits::{DEFAULT_TIMEOUT, check_argument, check_source, check_timeout, resolve};
pub use self::sessions::{open_existing, open_for_cells, open_fresh, open_session};
pub use self::templates::delete_template;
