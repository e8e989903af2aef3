//! The files of the view, and what each says.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};

use super::usage::{Usage, field, uptime};

const CPU: &str = "sys/devices/system/cpu";
const PERIOD_US: u32 = 100_000;
const TICK_US: u64 = 10_000;

type Render = fn(&mut Usage) -> String;

const IN_PROC: [(&str, Render); 8] = [
    ("cpuinfo", cpuinfo),
    ("diskstats", |_| String::new()),
    ("loadavg", loadavg),
    ("meminfo", meminfo),
    ("stat", stat),
    ("swaps", |_| "Filename\t\t\t\tType\t\tSize\t\tUsed\t\tPriority\n".into()),
    ("uptime", |usage| format!("{:.2} {:.2}\n", uptime(), idle_us(usage) as f64 / 1e6)),
    ("vmstat", vmstat),
];
/// An empty folder, as where the kernel keeps no such figures.
const PRESSURE: &str = "pressure";

/// Both versions' names, since programs look for the one that `/proc/self/cgroup` suggests.
const IN_CGROUP: [(&str, Render); 13] = [
    ("cgroup.controllers", |_| "cpu memory\n".into()),
    ("cpu.max", |usage| format!("{} {PERIOD_US}\n", usage.cpus * PERIOD_US)),
    ("cpu.stat", cpu_stat),
    ("cpuset.cpus.effective", |usage| list(usage.cpus)),
    ("memory.current", |usage| format!("{}\n", usage.used_bytes())),
    ("memory.high", |_| "max\n".into()),
    ("memory.max", |usage| format!("{}\n", usage.total_bytes)),
    ("memory.stat", memory_stat),
    ("cpu/cpu.cfs_period_us", |_| format!("{PERIOD_US}\n")),
    ("cpu/cpu.cfs_quota_us", |usage| format!("{}\n", usage.cpus * PERIOD_US)),
    ("memory/memory.limit_in_bytes", |usage| format!("{}\n", usage.total_bytes)),
    ("memory/memory.stat", memory_stat),
    ("memory/memory.usage_in_bytes", |usage| format!("{}\n", usage.used_bytes())),
];

type Describe = fn(u32, u32) -> String;

const TOPOLOGY: [(&str, Describe); 7] = [
    ("core_cpus_list", |cpu, _| format!("{cpu}\n")),
    ("core_id", |cpu, _| format!("{cpu}\n")),
    ("core_siblings", |_, cpus| bitmap(0..cpus)),
    ("core_siblings_list", |_, cpus| list(cpus)),
    ("physical_package_id", |_, _| "0\n".into()),
    ("thread_siblings", |cpu, _| bitmap(cpu..cpu + 1)),
    ("thread_siblings_list", |cpu, _| format!("{cpu}\n")),
];

/// The tree has a folder for each CPU that a resize could bring, and shows those that the sandbox has.
pub fn is_shown(path: &Path, usage: &Usage) -> bool {
    let cpu = || path.to_str()?.strip_prefix(CPU)?.strip_prefix("/cpu")?.parse::<u32>().ok();
    cpu().is_none_or(|cpu| cpu < usage.cpus)
}

pub fn covered_in_proc() -> impl Iterator<Item = &'static str> {
    IN_PROC.into_iter().map(|(name, _)| name).chain([PRESSURE])
}

pub enum Node {
    Folder,
    /// It describes one CPU, given its number and how many there are.
    Topology(u32, Describe),
    Live(Render),
}

impl Node {
    pub fn text(&self, usage: &mut Usage) -> String {
        match self {
            Self::Folder => String::new(),
            Self::Topology(cpu, render) => render(*cpu, usage.cpus),
            Self::Live(render) => render(usage),
        }
    }
}

/// The nodes are sorted by path, so the root is first.
pub struct Tree(pub Vec<(PathBuf, Node)>);

impl Tree {
    pub fn new(cpus: u32) -> Self {
        let mut nodes = BTreeMap::new();
        let mut add = |path: String, node| {
            nodes.extend(Path::new(&path).ancestors().map(|it| (it.to_owned(), Node::Folder)));
            nodes.insert(PathBuf::from(path), node);
        };
        add(format!("proc/{PRESSURE}"), Node::Folder);
        for (folder, files) in [("proc", &IN_PROC[..]), ("sys/fs/cgroup", &IN_CGROUP)] {
            files
                .iter()
                .for_each(|(name, text)| add(format!("{folder}/{name}"), Node::Live(*text)));
        }
        for name in ["online", "present"] {
            add(format!("{CPU}/{name}"), Node::Live(|usage| list(usage.cpus)));
        }
        // Allocators index arrays of this size by `getcpu`, which gives the host's numbers.
        let possible =
            |_: &mut Usage| fs::read_to_string(format!("/{CPU}/possible")).unwrap_or_default();
        add(format!("{CPU}/possible"), Node::Live(possible));
        for cpu in 0..cpus {
            for (name, render) in TOPOLOGY {
                add(format!("{CPU}/cpu{cpu}/topology/{name}"), Node::Topology(cpu, render));
            }
        }
        Self(nodes.into_iter().collect())
    }

    pub fn write_to(&self, folder: &Path, usage: &mut Usage) -> io::Result<()> {
        self.0.iter().try_for_each(|(path, node)| match node {
            Node::Folder => fs::create_dir_all(folder.join(path)),
            file => fs::write(folder.join(path), file.text(usage)),
        })
    }
}

fn list(cpus: u32) -> String {
    if cpus == 1 { "0\n".into() } else { format!("0-{}\n", cpus - 1) }
}

/// Groups of 32 bits in hexadecimal, the highest first.
fn bitmap(cpus: std::ops::Range<u32>) -> String {
    let mut groups = vec![0u32; cpus.end.div_ceil(32) as usize];
    cpus.for_each(|cpu| groups[cpu as usize / 32] |= 1 << (cpu % 32));
    groups.iter().rev().map(|group| format!("{group:08x}")).collect::<Vec<_>>().join(",") + "\n"
}

/// The host's first CPU, once for each of the sandbox's.
fn cpuinfo(usage: &mut Usage) -> String {
    let lines = File::open("/proc/cpuinfo").into_iter().flat_map(|it| BufReader::new(it).lines());
    let model: Vec<_> = lines.map_while(|line| line.ok().filter(|it| !it.is_empty())).collect();
    let mut text = String::new();
    for cpu in 0..usage.cpus {
        for line in &model {
            let label = line.split(':').next().unwrap_or_default();
            text += &match label.trim_end() {
                "processor" | "core id" | "apicid" | "initial apicid" => {
                    format!("{label}: {cpu}\n")
                }
                "siblings" | "cpu cores" => format!("{label}: {}\n", usage.cpus),
                "physical id" => format!("{label}: 0\n"),
                _ => format!("{line}\n"),
            };
        }
        text.push('\n');
    }
    text
}

fn loadavg(usage: &mut Usage) -> String {
    let [one, five, fifteen] = usage.loads();
    format!("{one:.2} {five:.2} {fifteen:.2} 1/{} 0\n", usage.threads())
}

fn meminfo(usage: &mut Usage) -> String {
    let memory = usage.memory();
    let rows = [
        ("MemTotal:", usage.total_bytes),
        ("MemFree:", memory.free),
        ("MemAvailable:", memory.available),
        ("Buffers:", 0),
        ("Cached:", memory.cached),
        ("SwapCached:", 0),
        ("Active:", memory.anonymous + memory.active_file),
        ("Inactive:", memory.inactive_file),
        ("Active(file):", memory.active_file),
        ("Inactive(file):", memory.inactive_file),
        ("SwapTotal:", 0),
        ("SwapFree:", 0),
        ("AnonPages:", memory.anonymous),
        ("Shmem:", memory.shared),
        ("Slab:", 0),
        ("SReclaimable:", 0),
        ("HugePages_Free:", 0),
        ("Hugepagesize:", 2 << 20),
    ];
    rows.map(|(name, bytes)| format!("{name:<16}{:>8} kB\n", bytes >> 10)).concat()
}

fn vmstat(usage: &mut Usage) -> String {
    let none = ["pgpgin", "pgpgout", "pswpin", "pswpout", "pgfault", "pgmajfault"];
    format!("nr_free_pages {}\n{} 0\n", usage.memory().free >> 12, none.join(" 0\n"))
}

fn memory_stat(usage: &mut Usage) -> String {
    let memory = usage.memory();
    let rows = [
        ("anon", memory.anonymous),
        ("file", memory.cached),
        ("shmem", memory.shared),
        ("active_file", memory.active_file),
        ("inactive_file", memory.inactive_file),
    ];
    rows.map(|(name, bytes)| format!("{name} {bytes}\n")).concat()
}

fn cpu_stat(usage: &mut Usage) -> String {
    let [user, system] = usage.cpu();
    format!("usage_usec {}\nuser_usec {user}\nsystem_usec {system}\n", user + system)
}

fn idle_us(usage: &Usage) -> u64 {
    ((uptime() * 1e6) as u64 * u64::from(usage.cpus)).saturating_sub(usage.cpu().iter().sum())
}

/// The sandbox's CPU time, spread evenly over its CPUs.
fn stat(usage: &mut Usage) -> String {
    let ([user, system], idle) = (usage.cpu(), idle_us(usage));
    let row = |name: &str, share: u32| {
        let [user, system, idle] = [user, system, idle].map(|us| us / TICK_US / u64::from(share));
        format!("{name} {user} 0 {system} {idle} 0 0 0 0 0 0\n")
    };
    let each: String = (0..usage.cpus).map(|cpu| row(&format!("cpu{cpu}"), usage.cpus)).collect();
    let boot = field(&fs::read_to_string("/proc/stat").unwrap_or_default(), &["btime"]);
    let rest = "processes 0\nprocs_running 1\nprocs_blocked 0\nsoftirq 0";
    format!("{}{each}intr 0\nctxt 0\nbtime {boot}\n{rest}\n", row("cpu ", 1))
}
