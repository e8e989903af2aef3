//! The lifecycle and its timers, on the fake backend and a paused clock.

mod any_order;
mod host;
mod timers;
