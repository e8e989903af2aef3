//! Templates built from OCI images.

#[path = "../../../snapshotter/tests/support/images.rs"]
mod oci;

mod cli;
mod contents;
mod dockerfiles;
mod failures;
mod registries;
mod roots;
mod start;
mod steps;
pub mod support;
mod system;
mod tags;
mod teams;
mod versions;
