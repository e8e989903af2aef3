//! Builds the static agent that the binary embeds.

use std::env;
use std::path::PathBuf;
use std::process::Command;

const TARGET: &str = "x86_64-unknown-linux-gnu";

fn main() {
    for source in ["../agent", "../protocol", "../sys"] {
        println!("cargo::rerun-if-changed={source}");
    }
    // Cargo holds a lock on its own build folder. This one is shared by all profiles.
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let target_dir = out.ancestors().nth(4).unwrap_or(&out).join("embedded");
    let status = Command::new(env::var_os("CARGO").expect("cargo sets CARGO"))
        .args(["build", "--package", "simmer-agent", "--profile", "agent", "--target", TARGET])
        .arg("--target-dir")
        .arg(&target_dir)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cannot run cargo");
    assert!(status.success(), "the agent did not build");
    let built = target_dir.join(TARGET).join("agent/simmer-agent");
    std::fs::copy(built, out.join("simmer-agent")).expect("cannot copy the agent");
}
