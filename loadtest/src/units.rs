//! Parsers for flag values.

use std::time::Duration;

const LONGEST: Duration = Duration::from_secs(7 * 24 * 3600);
/// The payload is held in memory once.
const LARGEST_FILE: f64 = (1u64 << 30) as f64;

pub fn duration(text: &str) -> Result<Duration, String> {
    let value = humantime::parse_duration(text)
        .map_err(|error| format!("{error}; write a time such as 500ms or 30s"))?;
    if value > LONGEST { Err("must be at most 7 days".into()) } else { Ok(value) }
}

pub fn positive_duration(text: &str) -> Result<Duration, String> {
    let value = duration(text)?;
    if value.is_zero() { Err("must be longer than zero".into()) } else { Ok(value) }
}

pub fn rate(text: &str) -> Result<f64, String> {
    number_within(text, 0.001, 1e6)
}

pub fn skew(text: &str) -> Result<f64, String> {
    number_within(text, 0.0, 10.0)
}

/// Reads `5%` as 0.05. The sign is required, because a bare `1` could mean 1% or 100%.
pub fn percentage(text: &str) -> Result<f64, String> {
    match text.strip_suffix('%') {
        Some(number) => Ok(number_within(number, 0.0, 10_000.0)? / 100.0),
        None if text == "0" => Ok(0.0),
        None => Err("write a percentage such as 0.5%".into()),
    }
}

pub fn size(text: &str) -> Result<usize, String> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let factor = match unit.to_ascii_lowercase().as_str() {
        "" | "b" => 1.0,
        "kb" => 1e3,
        "mb" => 1e6,
        "gb" => 1e9,
        "kib" => 1024.0,
        "mib" => 1024.0 * 1024.0,
        "gib" => 1024.0 * 1024.0 * 1024.0,
        _ => return Err(format!("unknown unit {unit:?}; use B, kB, MB, GB, KiB, MiB or GiB")),
    };
    match number.trim().parse::<f64>().map(|number| number * factor) {
        Ok(bytes) if (1.0..=LARGEST_FILE).contains(&bytes) => Ok(bytes as usize),
        _ => Err("must be a size from 1B to 1GiB".into()),
    }
}

fn number_within(text: &str, low: f64, high: f64) -> Result<f64, String> {
    match text.trim().parse() {
        Ok(number) if (low..=high).contains(&number) => Ok(number),
        _ => Err(format!("must be a number from {low} to {high}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_read_with_their_units() {
        assert_eq!(duration("1.5ms"), Ok(Duration::from_micros(1500)));
        assert_eq!(percentage("2.5%"), Ok(0.025));
        assert_eq!(size("100MiB"), Ok(100 << 20));
        assert_eq!(size("1.5 kB"), Ok(1500));
    }

    #[test]
    fn values_that_cannot_be_meant_are_refused() {
        for text in ["0", "-1", "NaN", "inf", "", "fast"] {
            assert!(rate(text).is_err(), "rate {text}");
            assert!(size(text).is_err(), "size {text}");
            assert!(positive_duration(text).is_err(), "duration {text}");
        }
        assert!(duration("100years").is_err());
        assert!(percentage("1").is_err());
        assert!(size("2GiB").is_err());
    }
}
