//! One pool of ready sandboxes for each template.

mod bounds;
mod member;
mod mix;
mod pool;
mod pools;
#[cfg(test)]
mod replay;
mod sizer;
mod starter;
mod stock;
#[cfg(test)]
mod tests;

pub use self::bounds::Bounds;
pub use self::member::Member;
pub use self::pool::{Pool, PoolStatus};
pub use self::pools::{Pools, Run};
pub use self::starter::Starter;
pub use self::stock::Wants;
