//! Creating and confining processes.

use std::ffi::{CStr, CString, c_char};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitStatus;

use rustix::process::{Pid, WaitOptions};
use rustix::thread::UnshareFlags;

use crate::check;

unsafe extern "C" {
    /// Non-zero until the process first creates a thread (glibc 2.32 and later).
    static mut __libc_single_threaded: c_char;
}

const CLONE_INTO_CGROUP: u64 = 1 << 33;
const NS_GET_PARENT: libc::Ioctl = 0xb702;

pub struct Fork<'a> {
    pub namespaces: UnshareFlags,
    /// Makes the new process a child of the caller's parent.
    pub sibling: bool,
    /// Being born in a cgroup avoids the RCU grace period that moving there waits for.
    pub cgroup: Option<BorrowedFd<'a>>,
    /// The child's descriptors 0, 1, 2 and so on. It gets no others.
    pub descriptors: &'a [BorrowedFd<'a>],
}

fn check_one_thread() -> io::Result<()> {
    // SAFETY: glibc writes this byte only from the thread that creates the first other thread.
    match unsafe { __libc_single_threaded } {
        0 => Err(io::Error::other("cannot fork a process that has threads")),
        _ => Ok(()),
    }
}

/// Runs `main` in a new process, which exits with its result.
///
/// `main` gets the descriptors from 3 up. It is a plain function, so that it cannot capture
/// one of those that the child has closed; `argument` must hold none either.
pub fn fork<T>(options: Fork, main: fn(Vec<OwnedFd>, &T) -> i32, argument: &T) -> io::Result<Pid> {
    check_one_thread()?;
    // SAFETY: all-zero is the documented default of every field.
    let mut args: libc::clone_args = unsafe { std::mem::zeroed() };
    let namespaces = options.namespaces - UnshareFlags::FS - UnshareFlags::FILES;
    args.flags = u64::from(namespaces.bits());
    if let Some(cgroup) = options.cgroup {
        args.flags |= CLONE_INTO_CGROUP;
        args.cgroup = cgroup.as_raw_fd() as u64;
    }
    match options.sibling {
        true => args.flags |= libc::CLONE_PARENT as u64,
        false => args.exit_signal = libc::SIGCHLD as u64,
    }
    // SAFETY: without CLONE_VM this is a fork, and with one thread no lock is held across it.
    let pid = check(unsafe { libc::syscall(libc::SYS_clone3, &args, size_of_val(&args)) })?;
    if let Some(pid) = Pid::from_raw(pid as i32) {
        return Ok(pid);
    }
    let code = catch_unwind(AssertUnwindSafe(|| match renumber(options.descriptors) {
        Ok(extra) => main(extra, argument),
        Err(_) => 126,
    }));
    // SAFETY: leaves without running the destructors of the parent's values.
    unsafe { libc::_exit(code.unwrap_or(126)) }
}

/// Runs `work` in a process that is born in `cgroup`, and waits for it. That shares this one's memory
/// and descriptors, so nothing is copied, but its ids and namespaces are its own to change.
///
/// If it is killed, this process exits, since its memory may be left in any state.
pub fn run_apart<T>(cgroup: BorrowedFd, work: impl FnOnce() -> T) -> io::Result<T> {
    let (mut work, mut result) = (Some(work), None);
    let flags = libc::CLONE_FILES as u64 | CLONE_INTO_CGROUP;
    let pid = vfork(flags, cgroup.as_raw_fd(), &mut || result = work.take().map(|work| work()))?;
    match (rustix::process::waitpid(Some(pid), WaitOptions::empty()), result) {
        (Ok(Some((_, status))), Some(result)) if status.exit_status() == Some(0) => Ok(result),
        // SAFETY: leaves without touching the heap.
        _ => unsafe { libc::_exit(1) },
    }
}

/// This is like [`fork`], but copies no memory: this process sleeps until `exec` has replaced the
/// child, or has returned why not. Until then, whoever could stop or kill the child would harm this
/// process too.
pub fn spawn<T, E>(
    descriptors: &[BorrowedFd],
    exec: fn(Vec<OwnedFd>, &T) -> E,
    argument: &T,
) -> io::Result<Result<Pid, E>> {
    let mut failure = None;
    let mut run = || failure = Some(renumber(descriptors).map(|extra| exec(extra, argument)));
    let pid = vfork(0, 0, &mut run)?;
    Ok(failure.transpose()?.map_or(Ok(pid), Err))
}

/// Returns once the child has left `run`, or this process's memory.
fn vfork(flags: u64, cgroup: i32, mut run: &mut dyn FnMut()) -> io::Result<Pid> {
    extern "C" fn enter(run: &mut &mut dyn FnMut()) -> ! {
        run();
        // SAFETY: leaves without running the destructors of the parent's values.
        unsafe { libc::_exit(0) }
    }

    check_one_thread()?;
    // SAFETY: all-zero is the documented default of every field.
    let mut args: libc::clone_args = unsafe { std::mem::zeroed() };
    args.flags = (libc::CLONE_VM | libc::CLONE_VFORK) as u64 | flags;
    (args.cgroup, args.exit_signal) = (cgroup as u64, libc::SIGCHLD as u64);
    let pid: i64;
    // SAFETY: our only thread sleeps while the child uses our memory, so this is a call like any
    // other. The child uses the stack only below this frame, and never returns to it.
    unsafe {
        std::arch::asm!(
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "mov rdi, rdx",
            "call {enter}",
            "2:",
            enter = sym enter,
            inout("rax") libc::SYS_clone3 => pid,
            in("rdi") &args,
            in("rsi") size_of_val(&args),
            in("rdx") &mut run,
            clobber_abi("C"),
        );
    }
    Pid::from_raw(pid.max(0) as i32).ok_or_else(|| io::Error::from_raw_os_error(-pid as i32))
}

/// This is only for a forked child that never returns to the owners of its descriptors.
fn renumber(descriptors: &[BorrowedFd]) -> io::Result<Vec<OwnedFd>> {
    let count = descriptors.len() as i32;
    // A source that has the number of a target is moved out of the way first.
    let moved = descriptors.iter().map(AsRawFd::as_raw_fd).map(|source| match source < count {
        // SAFETY: duplicates a descriptor that is borrowed, hence open.
        true => check(unsafe { libc::fcntl(source, libc::F_DUPFD, count) }),
        false => Ok(source),
    });
    let moved = moved.collect::<io::Result<Vec<_>>>()?;
    for (target, source) in (0..).zip(moved) {
        let flags = if target > 2 { libc::O_CLOEXEC } else { 0 };
        // SAFETY: whatever owned `target` is never used or dropped again in this process.
        check(unsafe { libc::dup3(source, target, flags) })?;
    }
    // SAFETY: as above, for every higher number. gVisor refuses one that looks negative.
    check(unsafe { libc::syscall(libc::SYS_close_range, count, i32::MAX, 0) })?;
    // SAFETY: each was just created by `dup3`, and nothing else holds it.
    Ok((3..count).map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }).collect())
}

/// Replaces this process, with every signal unblocked and at its default. Returns on failure.
pub fn execve(path: &CStr, argv: &[CString], env: &[CString]) -> io::Error {
    let pointers = |strings: &[CString]| -> Vec<*const c_char> {
        strings.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect()
    };
    let (argv, env) = (pointers(argv), pointers(env));
    // SAFETY: the arrays are null-terminated, and their strings outlive the call.
    unsafe { libc::execve(path.as_ptr(), argv.as_ptr(), env.as_ptr()) };
    io::Error::last_os_error()
}

/// How a child has ended.
pub struct Reaped {
    pub pid: i32,
    pub status: ExitStatus,
    /// These two cover the children that it has waited for.
    pub cpu_us: u64,
    pub peak_memory_kib: u64,
}

/// Reaps a child that has ended, if there is one. It also reports the stop of a traced child.
pub fn reap() -> Option<Reaped> {
    // SAFETY: it consists of integers, for which zero will do.
    let (mut status, mut usage) = (0, unsafe { std::mem::zeroed::<libc::rusage>() });
    // SAFETY: both pointers are to values of the right type, which outlive the call.
    let pid = unsafe { libc::wait4(-1, &mut status, libc::WNOHANG, &mut usage) };
    let micros = |time: libc::timeval| (time.tv_sec * 1_000_000 + time.tv_usec) as u64;
    (pid > 0).then(|| Reaped {
        pid,
        status: ExitStatus::from_raw(status),
        cpu_us: micros(usage.ru_utime) + micros(usage.ru_stime),
        peak_memory_kib: usage.ru_maxrss as u64,
    })
}

/// Kills every other process in the PID namespace. It does nothing unless the caller is PID 1.
pub fn kill_all_others() {
    if rustix::process::getpid().is_init() {
        // SAFETY: takes no pointer.
        unsafe { libc::kill(-1, libc::SIGKILL) };
    }
}

/// Undoes ignored and blocked signals, which would otherwise survive `execve`.
pub fn reset_signals() {
    // SAFETY: restoring default actions and emptying the mask touch no memory of ours.
    unsafe {
        for signal in 1..32 {
            libc::signal(signal, libc::SIG_DFL);
        }
        let mut none = std::mem::zeroed();
        libc::sigemptyset(&mut none);
        libc::sigprocmask(libc::SIG_SETMASK, &none, std::ptr::null_mut());
    }
}

/// Gives the calling thread namespaces, or a root and working directory, of its own.
pub fn unshare(flags: UnshareFlags) -> io::Result<()> {
    // SAFETY: only splitting the descriptor table can invalidate other threads' values.
    Ok(unsafe { rustix::thread::unshare_unsafe(flags - UnshareFlags::FILES) }?)
}

/// The user namespace in which `namespace` was made.
pub fn parent_namespace(namespace: BorrowedFd) -> io::Result<OwnedFd> {
    // SAFETY: the request takes no argument.
    let parent = check(unsafe { libc::ioctl(namespace.as_raw_fd(), NS_GET_PARENT) })?;
    // SAFETY: the kernel just returned this descriptor, and nothing else holds it.
    Ok(unsafe { OwnedFd::from_raw_fd(parent) })
}

/// Returns freed heap memory to the kernel.
pub fn trim_heap() {
    // SAFETY: takes no pointer, and touches only memory that the allocator holds as free.
    unsafe { libc::malloc_trim(0) };
}
