fn main() {
    // The migrations are embedded by a macro, which cannot tell cargo about a new one.
    println!("cargo::rerun-if-changed=migrations");
}
