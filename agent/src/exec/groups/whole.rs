//! A sandbox for one call, which ends with its program and so needs no group within itself.
//!
//! All that runs in it is the program's, but for the agent and whatever the template's commands have
//! left running. Those are known by their sessions.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs::File;
use std::path::Path;

use rustix::process::Pid;
use simmer_sys::procfs::{Stat, pids};

pub struct Whole {
    pub cpu_counter: File,
    services: RefCell<BTreeSet<u64>>,
}

fn all() -> impl Iterator<Item = Pid> {
    pids(Path::new("/proc")).into_iter().filter_map(Pid::from_raw).filter(|pid| !pid.is_init())
}

fn stat(pid: Pid) -> Option<Stat> {
    Stat::read(Path::new("/proc"), pid.as_raw_pid())
}

impl Whole {
    pub fn new(cpu_counter: File) -> Self {
        Self { cpu_counter, services: RefCell::default() }
    }

    pub fn note_services(&self, is_spare: impl Fn(Pid) -> bool) {
        self.services.replace(
            all().filter(|pid| !is_spare(*pid)).filter_map(stat).map(|it| it.session()).collect(),
        );
    }

    pub fn members(&self) -> Vec<Pid> {
        let services = self.services.borrow();
        let is_service = |pid| stat(pid).is_some_and(|it| services.contains(&it.session()));
        all().filter(|pid| services.is_empty() || !is_service(*pid)).collect()
    }

    pub fn services_cpu_us(&self) -> u64 {
        let services = self.services.borrow();
        if services.is_empty() {
            return 0;
        }
        all()
            .filter_map(stat)
            .filter(|it| services.contains(&it.session()))
            .map(|it| it.cpu_us())
            .sum()
    }
}
