//! Vsock addresses, interfaces and socket options.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use crate::check;
use crate::netlink::{LOOPBACK, Netlink};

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

/// Creates a tap that lasts as long as its network namespace, and that `owner` may open.
pub fn create_tap(name: &str, owner: u32) -> io::Result<()> {
    let tun = std::fs::File::options().read(true).write(true).open("/dev/net/tun")?;
    // SAFETY: all-zero is a valid request with an empty name.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    let room = request.ifr_name.iter_mut().take(libc::IFNAMSIZ - 1);
    room.zip(name.bytes()).for_each(|(slot, byte)| *slot = byte as _);
    request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as i16;
    // SAFETY: the first call reads and writes one `ifreq`, and the others take plain numbers.
    unsafe {
        check(libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, &mut request))?;
        check(libc::ioctl(tun.as_raw_fd(), libc::TUNSETOWNER, libc::c_ulong::from(owner)))?;
        check(libc::ioctl(tun.as_raw_fd(), libc::TUNSETPERSIST, 1 as libc::c_ulong)).map(drop)
    }
}

/// Lets a socket answer from addresses that no interface has.
pub fn set_transparent(socket: BorrowedFd) -> io::Result<()> {
    let (fd, on) = (socket.as_raw_fd(), 1i32);
    // SAFETY: the kernel reads one `int`.
    check(unsafe {
        libc::setsockopt(fd, libc::SOL_IP, libc::IP_TRANSPARENT, (&raw const on).cast(), 4)
    })
    .map(drop)
}

pub fn loopback_up() -> io::Result<()> {
    Netlink::open()?.set_up(LOOPBACK, None)
}
