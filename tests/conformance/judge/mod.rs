//! Limits and usage, languages and builds, judging, and jobs.

mod builds;
mod cases;
mod cli;
mod jobs;
mod languages;
mod meter;
mod support;
mod verdicts;
