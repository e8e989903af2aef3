//! `simmer doctor`

use std::fs;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use simmer_protocol::launch::MAX_TERMINALS;
use simmer_runtime::Choice;

use crate::config::{Config, Location};
use crate::{backends, rootless, trial};

fn report(subject: &str, finding: Result<String>) -> bool {
    match &finding {
        Ok(detail) => println!("ok    {subject}: {detail}"),
        Err(error) => println!("no    {subject}: {error:#}"),
    }
    finding.is_ok()
}

/// `entered` is how taking a user namespace went, for a user who is not root.
pub async fn run(location: &Location, entered: Result<()>) -> Result<ExitCode> {
    let (config, is_root) = (location.load()?, !crate::config::is_rootless());
    let privileges = if is_root { "root" } else { "not root, but user namespaces are allowed" };
    let mut basics = report("privileges", entered.map(|()| privileges.into()));
    basics &= report("kernel", kernel());
    if is_root {
        basics &= report("cgroups", cgroups());
        basics &= report("e2fsprogs", e2fsprogs());
    }
    let namespace = basics && namespace(&config).await;
    let gvisor = basics && report("gvisor backend", gvisor(&config).await);
    let firecracker = report("firecracker backend", firecracker(&config)) && basics;

    println!();
    match (firecracker, namespace) {
        (true, _) => println!(
            "`--backend auto` picks firecracker. It needs a template: see `simmer template build`."
        ),
        (false, _) if gvisor => println!(
            "`--backend auto` picks gvisor for a new data folder. `simmer convert` moves a namespace one over."
        ),
        (false, true) => {
            println!("`--backend auto` picks namespace, whose sandboxes share this host's kernel.")
        }
        (false, false) => {
            println!("No backend works here until the lines marked \"no\" are fixed.")
        }
    }
    if namespace && !is_root {
        println!("Without root, {}.", rootless::UNENFORCED);
        println!("These need root: {}.", rootless::REFUSED);
    }
    if namespace && is_root && !has_swap() {
        println!(
            "This host has no swap, so a paused namespace sandbox keeps its programs' memory. Add swap,\n\
             restart the sandboxes that hold most, or set memory.end_paused."
        );
    }
    if let Some(count) = sandboxes_that_take_all_terminals().filter(|it| namespace && *it < 10_000)
    {
        println!(
            "{count} namespace sandboxes together can take all of this host's terminals.\n\
             Run `sysctl kernel.pty.max=1048576`."
        );
    }
    if namespace && is_root && fs::File::open("/dev/fuse").is_err() {
        println!(
            "This host has no FUSE, so `free` and `top` in a namespace sandbox show its size but not its use.\n\
             Run `modprobe fuse`."
        );
    }
    if namespace {
        println!(
            "The `host` template is for getting started: it changes when this host is upgraded, and its\n\
             sandboxes cannot move to another host. Give lasting tenants a built template."
        );
    }
    Ok(if firecracker || gvisor || namespace { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn has_swap() -> bool {
    rustix::system::sysinfo().totalswap > 0
}

fn sandboxes_that_take_all_terminals() -> Option<u32> {
    let read = |name| -> Option<u32> {
        fs::read_to_string(format!("/proc/sys/kernel/pty/{name}")).ok()?.trim().parse().ok()
    };
    Some(read("max")?.saturating_sub(read("reserve")?) / MAX_TERMINALS)
}

fn kernel() -> Result<String> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let version: Vec<u32> = release.split(['.', '-']).map_while(|part| part.parse().ok()).collect();
    ensure!(version >= vec![5, 19], "Linux {release} is too old: install 5.19 or later");
    Ok(format!("Linux {release}"))
}

fn cgroups() -> Result<String> {
    let fix = "boot with systemd.unified_cgroup_hierarchy=1, and without cgroup_disable";
    simmer_runtime::check_cgroups().map(Into::into).context(fix)
}

fn e2fsprogs() -> Result<String> {
    let found = ["/usr/sbin/mkfs.ext4", "/sbin/mkfs.ext4"]
        .into_iter()
        .find(|path| Path::new(path).exists());
    found.map(Into::into).context("mkfs.ext4 is missing: run `apt-get install e2fsprogs`")
}

fn firecracker(config: &Config) -> Result<String> {
    let tools = backends::firecracker_tools(config)?;
    let caveats: String = tools.caveats().map(|caveat| format!("; {caveat}")).collect();
    Ok(format!("version {}, guest kernel {:?}{caveats}", tools.version, tools.kernel))
}

async fn gvisor(config: &Config) -> Result<String> {
    let version = backends::working_gvisor(config).await?.version;
    Ok(format!("runsc {version} restored a sandbox, which ran a command"))
}

async fn namespace(config: &Config) -> bool {
    let (started, network) = match trial::run(config, Choice::Namespace).await {
        Ok(network) => (Ok("a sandbox started and ran a command".into()), Some(network)),
        Err(error) => (Err(error), None),
    };
    let works = report("namespace backend", started);
    if let Some(network) = network {
        report("network", network.map(|()| "a sandbox's connections can reach the proxy".into()));
    }
    works
}
