//! A start-up snapshot for a Node that was built without one, as distributions' are.
//!
//! Node has threads, so it can have no zygote. Half of such a Node's start goes to running its own
//! libraries' set-up, and a snapshot skips that.

use std::fs::File;
use std::io::Write;
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::fs::{MemfdFlags, Mode, SealFlags};
use simmer_protocol::{Context, Program};

use crate::Machine;
use crate::agent::{Command, Event};

const MAX_BYTES: usize = 32 << 20;
/// Prints a snapshot that it has tried, or nothing if Node needs none.
const MAKE: &str = r#"
const [entry, blob] = ["/dev/shm/entry.js", "/dev/shm/blob"];
if (String(process.config.variables.node_use_node_snapshot) === "false" && !process.env.NODE_OPTIONS) {
  fs.writeFileSync(entry, "");
  child_process.execFileSync(process.execPath, ["--snapshot-blob", blob, "--build-snapshot", entry]);
  fs.writeFileSync(entry, "import('os').then(() => require('assert')(require.main === module))");
  const env = { ...process.env, NODE_OPTIONS: `--snapshot-blob=${blob}` };
  child_process.execFileSync(process.execPath, [entry], { env });
  process.stdout.write(fs.readFileSync(blob));
}"#;

/// `machine` must be new, so that only the template's own code has a say in the result.
pub async fn make_snapshot(machine: &dyn Machine, context: Context) -> Result<Option<File>> {
    let command =
        Command::new(Program::Argv(["node", "-e", MAKE].map(String::from).into()), context);
    let command = Command { timeout: Some(Duration::from_secs(60)), ..command };
    let (mut running, mut snapshot) = (machine.agent().exec(command, None).await?, Vec::new());
    loop {
        match running.next().await? {
            Event::Stdout(data) => snapshot.extend_from_slice(&data),
            Event::Stderr(_) => {}
            Event::Exit(exit) if exit.code == 0 && !snapshot.is_empty() => break,
            Event::Exit(_) => return Ok(None),
        }
        ensure!(snapshot.len() <= MAX_BYTES, "it is too large");
    }
    // Sandboxes share this file, so none may change anything about it.
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let mut file = File::from(rustix::fs::memfd_create("node-snapshot", flags)?);
    file.write_all(&snapshot)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK)?;
    rustix::fs::fchmod(&file, Mode::from(0o444))?;
    Ok(Some(file))
}
