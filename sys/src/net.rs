//! Vsock addresses and the loopback interface.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use crate::check;

const ADDRESS_SIZE: libc::socklen_t = size_of::<libc::sockaddr_vm>() as libc::socklen_t;

fn vsock_address(port: u32) -> libc::sockaddr_vm {
    libc::sockaddr_vm {
        svm_family: libc::AF_VSOCK as u16,
        svm_reserved1: 0,
        svm_port: port,
        svm_cid: libc::VMADDR_CID_ANY,
        svm_zero: [0; 4],
    }
}

pub fn vsock_listen(port: u32) -> io::Result<OwnedFd> {
    let socket = socket_with(AddressFamily::VSOCK, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    let address = vsock_address(port);
    // SAFETY: the kernel reads an address of the given size.
    check(unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), ADDRESS_SIZE) })?;
    rustix::net::listen(&socket, 1024)?;
    Ok(socket)
}

/// Whether a vsock connection comes from the host, and not from a program in the guest.
pub fn vsock_peer_is_host(socket: BorrowedFd) -> bool {
    let (mut address, mut size) = (vsock_address(0), ADDRESS_SIZE);
    // SAFETY: the kernel writes at most `size` bytes, and any bytes are a valid address.
    let status =
        unsafe { libc::getpeername(socket.as_raw_fd(), (&raw mut address).cast(), &mut size) };
    status == 0 && address.svm_cid == libc::VMADDR_CID_HOST
}

pub fn loopback_up() -> io::Result<()> {
    let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    // SAFETY: all-zero is a valid request with an empty name.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
    request.ifr_ifru.ifru_flags = (libc::IFF_UP | libc::IFF_LOOPBACK | libc::IFF_RUNNING) as i16;
    // SAFETY: the kernel reads one `ifreq`.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &request) }).map(drop)
}
