//! Seccomp filters, and answering the system calls that one holds back.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use libc::{c_long, c_ulong, sock_filter};

use crate::check;

/// Needs `CAP_SYS_ADMIN`, because `no_new_privs` would break `sudo`.
fn install_with(filter: &[sock_filter], flags: c_ulong) -> io::Result<c_long> {
    let len = u16::try_from(filter.len()).map_err(io::Error::other)?;
    let program = libc::sock_fprog { len, filter: filter.as_ptr().cast_mut() };
    let mode = libc::SECCOMP_SET_MODE_FILTER;
    // SAFETY: the kernel only reads `len` instructions, and copies them.
    check(unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &program) })
}

pub fn install(filter: &[sock_filter]) -> io::Result<()> {
    install_with(filter, 0).map(drop)
}

/// Receives the calls for which a filter returns `SECCOMP_RET_USER_NOTIF`.
pub struct Listener(pub OwnedFd);

pub struct Call {
    id: u64,
    /// The calling thread, in the listener's PID namespace.
    pub pid: u32,
    pub number: c_long,
    pub args: [u64; 6],
}

pub enum Answer {
    Return(i64),
    /// The kernel makes the call as usual.
    Continue,
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Listener {
    pub fn install(filter: &[sock_filter]) -> io::Result<Self> {
        let flags =
            libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
        let listener = install_with(filter, flags)?;
        // SAFETY: the kernel just returned this descriptor, and nothing else holds it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(listener as i32) }))
    }

    /// Fails with `NotFound` if the caller has given up meanwhile.
    pub fn receive(&self) -> io::Result<Call> {
        // SAFETY: the struct is plain numbers, and the kernel requires that they are zero.
        let mut call: libc::seccomp_notif = unsafe { std::mem::zeroed() };
        let request = libc::SECCOMP_IOCTL_NOTIF_RECV;
        // SAFETY: the request writes one such struct.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), request, &mut call) })?;
        Ok(Call { id: call.id, pid: call.pid, number: call.data.nr.into(), args: call.data.args })
    }

    /// While a call waits, its `pid` cannot have gone to another process.
    pub fn is_waiting(&self, call: &Call) -> bool {
        let request = libc::SECCOMP_IOCTL_NOTIF_ID_VALID;
        // SAFETY: the request reads one 64-bit number.
        unsafe { libc::ioctl(self.0.as_raw_fd(), request, &call.id) == 0 }
    }

    /// Does nothing if the caller has been killed.
    pub fn answer(&self, call: Call, answer: Answer) {
        let (val, flags) = match answer {
            Answer::Return(value) => (value, 0),
            Answer::Continue => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
        };
        let reply = libc::seccomp_notif_resp { id: call.id, val, error: 0, flags };
        // SAFETY: the request reads one such struct.
        unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &reply) };
    }
}
