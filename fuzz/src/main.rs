//! The target for cargo-fuzz. `SIMMER_FUZZ` names the parser, and its seeds go to `SIMMER_FUZZ_CORPUS`.

#![no_main]

use std::sync::LazyLock;
use std::{env, fs};

use simmer_fuzz::{PARSERS, Parser};

static CHOSEN: LazyLock<&Parser> = LazyLock::new(|| {
    let name = env::var("SIMMER_FUZZ").unwrap_or_default();
    PARSERS.iter().find(|parser| parser.name == name).expect("SIMMER_FUZZ names no parser")
});

fn plant_seeds() {
    let Ok(corpus) = env::var("SIMMER_FUZZ_CORPUS") else { return };
    for (number, seed) in (CHOSEN.seeds)().iter().enumerate() {
        fs::write(format!("{corpus}/seed-{number}"), seed).expect("a corpus to write to");
    }
}

libfuzzer_sys::fuzz_target!(init: plant_seeds(), |input: &[u8]| {
    (CHOSEN.check)(input);
});
