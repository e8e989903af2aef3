//! A slot's root file system, and emptying it between sandboxes.
//!
//! An overlay keeps every change in its upper folder, and the first one alters that folder's times.
//! So a root whose upper folders still have their times is as it was mounted, and serves again with
//! its paths already looked up. The same goes for the entries of its `/dev`. Any other is unmounted, and its disk is emptied.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt, chown};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::fs::StatVfsMountFlags;
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, unmount};
use rustix::time::{ClockId, clock_gettime};
use simmer_protocol::Renewal;
use simmer_protocol::launch::Resident;
use simmer_sys::mount::probe_journal;

use super::workdir::Workdir;
use crate::boot::view;
use crate::identity;
use crate::mounts::{self, Kind, Overlay};
use crate::small_files::read_config;

/// A layer above the template's, with the files that name a sandbox. The agent would otherwise
/// write them, and no root would ever be unchanged.
const NAMES: &str = "names";
/// It belongs to the host's root, so no sandbox can change it.
pub const BOOT_ID: &str = "boot_id";
/// A new disk is cheaper than removing more files than this, and their depth is then bounded too.
const MAX_LEFTOVERS: u64 = 900;

#[derive(Clone)]
pub struct Root {
    overlays: Vec<Overlay>,
    /// The template's `/etc/hosts`. `None` if the agent is left to write the names.
    hosts: Option<String>,
    /// The disk has this many free inodes when nothing is mounted on it.
    free_inodes: u64,
    mounted: State,
    workdir_path: String,
    workdir: Option<Workdir>,
    tty_group: u32,
    memory_mib: u32,
}

#[derive(Clone, Default, PartialEq)]
struct State {
    /// When each upper folder was last changed, and last read.
    times: Vec<[i64; 4]>,
    /// The free inodes of the disk, `/dev` and `/dev/shm`. A file that has no name shows only here.
    free_inodes: [u64; 3],
}

fn free_inodes() -> Result<u64> {
    Ok(rustix::fs::statvfs("disk")?.f_ffree)
}

impl Root {
    /// Mounts `overlays` at `root`, over the blank disk at `disk`.
    pub fn mount(overlays: Vec<Overlay>, slot: &Resident) -> Result<Self> {
        let mut root = Self {
            overlays,
            hosts: None,
            free_inodes: free_inodes()?,
            mounted: State::default(),
            workdir_path: slot.prestart.context.working_dir.clone(),
            tty_group: slot.sandbox.id_base + mounts::TTY_GROUP,
            memory_mib: slot.sandbox.memory_mib,
            workdir: None,
        };
        fs::write(BOOT_ID, "")?;
        chown(BOOT_ID, Some(0), Some(0))?;
        mounts::stack(&root.overlays, Kind::Volatile)?;
        let etc = fs::symlink_metadata("root/etc").ok().filter(|etc| etc.is_dir());
        // A link would be followed among the host's files.
        let is_plain = |hosts: fs::Metadata| hosts.is_file() && hosts.len() < identity::MAX_HOSTS;
        if let Some(etc) = etc
            && fs::symlink_metadata("root/etc/hosts").is_ok_and(is_plain)
        {
            root.hosts = Some(read_config("root/etc/hosts"));
            let own = format!("{NAMES}/etc");
            fs::create_dir_all(&own)?;
            chown(&own, Some(etc.uid()), Some(etc.gid()))?;
            fs::set_permissions(&own, etc.permissions())?;
            root.overlays[0].lowers.insert_str(0, &format!("{NAMES}:"));
        }
        root.remount()?;
        Ok(root)
    }

    /// Every sandbox's names have the same length, so the files change in place under the overlay.
    /// Returns whether it has written them.
    pub fn name(&self, renewal: &Renewal) -> Result<bool> {
        let boot_id = File::options().write(true).open(BOOT_ID)?;
        boot_id.write_all_at(format!("{}\n", renewal.boot_id).as_bytes(), 0)?;
        let Some(hosts) = &self.hosts else { return Ok(false) };
        for (path, text) in identity::files(renewal, Some(hosts)) {
            let path = format!("{NAMES}{path}");
            let file = File::options().write(true).create(true).truncate(false).open(path)?;
            file.write_all_at(text.as_bytes(), 0)?;
        }
        Ok(true)
    }

    /// Returns whether it is as new again. If not, it must be mounted anew.
    pub fn reset(&self) -> Result<bool> {
        probe_journal(File::open("disk")?.as_fd())?;
        let is_reset = |workdir: &Workdir| workdir.reset().is_ok_and(|is_reset| is_reset);
        let is_same = self.state().is_ok_and(|state| state == self.mounted);
        // A terminal that is in flight between two sockets can outlast its sandbox.
        let is_same = is_same && fs::read_dir("root/dev/pts")?.count() == 1;
        Ok(is_same && self.workdir.iter().all(is_reset))
    }

    fn state(&self) -> Result<State> {
        let in_memory = |path| rustix::fs::statvfs(path).map(|found| found.f_ffree);
        let free_inodes = [free_inodes()?, in_memory("root/dev")?, in_memory("root/dev/shm")?];
        let mut state = State { times: Vec::new(), free_inodes };
        let uppers = self.overlays.iter().map(|overlay| Path::new("disk").join(&overlay.name));
        let above_workdir = self.workdir.iter().flat_map(|it| it.upper.ancestors().skip(1));
        let between = above_workdir.take_while(|folder| *folder != Path::new("disk/root"));
        let nodes = mounts::DEVICES.map(|(name, ..)| name).into_iter();
        let in_dev =
            nodes.chain(mounts::LINKS.map(|(name, _)| name)).chain([".", "shm", "pts", "pts/ptmx"]);
        let in_dev = in_dev.map(|name| Path::new("root/dev").join(name));
        for folder in uppers.chain(between.map(Path::to_owned)).chain(in_dev) {
            let upper = fs::symlink_metadata(folder)?;
            state.times.push([
                upper.ctime(),
                upper.ctime_nsec(),
                upper.atime(),
                upper.atime_nsec(),
            ]);
        }
        Ok(state)
    }

    /// An overlay that finds no room for its own folder mounts all the same, but read-only.
    fn check_writable(&self) -> Result<()> {
        for Overlay { name, .. } in &self.overlays {
            let flags = rustix::fs::statvfs(mounts::overlay_target(name))?.f_flag;
            if flags.contains(StatVfsMountFlags::RDONLY) {
                return Err(io::Error::from(Errno::NOSPC)).context("cannot mount the root");
            }
        }
        Ok(())
    }

    /// Fails unless nothing is left of the sandbox that has just ended.
    pub fn remount(&mut self) -> Result<()> {
        ensure!(self.free_inodes <= free_inodes()? + MAX_LEFTOVERS, "too many files are left");
        unmount("root", UnmountFlags::DETACH)?;
        for Overlay { name, .. } in &self.overlays {
            for folder in [format!("disk/{name}"), format!("disk/{name}.work")] {
                fs::remove_dir_all(&folder)?;
                fs::create_dir(&folder)?;
            }
        }
        ensure!(free_inodes()? == self.free_inodes, "a file is still open");
        mounts::stack(&self.overlays, Kind::Volatile)?;
        self.check_writable()?;
        self.workdir = Workdir::copy_up(&self.workdir_path);
        if self.workdir.is_none() && fs::read_dir("disk/root")?.next().is_some() {
            // A change below what has been copied up would not show in the times.
            self.workdir_path.clear();
            return self.remount();
        }
        view::mount_sys()?;
        mounts::place_dev(mounts::dev_with_nodes()?)?;
        mounts::finish_dev(self.tty_group, self.memory_mib.into())?;
        self.mounted = self.state()?;
        // Before Linux 6.13, a change within the same clock tick would leave the times as they are.
        let tick = clock_gettime(ClockId::RealtimeCoarse);
        while clock_gettime(ClockId::RealtimeCoarse) == tick {
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }
}
