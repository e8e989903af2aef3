//! The threads that carry sandboxes' traffic.
//!
//! That work is outside a sandbox's CPU limit. On the threads that answer requests, one download
//! would delay every other tenant's calls.

use std::sync::LazyLock;

use tokio::runtime::{Builder, Runtime};

/// A third of an ordinary thread's share of a busy core.
const NICENESS: i32 = 5;

pub static CARRIERS: LazyLock<Runtime> = LazyLock::new(|| {
    let mut builder = Builder::new_multi_thread();
    builder.enable_all().thread_name("egress").on_thread_start(|| {
        let _ = rustix::process::setpriority_process(None, NICENESS);
    });
    builder.build().expect("threads for egress")
});
