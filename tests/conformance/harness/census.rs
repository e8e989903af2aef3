//! What one gateway holds on the host. Other tests run beside it, so nothing global is counted.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::{Gateway, host};

#[derive(Debug)]
pub struct Census {
    pub mounts: Vec<String>,
    pub loop_devices: Vec<String>,
    pub cgroups: Vec<PathBuf>,
    pub namespaces: BTreeSet<PathBuf>,
    pub descriptors: Vec<PathBuf>,
    pub processes: Vec<u32>,
    pub id_leases: Vec<PathBuf>,
    pub files: Vec<PathBuf>,
}

impl Census {
    pub fn of(gateway: &Gateway) -> Self {
        let (pid, data) = (gateway.pid(), gateway.data());
        let name = fs::read_to_string(data.join("cgroup-name")).expect("a cgroup-name file");
        let name = name.trim();
        let in_data = |text: &String| text.contains(data.to_str().unwrap());

        let processes = host::names(Path::new("/proc")).into_iter().flat_map(|name| name.parse());
        let processes: Vec<u32> = processes
            .filter(|&other| {
                host::status(other, "PPid") == Some(pid.to_string())
                    || other != pid && host::proc_file(other, "cgroup").contains(name)
            })
            .collect();
        let backing_file = |device: String| {
            fs::read_to_string(format!("/sys/block/{device}/loop/backing_file")).ok()
        };
        let devices = host::names(Path::new("/sys/block")).into_iter();
        let mut descriptors = links(format!("/proc/{pid}/fd"));
        // The database opens a bounded number of connections, as load calls for them.
        descriptors.retain(|target| target.parent() != Some(data));
        let mut id_leases = links("/run/simmer/ids");
        id_leases.retain(|target| target.starts_with(data));
        let mountinfo = host::proc_file(pid, "mountinfo");
        Self {
            mounts: mountinfo.lines().map(String::from).filter(in_data).collect(),
            loop_devices: devices.filter_map(backing_file).filter(in_data).collect(),
            cgroups: cgroups(pid, name),
            namespaces: processes.iter().flat_map(|pid| links(format!("/proc/{pid}/ns"))).collect(),
            descriptors,
            processes,
            id_leases,
            files: host::walk(data),
        }
    }

    pub fn counts(&self) -> [(&'static str, usize); 8] {
        [
            ("mounts", self.mounts.len()),
            ("loop devices", self.loop_devices.len()),
            ("cgroups", self.cgroups.len()),
            ("namespaces", self.namespaces.len()),
            ("descriptors", self.descriptors.len()),
            ("processes", self.processes.len()),
            ("id leases", self.id_leases.len()),
            ("files", self.files.len()),
        ]
    }
}

/// Where the links in a folder point.
fn links(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.flat_map(|entry| fs::read_link(entry.path())).collect()
}

/// The cgroups below the folder `name`: at the root in v2, under the gateway's own cgroup in v1.
fn cgroups(pid: u32, name: &str) -> Vec<PathBuf> {
    let own = host::proc_file(pid, "cgroup");
    let mut found = Vec::new();
    for mount in host::proc_file(pid, "mountinfo").lines() {
        let (place, kind) = mount.split_once(" - ").expect("a line of mountinfo");
        let [_, _, _, root, point, ..] = place.split(' ').collect::<Vec<_>>()[..] else { continue };
        let parent = match kind.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup2", ..] => Some(""),
            ["cgroup", _, options] => own.lines().find_map(|line| {
                let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
                let first = controllers.split(',').next()?;
                options.split(',').any(|option| option == first).then(|| path.strip_prefix(root))?
            }),
            _ => None,
        };
        if let Some(parent) = parent {
            let folder = Path::new(point).join(parent.trim_start_matches('/')).join(name);
            found.extend(host::walk(&folder).into_iter().filter(|path| path.is_dir()));
        }
    }
    found
}
