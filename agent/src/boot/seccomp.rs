//! The system calls that a sandbox may make.
//!
//! The filter tests ranges of numbers. The kernel compiles it, and runs it once for every
//! system call number, each time that a sandbox starts, so its length is start-up time. A
//! general compiler's test per call makes it about ten times as long.

use libc::*;

#[rustfmt::skip]
const ALLOWED: &[c_long] = &[
    SYS_accept, SYS_accept4, SYS_access, SYS_adjtimex, SYS_alarm, SYS_arch_prctl, SYS_bind,
    SYS_brk, SYS_capget, SYS_capset, SYS_chdir, SYS_chmod, SYS_chown, SYS_chroot,
    SYS_clock_adjtime, SYS_clock_getres, SYS_clock_gettime, SYS_clock_nanosleep, SYS_clone,
    SYS_clone3, SYS_close, SYS_close_range, SYS_connect, SYS_copy_file_range, SYS_creat,
    SYS_dup, SYS_dup2, SYS_dup3, SYS_epoll_create, SYS_epoll_create1, SYS_epoll_ctl,
    SYS_epoll_pwait, SYS_epoll_pwait2, SYS_epoll_wait, SYS_eventfd, SYS_eventfd2, SYS_execve,
    SYS_execveat, SYS_exit, SYS_exit_group, SYS_faccessat, SYS_faccessat2, SYS_fadvise64,
    SYS_fallocate, SYS_fchdir, SYS_fchmod, SYS_fchmodat, SYS_fchmodat2, SYS_fchown,
    SYS_fchownat, SYS_fcntl, SYS_fdatasync, SYS_fgetxattr, SYS_flistxattr, SYS_flock, SYS_fork,
    SYS_fremovexattr, SYS_fsetxattr, SYS_fstat, SYS_fstatfs, SYS_fsync, SYS_ftruncate,
    SYS_futex, SYS_futex_waitv, SYS_futimesat, SYS_get_mempolicy, SYS_get_robust_list,
    SYS_getcpu, SYS_getcwd, SYS_getdents, SYS_getdents64, SYS_getegid, SYS_geteuid, SYS_getgid,
    SYS_getgroups, SYS_getitimer, SYS_getpeername, SYS_getpgid, SYS_getpgrp, SYS_getpid,
    SYS_getppid, SYS_getpriority, SYS_getrandom, SYS_getresgid, SYS_getresuid, SYS_getrlimit,
    SYS_getrusage, SYS_getsid, SYS_getsockname, SYS_getsockopt, SYS_gettid, SYS_gettimeofday,
    SYS_getuid, SYS_getxattr, SYS_inotify_add_watch, SYS_inotify_init, SYS_inotify_init1,
    SYS_inotify_rm_watch, SYS_ioctl, SYS_ioprio_get, SYS_ioprio_set, SYS_kill, SYS_landlock_add_rule,
    SYS_landlock_create_ruleset, SYS_landlock_restrict_self, SYS_lchown, SYS_lgetxattr,
    SYS_link, SYS_linkat, SYS_listen, SYS_listxattr, SYS_llistxattr, SYS_lremovexattr,
    SYS_lseek, SYS_lsetxattr, SYS_lstat, SYS_madvise, SYS_membarrier, SYS_memfd_create,
    SYS_mincore, SYS_mkdir, SYS_mkdirat, SYS_mknod, SYS_mknodat, SYS_mlock, SYS_mlock2,
    SYS_mlockall, SYS_mmap, SYS_mprotect, SYS_mq_getsetattr, SYS_mq_notify, SYS_mq_open,
    SYS_mq_timedreceive, SYS_mq_timedsend, SYS_mq_unlink, SYS_mremap, SYS_msgctl, SYS_msgget,
    SYS_msgrcv, SYS_msgsnd, SYS_msync, SYS_munlock, SYS_munlockall, SYS_munmap, SYS_nanosleep,
    SYS_newfstatat, SYS_open, SYS_openat, SYS_openat2, SYS_pause, SYS_personality,
    SYS_pidfd_open, SYS_pidfd_send_signal, SYS_pipe, SYS_pipe2, SYS_pkey_alloc, SYS_pkey_free,
    SYS_pkey_mprotect, SYS_poll, SYS_ppoll, SYS_prctl, SYS_pread64, SYS_preadv, SYS_preadv2,
    SYS_prlimit64, SYS_process_vm_readv, SYS_process_vm_writev, SYS_pselect6, SYS_ptrace,
    SYS_pwrite64, SYS_pwritev, SYS_pwritev2, SYS_read, SYS_readahead, SYS_readlink,
    SYS_readlinkat, SYS_readv, SYS_recvfrom, SYS_recvmmsg, SYS_recvmsg, SYS_removexattr,
    SYS_rename, SYS_renameat, SYS_renameat2, SYS_restart_syscall, SYS_rmdir, SYS_rseq,
    SYS_rt_sigaction, SYS_rt_sigpending, SYS_rt_sigprocmask, SYS_rt_sigqueueinfo,
    SYS_rt_sigreturn, SYS_rt_sigsuspend, SYS_rt_sigtimedwait, SYS_rt_tgsigqueueinfo,
    SYS_sched_get_priority_max, SYS_sched_get_priority_min, SYS_sched_getaffinity,
    SYS_sched_getattr, SYS_sched_getparam, SYS_sched_getscheduler, SYS_sched_rr_get_interval,
    SYS_sched_setaffinity, SYS_sched_setattr, SYS_sched_setparam, SYS_sched_setscheduler,
    SYS_sched_yield, SYS_seccomp, SYS_select, SYS_semctl, SYS_semget, SYS_semop, SYS_semtimedop,
    SYS_sendfile, SYS_sendmmsg, SYS_sendmsg, SYS_sendto, SYS_set_robust_list,
    SYS_set_tid_address, SYS_setfsgid, SYS_setfsuid, SYS_setgid, SYS_setgroups, SYS_setitimer,
    SYS_setpgid, SYS_setpriority, SYS_setregid, SYS_setresgid, SYS_setresuid, SYS_setreuid,
    SYS_setrlimit, SYS_setsid, SYS_setsockopt, SYS_setuid, SYS_setxattr, SYS_shmat, SYS_shmctl,
    SYS_shmdt, SYS_shmget, SYS_shutdown, SYS_sigaltstack, SYS_signalfd, SYS_signalfd4,
    SYS_splice, SYS_stat, SYS_statfs, SYS_statx, SYS_symlink, SYS_symlinkat, SYS_sync,
    SYS_sync_file_range, SYS_syncfs, SYS_sysinfo, SYS_tee, SYS_tgkill, SYS_time,
    SYS_timer_create, SYS_timer_delete, SYS_timer_getoverrun, SYS_timer_gettime,
    SYS_timer_settime, SYS_timerfd_create, SYS_timerfd_gettime, SYS_timerfd_settime, SYS_times,
    SYS_tkill, SYS_truncate, SYS_umask, SYS_uname, SYS_unlink, SYS_unlinkat, SYS_utime,
    SYS_utimensat, SYS_utimes, SYS_vfork, SYS_wait4, SYS_waitid, SYS_write, SYS_writev,
];

/// A zygote's child joins its sandbox with `setns`, and cannot shed the filter that it is born with.
/// So every process in such a sandbox has that filter, and the kernel refuses the call instead, since
/// none has `CAP_SYS_ADMIN`.
#[derive(Clone, Copy, PartialEq)]
pub enum Setns {
    Denied,
    LeftToKernel,
}

/// Calls newer than this get `ENOSYS`, which makes C libraries fall back to older ones.
const NEWEST_KNOWN: c_long = SYS_fchmodat2;
const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;

// Offsets into `struct seccomp_data`. The arguments that we test are all `int`s.
const NUMBER: u32 = 0;
const ARCH: u32 = 4;
const FAMILY: u32 = 16;
const TYPE: u32 = 24;
const PROTOCOL: u32 = 32;
const LAST_TO_CLOSE: u32 = 24;
const SETRLIMIT_RESOURCE: u32 = 16;
const PRLIMIT_RESOURCE: u32 = 24;
/// A pointer, in two halves.
const PRLIMIT_NEW: [u32; 2] = [32, 36];

const ALLOW: sock_filter = statement(BPF_RET, SECCOMP_RET_ALLOW);

const fn statement(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

fn load(offset: u32) -> sock_filter {
    statement(BPF_LD | BPF_W | BPF_ABS, offset)
}

fn refuse(errno: c_int) -> sock_filter {
    statement(BPF_RET, SECCOMP_RET_ERRNO | errno as u32)
}

/// Skips `jt` instructions if the test holds, and `jf` if not.
fn jump(test: u32, value: impl Into<c_long>, jt: u8, jf: u8) -> sock_filter {
    sock_filter { code: (BPF_JMP | test) as u16, jt, jf, k: value.into() as u32 }
}

fn ranges(setns: Setns) -> Vec<(c_long, c_long)> {
    let mut numbers = ALLOWED.to_vec();
    if setns == Setns::LeftToKernel {
        numbers.push(SYS_setns);
    }
    numbers.sort_unstable();
    numbers.chunk_by(|a, b| a + 1 == *b).map(|run| (run[0], run[run.len() - 1])).collect()
}

/// Allows only common socket kinds: rare ones are where kernel bugs live, and vsock reaches the
/// host.
fn sockets() -> Vec<sock_filter> {
    let allow_if = |values: &[c_int]| -> Vec<_> {
        values.iter().flat_map(|value| [jump(BPF_JEQ, *value, 0, 1), ALLOW]).collect()
    };
    let netlink = [vec![load(PROTOCOL)], allow_if(&[NETLINK_ROUTE, NETLINK_SOCK_DIAG])].concat();
    let protocols = allow_if(&[0, IPPROTO_TCP, IPPROTO_UDP, IPPROTO_ICMP, IPPROTO_ICMPV6]);
    [
        vec![load(FAMILY)],
        allow_if(&[AF_UNIX]),
        vec![jump(BPF_JEQ, AF_NETLINK, 0, netlink.len() as u8 + 1)],
        netlink,
        vec![refuse(EPROTONOSUPPORT)],
        vec![jump(BPF_JEQ, AF_INET, 2, 0), jump(BPF_JEQ, AF_INET6, 1, 0), refuse(EAFNOSUPPORT)],
        // With protocol 0, the other types would choose SCTP or DCCP.
        vec![
            load(TYPE),
            statement(BPF_ALU | BPF_AND, 0xf),
            jump(BPF_JGT, SOCK_DGRAM, 0, 1),
            refuse(EPERM),
        ],
        vec![load(PROTOCOL)],
        protocols,
        vec![refuse(EPROTONOSUPPORT)],
    ]
    .concat()
}

/// The core limit must stay at 1: the kernel pipes a dump to the host's `core_pattern` at any
/// other, 0 included. Programs lower it to keep their secrets, so they are told that they have.
fn core_limit() -> Vec<sock_filter> {
    vec![
        jump(BPF_JEQ, SYS_setrlimit, 0, 2),
        load(SETRLIMIT_RESOURCE),
        jump(BPF_JEQ, RLIMIT_CORE, 8, 7),
        jump(BPF_JEQ, SYS_prlimit64, 0, 8),
        load(PRLIMIT_RESOURCE),
        jump(BPF_JEQ, RLIMIT_CORE, 0, 4),
        load(PRLIMIT_NEW[0]),
        jump(BPF_JEQ, 0, 0, 3),
        load(PRLIMIT_NEW[1]),
        jump(BPF_JEQ, 0, 0, 1),
        ALLOW,
        refuse(0),
    ]
}

pub fn filter(setns: Setns) -> Vec<sock_filter> {
    let sockets = sockets();
    let mut filter = vec![
        load(ARCH),
        jump(BPF_JEQ, AUDIT_ARCH_X86_64, 1, 0),
        refuse(ENOSYS),
        load(NUMBER),
        // This also covers the x32 calls, whose numbers have bit 30 set.
        jump(BPF_JGT, NEWEST_KNOWN, 0, 1),
        refuse(ENOSYS),
        jump(BPF_JEQ, SYS_socket, 1, 0),
        jump(BPF_JEQ, SYS_socketpair, 0, sockets.len() as u8),
    ];
    filter.extend(sockets);
    filter.extend(core_limit());
    filter.extend(search(&ranges(setns), 0));
    filter.extend([refuse(EPERM), ALLOW]);
    filter
}

/// A second filter, which hands `calls` to a listener. What the first refuses stays refused.
pub fn intercepting(calls: &[c_long]) -> Vec<sock_filter> {
    let notify = statement(BPF_RET, SECCOMP_RET_USER_NOTIF);
    let tests = calls.iter().flat_map(|call| [jump(BPF_JEQ, *call, 0, 1), notify]);
    [load(NUMBER)].into_iter().chain(tests).chain([ALLOW]).collect()
}

/// gVisor calls a range of descriptors that ends past `INT_MAX` invalid, and GLib then starts no
/// program. Told that there is no such call, it closes them one by one.
pub fn without_long_ranges() -> Vec<sock_filter> {
    vec![
        load(NUMBER),
        jump(BPF_JEQ, SYS_close_range, 0, 3),
        load(LAST_TO_CLOSE),
        jump(BPF_JGT, c_int::MAX, 0, 1),
        refuse(ENOSYS),
        ALLOW,
    ]
}

/// A binary search that leaves by the refusal, which is `after` instructions past its end, or by
/// the permission behind that.
fn search(ranges: &[(c_long, c_long)], after: u8) -> Vec<sock_filter> {
    let (below, [(first, last), above @ ..]) = ranges.split_at(ranges.len() / 2) else {
        return Vec::new();
    };
    let [low, high] = [below, above].map(|half| 2 * half.len() as u8);
    let refusal = low + high + after;
    let tests = vec![
        jump(BPF_JGT, *last, 1 + if high == 0 { refusal } else { low }, 0),
        jump(BPF_JGE, *first, refusal + 1, if low == 0 { refusal } else { 0 }),
    ];
    [tests, search(below, high + after), search(above, after)].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(arch: u32, number: c_long, [family, kind, protocol]: [c_int; 3]) -> u32 {
        let (filter, mut at, mut value) = (filter(Setns::Denied), 0, 0);
        loop {
            let sock_filter { code, jt, jf, k } = filter[at];
            at += 1;
            let holds = match u32::from(code) {
                BPF_RET => return k,
                code if code == BPF_JMP | BPF_JEQ => value == k,
                code if code == BPF_JMP | BPF_JGT => value > k,
                code if code == BPF_JMP | BPF_JGE => value >= k,
                code if code == BPF_ALU | BPF_AND => {
                    value &= k;
                    continue;
                }
                _ => {
                    value = match k {
                        TYPE => kind as u32,
                        NUMBER => number as u32,
                        ARCH => arch,
                        FAMILY => family as u32,
                        _ => protocol as u32,
                    };
                    continue;
                }
            };
            at += usize::from(if holds { jt } else { jf });
        }
    }

    #[test]
    fn exactly_the_listed_calls_pass() {
        for number in (0..600).chain([0x4000_0000]) {
            let passes = verdict(AUDIT_ARCH_X86_64, number, [AF_VSOCK, 0, 0]) == SECCOMP_RET_ALLOW;
            assert_eq!(passes, ALLOWED.contains(&number), "call {number}");
        }
    }

    #[test]
    fn other_architectures_are_refused() {
        assert_eq!(verdict(0x4000_0003, SYS_read, [0; 3]), refuse(ENOSYS).k);
    }

    #[test]
    fn only_common_sockets_pass() {
        for (socket, passes) in [
            ([AF_UNIX, SOCK_SEQPACKET, 0], true),
            ([AF_INET, SOCK_STREAM | SOCK_CLOEXEC, IPPROTO_TCP], true),
            ([AF_INET6, SOCK_DGRAM, 0], true),
            ([AF_NETLINK, SOCK_RAW, NETLINK_ROUTE], true),
            ([AF_NETLINK, SOCK_RAW, NETLINK_NETFILTER], false),
            ([AF_INET, SOCK_STREAM, IPPROTO_SCTP], false),
            ([AF_INET, SOCK_SEQPACKET, 0], false),
            ([AF_INET, SOCK_DGRAM, IPPROTO_ICMP], true),
            ([AF_INET, SOCK_RAW, IPPROTO_ICMP], false),
            ([AF_PACKET, SOCK_DGRAM, 0], false),
            ([AF_ALG, SOCK_SEQPACKET, 0], false),
        ] {
            let verdict = verdict(AUDIT_ARCH_X86_64, SYS_socket, socket);
            assert_eq!(verdict == SECCOMP_RET_ALLOW, passes, "{socket:?}");
        }
    }
}
