//! The clock, randomness and names that clones of one snapshot must not share.

use std::ffi::OsStr;
use std::fs;
use std::time::Duration;

use rustix::time::{ClockId, Timespec, clock_settime};
use simmer_protocol::Renewal;

use crate::failure::{Explain, Result};
use crate::guest::Kernel;
use crate::mounts::{BOOT_ID, DEVICES, LINKS};
use crate::small_files::{read_config, write_config};

/// A larger `/etc/hosts` is left as it is.
pub const MAX_HOSTS: u64 = 1 << 20;

pub fn renew(renewal: &Renewal, kernel: Kernel) -> Result<()> {
    let Renewal { hostname, entropy, unix_ms, .. } = renewal;
    if kernel == Kernel::MicroVm {
        set_clock(*unix_ms).or_cannot("set the clock")?;
        simmer_sys::device::reseed(*entropy).or_cannot("reseed the kernel")?;
    }
    if kernel != Kernel::Shared {
        rustix::system::sethostname(hostname.as_bytes()).or_cannot("set the host name")?;
    }
    // These files are the user's to fill the disk around or to break, and that must not keep
    // the sandbox from waking.
    let _ = write_config(BOOT_ID, &format!("{}\n", renewal.boot_id));
    let is_small = fs::metadata("/etc/hosts").is_ok_and(|hosts| hosts.len() < MAX_HOSTS);
    let hosts = is_small.then(|| read_config("/etc/hosts"));
    for (path, text) in files(renewal, hosts.as_deref()) {
        let _ = replace(path, &text);
    }
    Ok(())
}

/// Whether a renewal would change no file, and `/dev` has only what a new sandbox's does.
pub fn is_untouched(renewal: &Renewal) -> bool {
    let is_ours = |name: &OsStr| {
        let (devices, links) = (DEVICES.map(|it| it.0), LINKS.map(|it| it.0));
        [&devices[..], &links, &["pts", "shm", ".boot_id", ".driver.cjs"]]
            .concat()
            .iter()
            .any(|ours| name == *ours)
    };
    let holds_only = |folder, test: &dyn Fn(&OsStr) -> bool| {
        fs::read_dir(folder)
            .is_ok_and(|mut all| all.all(|it| it.is_ok_and(|it| test(&it.file_name()))))
    };
    let mut names = files(renewal, Some(&read_config("/etc/hosts"))).into_iter();
    names.all(|(path, text)| read_config(path) == text)
        && holds_only("/dev", &is_ours)
        && holds_only("/dev/shm", &|_| false)
}

/// The files that hold a sandbox's names, given what its `/etc/hosts` says now.
pub fn files(renewal: &Renewal, hosts: Option<&str>) -> Vec<(&'static str, String)> {
    let Renewal { hostname, machine_id, .. } = renewal;
    let mut files = vec![
        ("/etc/machine-id", format!("{machine_id}\n")),
        ("/etc/hostname", format!("{hostname}\n")),
    ];
    files.extend(hosts.map(|hosts| ("/etc/hosts", with_own_name(hosts, hostname))));
    files
}

/// Writing to a file of the template would have the overlay copy it up, and flush the disk.
fn replace(path: &str, text: &str) -> std::io::Result<()> {
    if read_config(path) == text {
        return Ok(());
    }
    let draft = "/etc/.simmer-draft";
    write_config(draft, text).and_then(|()| fs::rename(draft, path))
}

fn with_own_name(hosts: &str, hostname: &str) -> String {
    // A power cut can leave a new file empty.
    let hosts = if hosts.is_empty() { simmer_protocol::HOSTS } else { hosts };
    let is_ours = |line: &&str| line.starts_with("127.0.1.1\t") && line.ends_with("# simmer");
    let others: String =
        hosts.lines().filter(|line| !is_ours(line)).flat_map(|line| [line, "\n"]).collect();
    format!("{others}127.0.1.1\t{hostname} # simmer\n")
}

/// Steps a microVM's clock if it has drifted from the host's.
pub fn follow_clock(host_ms: u64) {
    let own = simmer_protocol::unix_ms();
    // A request's time in transit only ever makes us look ahead, hence the wider margin there.
    if own + 200 < host_ms || own > host_ms + 5000 {
        let _ = set_clock(host_ms);
    }
}

fn set_clock(unix_ms: u64) -> std::io::Result<()> {
    let now = Timespec::try_from(Duration::from_millis(unix_ms)).map_err(std::io::Error::other)?;
    Ok(clock_settime(ClockId::Realtime, now)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_line_of_the_hosts_file_changes() {
        let once = with_own_name("127.0.0.1 localhost\n10.0.0.1 db", "first");
        let twice = with_own_name(&once, "second");
        assert_eq!(twice, "127.0.0.1 localhost\n10.0.0.1 db\n127.0.1.1\tsecond # simmer\n");
    }
}
