//! Network namespaces. A thread is in one at a time, and what it starts stays there.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::process;
use std::sync::Arc;

use rustix::thread::{UnshareFlags, move_into_link_name_space};

#[derive(Clone)]
pub struct Namespace(Arc<File>);

/// Dropping it takes the thread back to where it was.
#[must_use]
pub struct Visit(Namespace);

impl Namespace {
    pub fn current() -> Self {
        Self(Arc::new(File::open("/proc/thread-self/ns/net").unwrap()))
    }

    /// Makes an empty namespace, and moves this thread into it.
    pub fn enter_new() -> Visit {
        let visit = Visit(Self::current());
        simmer_sys::process::unshare(UnshareFlags::NEWNET).expect("a network namespace");
        visit
    }

    pub fn enter(&self) -> Visit {
        let visit = Visit(Self::current());
        move_into_link_name_space(self.0.as_fd(), None).unwrap();
        visit
    }

    /// A name that other processes can open.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", process::id(), self.0.as_raw_fd())
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        move_into_link_name_space(self.0.0.as_fd(), None).unwrap();
    }
}
