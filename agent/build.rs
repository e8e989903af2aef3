//! Builds the library that a zygote's Python loads.

use std::env;
use std::process::Command;

fn main() {
    // `simmer_sys::epoll` says why.
    println!("cargo::rustc-link-arg-bins=-Wl,--wrap=epoll_ctl");
    println!("cargo::rerun-if-changed=../sys/zygote/src");
    let status = Command::new(env::var_os("RUSTC").expect("cargo sets RUSTC"))
        .args(["../sys/zygote/src/lib.rs", "--crate-name=zygote", "--crate-type=cdylib"])
        .args(["--edition=2024", "--cfg=shared_library", "-Copt-level=s", "-Cpanic=abort"])
        // It must load beside any C library, so it names none.
        .args(["-Clto", "-Cstrip=symbols", "-Clink-arg=-nostdlib", "--out-dir"])
        .arg(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"))
        .status()
        .expect("cannot run rustc");
    assert!(status.success(), "the zygote's library did not build");
}
