//! The programs that are timed, and the ways in which a gateway can be set up for them.

use crate::program::{Language, Program};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, clap::ValueEnum)]
pub enum Workload {
    Echo,
    Python,
    Numpy,
    Node,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Setup {
    /// Pool members hold a waiting interpreter.
    Prestarted,
    Pooled,
    Unpooled,
}

impl Workload {
    pub fn label(self) -> &'static str {
        match self {
            Self::Echo => "echo",
            Self::Python => "Python hello",
            Self::Numpy => "Python importing numpy",
            Self::Node => "Node hello",
        }
    }

    pub fn program(self, serial: u64) -> Program {
        match self {
            Self::Echo => Program::sum(Language::Sh, serial),
            Self::Python => Program::sum(Language::Python, serial),
            Self::Numpy => Program::sum(Language::Python, serial).after("import numpy"),
            Self::Node => Program::sum(Language::Javascript, serial),
        }
    }

    /// The command that runs a program, and the flag that goes before its code.
    pub fn command(self) -> (&'static str, &'static str) {
        match self {
            Self::Echo => ("sh", "-c"),
            Self::Python | Self::Numpy => ("python3", "-c"),
            Self::Node => ("node", "-e"),
        }
    }

    /// The interpreters to start ahead of requests, and the modules that they import.
    pub fn prestart(self) -> (&'static [&'static str], &'static [&'static str]) {
        match self {
            Self::Echo => (&[], &[]),
            Self::Python => (&["python"], &[]),
            Self::Numpy => (&["python"], &["numpy"]),
            Self::Node => (&["javascript"], &[]),
        }
    }

    /// The first is the one that the targets are about.
    pub fn setups(self) -> &'static [Setup] {
        match self {
            Self::Echo => &[Setup::Pooled, Setup::Unpooled],
            _ => &[Setup::Prestarted, Setup::Pooled, Setup::Unpooled],
        }
    }
}

impl Setup {
    pub fn label(self) -> &'static str {
        match self {
            Self::Prestarted => "Simmer, pre-started",
            Self::Pooled => "Simmer, pool",
            Self::Unpooled => "Simmer, no pool",
        }
    }
}
