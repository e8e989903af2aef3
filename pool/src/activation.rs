//! How a sandbox came to be ready for a call.

use std::time::{Duration, Instant};

use simmer_runtime::spans;

/// Where a paused sandbox is kept.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Place {
    Memory,
    Disk,
    Storage,
}

impl Place {
    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Disk => "disk",
            Self::Storage => "storage",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Source {
    Warm,
    Cold,
    Resume,
    Active,
}

impl Source {
    pub fn name(self) -> &'static str {
        match self {
            Self::Warm => "warm",
            Self::Cold => "cold",
            Self::Resume => "resume",
            Self::Active => "active",
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Activation {
    pub source: Source,
    pub took: Duration,
    pub woken_from: Option<Place>,
    pub memory_preserved: Option<bool>,
    /// If the sandbox's host was lost, this is the time of the upload that it started from.
    pub recovered_from_ms: Option<u64>,
}

impl Activation {
    pub fn new(source: Source) -> Self {
        Self {
            source,
            took: Duration::ZERO,
            woken_from: None,
            memory_preserved: None,
            recovered_from_ms: None,
        }
    }

    /// Stops the clock that started when the request `arrived`.
    pub fn finish(self, template: &str, arrived: Instant) -> Self {
        let took = arrived.elapsed();
        record("simmer_activation_seconds", template, self.source, took);
        spans::activation(template, self.source.name(), took, self.woken_from.map(Place::name));
        Self { took, ..self }
    }
}

pub fn record(histogram: &'static str, template: &str, source: Source, took: Duration) {
    metrics::histogram!(histogram, "template" => template.to_owned(), "source" => source.name())
        .record(took);
}
