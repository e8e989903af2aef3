//! Keeping a restored gVisor from reporting descriptors that are no longer watched.
//!
//! Its releases of 2024 save an interest that was deleted, and report it once after a restore. Tokio
//! would follow that event's token into freed memory. So the token is first replaced by zero, which
//! is Tokio's own for a wake that needs no work. The agent links `epoll_ctl` to the function below.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static CLEARS_TOKENS: AtomicBool = AtomicBool::new(false);

pub fn clear_tokens_on_delete() {
    CLEARS_TOKENS.store(true, Relaxed);
}

// SAFETY: the name is the linker's for a wrapper, and nothing else has it.
#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_epoll_ctl(
    epoll: c_int,
    operation: c_int,
    fd: c_int,
    event: *mut libc::epoll_event,
) -> c_int {
    if operation == libc::EPOLL_CTL_DEL && CLEARS_TOKENS.load(Relaxed) {
        let cleared = libc::epoll_event { events: libc::EPOLLET as u32, u64: 0 };
        // SAFETY: the kernel reads one event, which outlives the call.
        unsafe { libc::syscall(libc::SYS_epoll_ctl, epoll, libc::EPOLL_CTL_MOD, fd, &cleared) };
    }
    // SAFETY: the caller has made the promises that `epoll_ctl` needs.
    unsafe { libc::syscall(libc::SYS_epoll_ctl, epoll, operation, fd, event) as c_int }
}
