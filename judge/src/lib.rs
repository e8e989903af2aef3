//! Running submissions: languages, cached builds, test cases, and jobs that outlive the gateway.
//!
//! A [`Source`] is built into a [`Program`], which starts as a [`Process`] in a sandbox. Every build and
//! every case has a fresh sandbox, which [`Lender`] gives out in turns that are fair among teams.

mod builds;
mod cases;
mod collect;
mod compare;
mod intake;
pub mod jobs;
mod languages;
mod lender;
mod process;
mod program;
mod runner;
mod toolchains;
mod turns;

pub use crate::builds::{Build, Builds, Compile, Source};
pub use crate::cases::{Case, Checking, Judged, Judging, MAX_CASES, Verdict};
pub use crate::collect::collect;
pub use crate::compare::Compare;
pub use crate::intake::{Intake, Share};
pub use crate::languages::Language;
pub use crate::lender::{Caller, Lender};
pub use crate::process::{Output, Process};
pub use crate::program::{Invocation, Program, Stdin, check_limits};
pub use crate::runner::{Runner, Settings};
pub use crate::toolchains::Toolchains;
