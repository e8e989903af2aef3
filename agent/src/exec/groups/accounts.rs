//! Groups in gVisor, which has only the first kind of cgroup. Each exec gets a `cpuacct` one.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;

use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::process::Pid;

pub struct Accounts {
    root: OwnedFd,
    next: Cell<u64>,
    existing: RefCell<Vec<u64>>,
    /// The time of a cgroup that is removed also leaves its parent's count.
    removed_us: Cell<u64>,
}

impl Accounts {
    pub fn new(root: OwnedFd) -> Self {
        Self { root, next: Cell::new(0), existing: RefCell::default(), removed_us: Cell::new(0) }
    }

    fn open(&self, path: &str, flags: OFlags) -> io::Result<File> {
        Ok(rustix::fs::openat(&self.root, path, flags | OFlags::CLOEXEC, Mode::empty())?.into())
    }

    fn read(&self, path: &str) -> String {
        self.open(path, OFlags::RDONLY).and_then(io::read_to_string).unwrap_or_default()
    }

    /// The process must not have forked yet.
    pub fn add(&self, pid: Pid) -> io::Result<u64> {
        let number = self.next.replace(self.next.get() + 1);
        // Execs that fail to start leave theirs behind.
        if number % 64 == 63 {
            self.collect();
        }
        rustix::fs::mkdirat(&self.root, number.to_string(), Mode::from(0o755))?;
        self.existing.borrow_mut().push(number);
        let mut members = self.open(&format!("{number}/cgroup.procs"), OFlags::WRONLY)?;
        members.write_all(pid.to_string().as_bytes())?;
        Ok(number)
    }

    pub fn members(&self, number: u64) -> Vec<Pid> {
        let listed = self.read(&format!("{number}/cgroup.procs"));
        listed.lines().filter_map(|line| Pid::from_raw(line.parse().ok()?)).collect()
    }

    pub fn others(&self, own: u64) -> Option<Vec<Pid>> {
        let all = self.existing.borrow();
        let others = (all.len() <= 16).then_some(&*all)?.iter().filter(|it| **it != own);
        Some(others.flat_map(|number| self.members(*number)).collect())
    }

    /// Removes the cgroups that have no process left.
    pub fn collect(&self) {
        self.existing.borrow_mut().retain(|number| {
            let spent = self.cpu_us_of(*number);
            let is_gone = self.members(*number).is_empty()
                && rustix::fs::unlinkat(&self.root, number.to_string(), AtFlags::REMOVEDIR).is_ok();
            self.removed_us.set(self.removed_us.get() + if is_gone { spent } else { 0 });
            !is_gone
        });
    }

    pub fn cpu_us_of(&self, number: u64) -> u64 {
        self.usage_us(&format!("{number}/cpuacct.usage"))
    }

    pub fn cpu_us(&self) -> u64 {
        self.usage_us("cpuacct.usage") + self.removed_us.get()
    }

    fn usage_us(&self, path: &str) -> u64 {
        self.read(path).trim().parse().unwrap_or(0) / 1000
    }
}
