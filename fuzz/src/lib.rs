//! What must hold for any input to each parser that we wrote. cargo-fuzz searches for an input that
//! breaks it, and the test here tries the same damaged seeds on every run.

mod dockerfiles;
mod envelopes;
mod forms;
mod frames;
mod layers;
mod proxy;
mod tokens;

use bytes::Bytes;
use futures_util::{Stream, stream};

pub struct Parser {
    pub name: &'static str,
    /// Panics if a property fails. Returns whether the input was well formed.
    pub check: fn(&[u8]) -> bool,
    /// Well-formed inputs.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

macro_rules! parsers {
    ($($name:ident),*) => {
        &[$(Parser { name: stringify!($name), check: $name::check, seeds: $name::seeds }),*]
    };
}

pub const PARSERS: &[Parser] =
    parsers![dockerfiles, envelopes, forms, frames, layers, proxy, tokens];

/// Sizes of the pieces in which an input arrives: the smallest, an odd one, and all at once.
const PIECES: [usize; 3] = [1, 7, usize::MAX];

fn in_pieces<E>(input: &[u8], size: usize) -> impl Stream<Item = Result<Bytes, E>> + use<E> {
    let pieces: Vec<_> = input.chunks(size).map(Bytes::copy_from_slice).collect();
    stream::iter(pieces.into_iter().map(Ok))
}

/// Requires that how the input is split makes no difference to what is read.
fn however_split<T: PartialEq + std::fmt::Debug>(read: impl Fn(usize) -> T) -> T {
    let [bytewise, odd, whole] = PIECES.map(read);
    assert_eq!([&bytewise, &odd], [&whole; 2]);
    whole
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::{Index, select};
    use proptest::test_runner::{Config, RngSeed, TestRunner};

    use super::*;

    /// Overwrites, inserts, cuts and repeats.
    fn damage(mut input: Vec<u8>, edits: Vec<(u8, Index, u8)>) -> Vec<u8> {
        for (kind, at, byte) in edits {
            let at = at.index(input.len() + 1);
            let end = input.len().min(at + usize::from(byte % 32));
            match kind {
                0 | 1 if at < input.len() => input[at] = byte,
                2 => drop(input.drain(at..end)),
                3 => drop(input.splice(at..at, input[at..end].to_vec())),
                _ => input.insert(at, byte),
            }
        }
        input
    }

    #[test]
    fn every_property_holds_for_damaged_seeds() {
        for Parser { name, check, seeds } in PARSERS {
            assert!(seeds().iter().all(|seed| check(seed)), "a seed of {name} is refused");
            let edits = prop::collection::vec((0..5u8, any::<Index>(), any::<u8>()), 1..5);
            let inputs = (select(seeds()), edits).prop_map(|(seed, edits)| damage(seed, edits));
            let (rng_seed, failure_persistence) = (RngSeed::Fixed(1), None);
            let config = Config { cases: 500, rng_seed, failure_persistence, ..Config::default() };
            let outcome = TestRunner::new(config).run(&inputs, |input| {
                check(&input);
                Ok(())
            });
            outcome.unwrap_or_else(|failure| panic!("{name}: {failure}"));
        }
    }
}
