//! The system calls that tell a machine's size.
//!
//! A sandbox's CPU limit is a quota, which it may spend on any of the host's cores. Pinning it would
//! make these calls true without help, but would leave it queueing on one core while another idles.

use std::fs::File;
use std::os::unix::fs::FileExt;

use libc::{SYS_sched_getaffinity, SYS_sched_setaffinity, SYS_sysinfo, c_long};
use rustix::thread::{Pid, sched_getaffinity, sched_setaffinity};
use simmer_sys::seccomp::{Answer, Call, Listener};

use super::usage::{Usage, uptime};

pub const ANSWERED: [c_long; 3] = [SYS_sysinfo, SYS_sched_getaffinity, SYS_sched_setaffinity];

/// A call that cannot be answered goes to the kernel, which also finds the error in a wrong one.
pub fn answer_one(listener: &Listener, usage: &mut Usage) {
    let Ok(call) = listener.receive() else { return };
    let memory = File::options().read(true).write(true).open(format!("/proc/{}/mem", call.pid));
    let memory = memory.ok().filter(|_| listener.is_waiting(&call));
    let result = memory.and_then(|memory| match call.number {
        libc::SYS_sysinfo => {
            let info = sysinfo(usage.of_other(call.pid).as_mut().unwrap_or(usage));
            memory.write_all_at(&info, call.args[0]).ok().map(|()| 0)
        }
        libc::SYS_sched_getaffinity => get_affinity(&call, &memory, usage.cpus),
        _ => set_affinity(&call, &memory, usage.cpus),
    });
    listener.answer(call, result.map_or(Answer::Continue, Answer::Return));
}

/// The fields of `struct sysinfo`, each of which takes a word.
fn sysinfo(usage: &mut Usage) -> Vec<u8> {
    let [one, five, fifteen] = usage.loads().map(|load| (load * 65536.0) as u64);
    let (memory, unit) = (usage.memory(), 1);
    let ram = [usage.total_bytes, memory.free, memory.shared];
    let words =
        [&[uptime() as u64, one, five, fifteen], &ram[..], &[0; 3], &[usage.threads(), 0, 0, unit]];
    words.concat().into_iter().flat_map(u64::to_ne_bytes).collect()
}

/// A mask of the first `cpus` CPUs, in whole words.
fn mask(cpus: u32) -> Vec<u8> {
    let byte = |index: u32| ((1u16 << cpus.saturating_sub(8 * index).min(8)) - 1) as u8;
    (0..cpus.div_ceil(64) * 8).map(byte).collect()
}

/// Whether the caller has chosen only some of the sandbox's CPUs, which the kernel then knows best.
fn is_pinned(call: &Call, cpus: u32) -> bool {
    sched_getaffinity(Pid::from_raw(call.pid as i32)).is_ok_and(|chosen| chosen.count() < cpus)
}

fn get_affinity(call: &Call, memory: &File, cpus: u32) -> Option<i64> {
    let ([_, length, address, ..], mask) = (call.args, mask(cpus));
    if length % 8 != 0 || (length as u32 as usize) < mask.len() || is_pinned(call, cpus) {
        return None;
    }
    memory.write_all_at(&mask, address).ok().map(|()| mask.len() as i64)
}

/// Asking for all of the sandbox's CPUs must not pin every sandbox to the host's first ones.
fn set_affinity(call: &Call, memory: &File, cpus: u32) -> Option<i64> {
    let ([target, length, address, ..], mask) = (call.args, mask(cpus));
    let mut asked = vec![0; mask.len()];
    memory.read_exact_at(&mut asked[..mask.len().min(length as u32 as usize)], address).ok()?;
    if mask.iter().zip(asked).any(|(own, asked)| own & asked != *own) {
        return None;
    }
    if target as i32 == 0 && is_pinned(call, cpus) {
        sched_setaffinity(Pid::from_raw(call.pid as i32), &sched_getaffinity(None).ok()?).ok()?;
    }
    Some(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mask_has_one_bit_for_each_cpu_in_whole_words() {
        assert_eq!(mask(1), [1, 0, 0, 0, 0, 0, 0, 0]);
        assert_eq!(mask(10), [255, 3, 0, 0, 0, 0, 0, 0]);
        assert_eq!(mask(65), [[255; 8], [1, 0, 0, 0, 0, 0, 0, 0]].concat());
    }
}
