//! A cgroup per exec: the one kind of group that no descendant can leave by forking or `setsid`.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;

use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::Pid;

pub struct Cgroups {
    root: OwnedFd,
    next: Cell<u64>,
    existing: RefCell<Vec<u64>>,
}

impl Cgroups {
    pub fn new(root: OwnedFd) -> Self {
        Self { root, next: Cell::new(0), existing: RefCell::default() }
    }

    fn open(&self, path: &str, flags: OFlags) -> io::Result<File> {
        Ok(rustix::fs::openat(&self.root, path, flags | OFlags::CLOEXEC, Mode::empty())?.into())
    }

    /// The caller must fork into it before it yields, or `collect` may remove it.
    pub fn create(&self) -> io::Result<(u64, File)> {
        let number = self.next.replace(self.next.get() + 1);
        let name = number.to_string();
        // Execs that fail to start leave theirs behind.
        if number % 64 == 63 {
            self.collect();
        }
        rustix::fs::mkdirat(&self.root, &name, Mode::from(0o755))?;
        self.existing.borrow_mut().push(number);
        Ok((number, self.open(&name, OFlags::DIRECTORY)?))
    }

    pub fn kill(&self, number: u64) {
        // It fails only if the cgroup is gone, and then so are its processes.
        let _ = self
            .open(&format!("{number}/cgroup.kill"), OFlags::WRONLY)
            .and_then(|mut kill| kill.write_all(b"1"));
    }

    /// Removes the cgroups that have no process left.
    pub fn collect(&self) {
        self.existing.borrow_mut().retain(|number| {
            rustix::fs::unlinkat(&self.root, number.to_string(), AtFlags::REMOVEDIR)
                == Err(Errno::BUSY)
        });
    }

    pub fn members(&self, number: u64) -> Option<Vec<Pid>> {
        let file = self.open(&format!("{number}/cgroup.procs"), OFlags::RDONLY);
        let listed = file.and_then(io::read_to_string).ok()?;
        Some(listed.lines().filter_map(|line| Pid::from_raw(line.parse().ok()?)).collect())
    }

    pub fn others(&self, own: u64) -> Option<Vec<Pid>> {
        let (all, mut pids) = (self.existing.borrow(), Vec::new());
        for number in (all.len() <= 16).then_some(&*all)?.iter().filter(|it| **it != own) {
            pids.extend(self.members(*number)?);
        }
        Some(pids)
    }

    pub fn cpu_counter_of(&self, number: u64) -> io::Result<File> {
        self.open(&format!("{number}/cpu.stat"), OFlags::RDONLY)
    }

    pub fn cpu_counter(&self) -> io::Result<File> {
        self.open("cpu.stat", OFlags::RDONLY)
    }
}
