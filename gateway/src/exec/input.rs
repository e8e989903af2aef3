//! What requests give a program: its input, its files and its limits.

use std::fmt;

use base64::prelude::*;
use bytes::Bytes;
use serde::de::value::MapAccessDeserializer;
use serde::de::{Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::json;
use simmer_protocol::Limits;
use simmer_runtime::agent::File;
use simmer_snapshotter::check_path;
use utoipa::openapi::{RefOr, Schema};
use utoipa::{PartialSchema, ToSchema};

use crate::bounded::Map;
use crate::error::{Result, require};
use crate::ops::resolve;

pub const MAX_FILES: usize = 256;
/// No pipe, file or comparison here is meant for more.
const MAX_OUTPUT: u64 = 256 << 20;

pub type Files = Map<Content, MAX_FILES>;

/// This is text, or `{base64}`. A file's may also be `{text}`, and add `mode`.
#[derive(Default)]
pub struct Content {
    bytes: Bytes,
    mode: Option<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Spelled {
    base64: Option<String>,
    text: Option<String>,
    mode: Option<u32>,
}

/// Tools wrap their base64 in lines, and some leave the padding off.
pub fn decode_base64(text: &str) -> std::result::Result<Bytes, base64::DecodeError> {
    let digits: Vec<u8> = text.bytes().filter(|byte| !byte.is_ascii_whitespace()).collect();
    let end = digits.iter().rposition(|byte| *byte != b'=').map_or(0, |last| last + 1);
    BASE64_STANDARD_NO_PAD.decode(&digits[..end]).map(Bytes::from)
}

impl<'de> Visitor<'de> for Content {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("text, or an object with base64")
    }

    fn visit_str<E: Error>(self, text: &str) -> std::result::Result<Self, E> {
        Ok(Self { bytes: Bytes::copy_from_slice(text.as_bytes()), mode: None })
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> std::result::Result<Self, A::Error> {
        let Spelled { base64, text, mode } =
            Spelled::deserialize(MapAccessDeserializer::new(entries))?;
        let bytes = match (base64, text) {
            _ if mode > Some(0o777) => {
                Err("mode must be at most 511, which is 777 in octal; 755 is 493".into())
            }
            (Some(digits), None) => {
                decode_base64(&digits).map_err(|error| format!("it is not base64: {error}"))
            }
            (None, Some(text)) => Ok(text.into()),
            _ => Err("give either base64 or text".into()),
        };
        Ok(Self { bytes: bytes.map_err(A::Error::custom)?, mode })
    }
}

impl<'de> Deserialize<'de> for Content {
    fn deserialize<D: Deserializer<'de>>(from: D) -> std::result::Result<Self, D::Error> {
        from.deserialize_any(Self::default())
    }
}

impl PartialSchema for Content {
    fn schema() -> RefOr<Schema> {
        let text = |meaning| json!({"type": ["string", "null"], "description": meaning});
        let meaning = "A file's permissions in decimal, up to 511. The default is 420, which is 644 in octal.";
        let mode = json!({"type": ["integer", "null"], "minimum": 0, "maximum": 0o777, "description": meaning});
        let fields = json!({"base64": text("Any bytes."), "text": text("Text, in place of `base64`."), "mode": mode});
        let object = json!({"type": "object", "properties": fields, "additionalProperties": false});
        serde_json::from_value(json!({"oneOf": [{"type": "string"}, object]}))
            .expect("it is a schema")
    }
}

impl ToSchema for Content {}

impl Content {
    pub fn bytes(&self) -> Bytes {
        self.bytes.clone()
    }
}

pub fn file(path: &str, content: Bytes, mode: Option<u32>) -> Result<File> {
    check_path("files: the path", &resolve("", path))?;
    Ok(File { path: path.into(), mode, content })
}

pub fn files(given: Option<&Files>) -> Result<Vec<File>> {
    given
        .iter()
        .flat_map(|all| &all.0)
        .map(|(path, content)| file(path, content.bytes(), content.mode))
        .collect()
}

/// Each is over all of the program's processes, and within the sandbox's own limits.
#[derive(Clone, Copy, Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Limits)]
pub struct LimitsRequest {
    /// Seconds of CPU, up to 86,400.
    cpu_time_s: Option<f64>,
    /// Memory, from 1 MiB.
    memory_mib: Option<u32>,
    /// Processes and threads at once, from 1.
    processes: Option<u32>,
    /// The output of both streams together, up to 256 MiB. The rest is dropped.
    output_bytes: Option<u64>,
    /// The size of each file that it writes.
    file_bytes: Option<u64>,
}

impl LimitsRequest {
    pub fn checked(given: Option<Self>) -> Result<Limits> {
        let Self { cpu_time_s, memory_mib, processes, output_bytes, file_bytes } =
            given.unwrap_or_default();
        require(
            cpu_time_s.is_none_or(|it| it > 0.0 && it <= 86_400.0),
            "limits.cpu_time_s must be above 0 and at most 86400",
        )?;
        require(memory_mib != Some(0), "limits.memory_mib must be above 0")?;
        require(processes != Some(0), "limits.processes must be above 0")?;
        require(output_bytes <= Some(MAX_OUTPUT), "limits.output_bytes must be at most 268435456")?;
        Ok(Limits {
            cpu_us: cpu_time_s.map(|seconds| (seconds * 1e6) as u64),
            memory_kib: memory_mib.map(|mib| u64::from(mib) << 10),
            processes: processes.map(u64::from),
            output_bytes,
            // The kernel takes a limit of 2⁶³ or more for a negative one.
            file_bytes: file_bytes.map(|bytes| bytes.min(i64::MAX as u64)),
            stack_bytes: None,
        })
    }
}
