//! The dialects of three code runners: Judge0, Piston and SandboxFusion. They only translate.

mod edge;
mod fusion;
pub mod judge0;
mod piston;
mod shared;

pub use self::edge::{Dialect, PREFIXES, recognise};
use crate::table::Table;

pub fn routes(table: &mut Table) {
    judge0::routes(table);
    piston::routes(table);
    fusion::routes(table);
}
