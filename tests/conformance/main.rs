//! What Simmer promises, checked from outside and the same on every backend. Run it as root.
//!
//! | Variable | |
//! |---|---|
//! | `SIMMER_TEST_ROOTFS` | A Debian root with Python, NumPy, Node, sudo, procps, curl, tcc and a sudo user `user` |
//! | `SIMMER_TEST_JUDGE_ROOTFS` | A root with every shipped language's toolchain. Default: skip their test |
//! | `SIMMER_TEST_BACKEND` | `namespace` (default), `gvisor` or `firecracker` |
//! | `SIMMER_TEST_BIN` | The binary under test. Default: the one that Cargo built |
//! | `SIMMER_TEST_DIR` | A scratch folder |
//! | `SIMMER_TEST_SEED` | A folder that keeps the imported template between runs. Default: import afresh |
//! | `SIMMER_TEST_SOAK` | `SANDBOXES,KILLS` for the soak. Default: its short form |
//! | `SIMMER_TEST_OLDER_BIN` | An earlier release, for the upgrade test. Default: this binary with another agent |
//! | `SIMMER_TEST_POSTGRES` | The folder of PostgreSQL's programs, for the cluster's tests |
//! | `SIMMER_TEST_RANDOM_SEED` | Fixes the choices of the random tests. Default: 1 |
//! | `SIMMER_TEST_FULL` | `1` has the long tests do all their rounds under emulation too |
//! | `SIMMER_TEST_EMULATED` | `1` under emulation, which stretches every deadline |

#[macro_use(apply)]
extern crate macro_rules_attribute;

#[macro_use]
mod harness;

mod bad_input;
mod cli;
mod cluster;
mod commands;
mod customers;
mod dashboards;
mod desktop;
mod exec;
mod files;
mod firecracker_only;
mod gateway;
mod guards;
mod guest;
mod gvisor_only;
mod images;
mod interpreters;
mod isolation;
mod judge;
mod leaks;
mod lifecycle;
mod limits;
mod namespace_only;
mod network;
mod pool;
mod reuse;
mod rootless;
mod size;
mod soak;
mod streams;
mod templates;
mod traces;
mod upgrades;
mod volumes;
mod websocket;
mod zygote;

fn main() -> std::process::ExitCode {
    harness::runner::main()
}
