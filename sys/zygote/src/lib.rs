//! Forks the Python that has loaded it into one sandbox after another.
//!
//! In Python, each step would write to pages that the next fork must copy, and the process between
//! zygote and child would need an address space of its own. This depends on nothing but its Python,
//! so it loads whatever C library the template has. The agent's `exec/zygote.rs` gives the orders.

#![no_std]

mod calls;

use core::arch::asm;

use self::calls::*;

/// Where orders come, and in a child the channel to its agent.
const CHANNEL: usize = 3;

unsafe extern "C" {
    fn fork() -> i32;
    fn PyOS_BeforeFork();
    fn PyOS_AfterFork_Child();
}

#[cfg(shared_library)]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    exit()
}

/// What an order's descriptors are.
#[repr(C)]
struct Descriptors {
    /// The child's descriptors 0 to 4.
    streams: [u32; 5],
    cgroup: u32,
    pid_namespace: u32,
    /// The user namespace is first.
    namespaces: [u32; 6],
    /// The `tasks` files of cgroup v1, and 0 if there are none.
    tasks: [u32; 4],
}

#[repr(C)]
struct Order {
    may_rehearse: u32,
    /// Those that the sandbox's root has, low half first.
    capabilities: [u32; 2],
    uid: u32,
    gid: u32,
    group_count: u32,
    groups: [u32; 256],
}

/// Returns only in a child, which is then an ordinary process of its sandbox. The result says whether
/// that has time for a rehearsal.
///
/// # Safety
///
/// The caller holds the interpreter's lock, is its only thread, and has no descriptor above 3.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fork_into_sandboxes() -> u32 {
    // SAFETY: the caller holds the lock. Once is enough, since no Python runs here from now on.
    unsafe { PyOS_BeforeFork() };
    if call(PRCTL, [SET_DUMPABLE, 0]).and(write(CHANNEL, b"R")).is_none() {
        exit()
    }
    loop {
        // SAFETY: both consist of integers, for which any bytes will do.
        let Some((order, descriptors)) = (unsafe { receive::<Order, Descriptors>(CHANNEL) }) else {
            exit()
        };
        if call(SETNS, [descriptors.pid_namespace as usize, 0]).is_some()
            && fork_twice(descriptors.cgroup)
        {
            // On a failure the agent sees the channel close, and starts a new interpreter.
            join(&order, &descriptors).unwrap_or_else(|| exit());
            // SAFETY: this is the child of a fork that `PyOS_BeforeFork` prepared.
            unsafe { PyOS_AfterFork_Child() };
            await_adoption().and_then(|()| tell_pid()).unwrap_or_else(|| exit());
            return order.may_rehearse;
        }
        call(CLOSE_RANGE, [CHANNEL + 1, u32::MAX as usize]);
    }
}

/// Returns whether this is the grandchild. The child, which is born in the sandbox's cgroup and PID
/// namespace, leaves at once so that the agent adopts it.
fn fork_twice(cgroup: u32) -> bool {
    const VM_VFORK_INTO_CGROUP: u64 = 0x100 | 0x4000 | 1 << 33;
    let arguments = [VM_VFORK_INTO_CGROUP, 0, 0, 0, 0, 0, 0, 0, 0, 0, cgroup.into()];
    let result: isize;
    // SAFETY: our only thread sleeps while the child uses our memory. The child uses the stack only
    // below this frame, and never returns to it. The grandchild does, in a copy of its own.
    unsafe {
        asm!(
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "call rdx",
            "movsxd rax, eax",
            "test rax, rax",
            "jz 2f",
            "xor edi, edi",
            "mov eax, {exit}",
            "syscall",
            "2:",
            exit = const EXIT_GROUP,
            inout("rax") CLONE3 => result,
            in("rdi") &arguments,
            in("rsi") size_of_val(&arguments),
            in("rdx") fork as unsafe extern "C" fn() -> i32,
            clobber_abi("C"),
        );
    }
    // A child that was killed may have left the C library's locks held.
    if result > 0 && wait_for(result as usize) != Some(0) {
        exit()
    }
    result == 0
}

/// Does to this process what the agent does to its own children.
fn join(order: &Order, descriptors: &Descriptors) -> Option<()> {
    for tasks in descriptors.tasks.into_iter().filter(|number| *number != 0) {
        write(tasks as usize, b"0")?;
    }
    for namespace in descriptors.namespaces {
        call(SETNS, [namespace as usize, 0])?;
    }
    for (number, stream) in descriptors.streams.into_iter().enumerate() {
        call(DUP2, [stream as usize, number])?;
    }
    call(CLOSE_RANGE, [descriptors.streams.len(), u32::MAX as usize])?;
    call(SETSID, [])?;

    let [low, high] = order.capabilities;
    let kept = u64::from(high) << 32 | u64::from(low);
    for capability in (0..64).filter(|bit| kept >> bit & 1 == 0) {
        match call(PRCTL, [DROP_FROM_BOUNDING_SET, capability]) {
            Some(_) => {}
            // This is past the last one that this kernel knows.
            None if capability > 37 => break,
            None => return None,
        }
    }
    let (uid, gid) = (order.uid as usize, order.gid as usize);
    call(SETRESUID, [0, 0, 0])?;
    set_capabilities(low, high)?;
    for stream in (0..3).filter(|_| uid != 0) {
        call(FCHOWN, [stream, uid, u32::MAX as usize])?;
    }
    set_groups(order.groups.get(..order.group_count as usize)?)?;
    call(SETRESGID, [gid, gid, gid])?;
    call(SETRESUID, [uid, uid, uid])?;
    call(PRCTL, [SET_DUMPABLE, 1])?;
    let score = open_to_write(c"/proc/self/oom_score_adj")?;
    write(score, b"1000").and(call(CLOSE, [score])).map(drop)
}

fn await_adoption() -> Option<()> {
    let parent = call(GETPPID, [])?;
    if parent != 1
        && let Some(handle) = call(PIDFD_OPEN, [parent, 0])
    {
        wait_until_readable(handle);
        call(CLOSE, [handle]);
    }
    Some(())
}

/// Sends it in eight digits.
fn tell_pid() -> Option<()> {
    let (mut digits, mut rest) = ([b'0'; 8], call(GETPID, [])?);
    for digit in digits.iter_mut().rev() {
        (*digit, rest) = (b'0' + (rest % 10) as u8, rest / 10);
    }
    write(CHANNEL, &digits).map(drop)
}
