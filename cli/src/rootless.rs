//! What changes for a user who is not root.

use anyhow::{Result, bail, ensure};
use simmer_runtime::rootless;

use crate::config::{Config, Location};

pub const UNENFORCED: &str = "sandboxes' memory, CPU and disk space are not limited";
pub const REFUSED: &str =
    "firecracker, gvisor, users other than root, workspaces, storage, and templates but host";

/// Lets a command work on a data folder without root. Only before any thread has started.
pub fn enter(location: &Location) -> Result<()> {
    if crate::config::is_rootless() { rootless::enter(&location.load()?.data_dir) } else { Ok(()) }
}

/// Refuses the settings of `serve` that would have no effect, or that are unsafe without limits.
pub fn check(config: &Config) -> Result<()> {
    ensure!(
        config.listen.ip().is_loopback() || config.expose_without_limits,
        "without root, {UNENFORCED}: to listen beyond loopback, use sudo or say \
         --expose-without-limits"
    );
    ensure!(config.cgroup_parent.is_none(), "cgroup_parent needs root: remove it, or use sudo");
    let home = std::env::var_os("HOME").and_then(|home| std::fs::canonicalize(home).ok());
    ensure!(
        !home.is_some_and(|home| home.starts_with("/usr")),
        "HOME is below /usr, which sandboxes without root would see as its owner: move it"
    );
    ensure!(config.storage.is_none(), "storage needs root: remove it, or use sudo");
    for (name, template) in &config.templates {
        let is_root = |user: &String| ["root", "0"].contains(&user.as_str());
        let asked = [
            ("vcpu", template.vcpu.is_some()),
            ("memory_mib", template.memory_mib.is_some()),
            ("disk_mib", template.disk_mib.is_some()),
            ("user", !template.user.iter().all(is_root)),
        ];
        if let Some((key, _)) = asked.iter().find(|(_, is_set)| *is_set) {
            bail!("templates.{name}.{key} needs root: remove it, or use sudo");
        }
    }
    Ok(())
}
