//! Lists and maps that are refused at their first item too many.
//!
//! An item of three bytes of JSON can take a hundred in memory, so a count that is checked afterwards
//! comes too late for a large body.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

pub struct List<T, const MOST: usize>(pub Vec<T>);

pub struct Map<T, const MOST: usize>(pub Vec<(String, T)>);

struct Reader<T>(PhantomData<T>);

fn gather<T, E: Error>(
    most: usize,
    next: impl FnMut() -> Option<Result<T, E>>,
) -> Result<Vec<T>, E> {
    let all: Vec<_> = std::iter::from_fn(next).take(most + 1).collect::<Result<_, E>>()?;
    if all.len() > most {
        Err(E::custom(format!("it has more than {most} entries")))
    } else {
        Ok(all)
    }
}

impl<'de, T: Deserialize<'de>, const MOST: usize> Visitor<'de> for Reader<List<T, MOST>> {
    type Value = List<T, MOST>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        gather(MOST, || items.next_element().transpose()).map(List)
    }
}

impl<'de, T: Deserialize<'de>, const MOST: usize> Visitor<'de> for Reader<Map<T, MOST>> {
    type Value = Map<T, MOST>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self::Value, A::Error> {
        gather(MOST, || entries.next_entry().transpose()).map(Map)
    }
}

impl<'de, T: Deserialize<'de>, const MOST: usize> Deserialize<'de> for List<T, MOST> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_seq(Reader::<Self>(PhantomData))
    }
}

impl<'de, T: Deserialize<'de>, const MOST: usize> Deserialize<'de> for Map<T, MOST> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(Reader::<Self>(PhantomData))
    }
}
