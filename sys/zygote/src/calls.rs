//! System calls on x86-64, with no C library in between. A failure is `None`.

use core::arch::asm;
use core::ffi::CStr;
use core::mem::zeroed;

/// A call that takes only numbers, and touches no memory of ours.
pub struct Plain(usize);

pub const CLOSE: Plain = Plain(3);
pub const DUP2: Plain = Plain(33);
pub const GETPID: Plain = Plain(39);
pub const FCHOWN: Plain = Plain(93);
pub const GETPPID: Plain = Plain(110);
pub const SETSID: Plain = Plain(112);
pub const SETRESUID: Plain = Plain(117);
pub const SETRESGID: Plain = Plain(119);
/// This is used only with the two options below.
pub const PRCTL: Plain = Plain(157);
pub const SETNS: Plain = Plain(308);
pub const PIDFD_OPEN: Plain = Plain(434);
pub const CLOSE_RANGE: Plain = Plain(436);

pub const SET_DUMPABLE: usize = 4;
pub const DROP_FROM_BOUNDING_SET: usize = 24;

const WRITE: usize = 1;
const OPEN: usize = 2;
const POLL: usize = 7;
const RECVMSG: usize = 47;
const WAIT4: usize = 61;
const SETGROUPS: usize = 116;
const CAPSET: usize = 126;
pub const EXIT_GROUP: usize = 231;
pub const CLONE3: usize = 435;

/// The arguments that are pointers must be valid for what the call does with them.
unsafe fn syscall<const N: usize>(number: usize, arguments: [usize; N]) -> Option<usize> {
    let argument = |index: usize| arguments.get(index).copied().unwrap_or(0);
    let result: isize;
    // SAFETY: the kernel changes only these registers, and the memory that the caller vouches for.
    unsafe {
        asm!(
            "syscall",
            inout("rax") number => result,
            in("rdi") argument(0),
            in("rsi") argument(1),
            in("rdx") argument(2),
            in("r10") 0,
            in("r8") 0,
            lateout("rcx") _,
            lateout("r11") _,
            options(nostack),
        );
    }
    result.try_into().ok()
}

pub fn call<const N: usize>(Plain(number): Plain, arguments: [usize; N]) -> Option<usize> {
    // SAFETY: no argument is a pointer.
    unsafe { syscall(number, arguments) }
}

pub fn exit() -> ! {
    loop {
        call(Plain(EXIT_GROUP), [0]);
    }
}

pub fn write(descriptor: usize, bytes: &[u8]) -> Option<usize> {
    // SAFETY: the kernel reads the slice.
    unsafe { syscall(WRITE, [descriptor, bytes.as_ptr() as usize, bytes.len()]) }
}

pub fn open_to_write(path: &CStr) -> Option<usize> {
    // SAFETY: the kernel reads up to the terminator.
    unsafe { syscall(OPEN, [path.as_ptr() as usize, 1]) }
}

pub fn set_groups(groups: &[u32]) -> Option<usize> {
    // SAFETY: the kernel reads the slice.
    unsafe { syscall(SETGROUPS, [groups.len(), groups.as_ptr() as usize]) }
}

/// Sets them as effective and permitted. None stays inheritable, and so none ambient.
pub fn set_capabilities(low: u32, high: u32) -> Option<usize> {
    let (mut header, sets) = ([0x2008_0522_u32, 0], [low, low, 0, high, high, 0]);
    // SAFETY: these are the header and the two sets of that version.
    unsafe { syscall(CAPSET, [header.as_mut_ptr() as usize, sets.as_ptr() as usize]) }
}

pub fn wait_until_readable(descriptor: usize) {
    let mut entry = [descriptor as u32, 1];
    // SAFETY: the kernel reads and writes one `pollfd`, which this is the size of.
    unsafe { syscall(POLL, [entry.as_mut_ptr() as usize, 1, usize::MAX]) };
}

/// The status of a child of any kind.
pub fn wait_for(pid: usize) -> Option<u32> {
    let mut status = 0;
    // SAFETY: the kernel writes one integer.
    unsafe { syscall(WAIT4, [pid, &raw mut status as usize, 0x4000_0000]) }.map(|_| status)
}

/// A message and its descriptors, each filled up with zeros. `None` once the sender has gone.
///
/// Any bytes must be a valid `M`, and a valid `D`.
pub unsafe fn receive<M, D>(socket: usize) -> Option<(M, D)> {
    #[repr(C)]
    struct Control<D> {
        header: [u64; 2],
        descriptors: D,
    }
    // SAFETY: zeros are among any bytes.
    let (mut message, mut control) = unsafe { (zeroed::<M>(), zeroed::<Control<D>>()) };
    let mut part = [&raw mut message as usize, size_of::<M>()];
    let (part, space) = (part.as_mut_ptr() as usize, &raw mut control as usize);
    let mut header = [0, 0, part, 1, space, size_of::<Control<D>>(), 0];
    // SAFETY: this is a `msghdr` whose two buffers have the sizes that it gives.
    let length = unsafe { syscall(RECVMSG, [socket, header.as_mut_ptr() as usize]) }?;
    // The flags say if either did not fit.
    (length > 0 && header[6] as u32 == 0).then_some((message, control.descriptors))
}
