//! Saying what is wrong with a field of a JSON body, in a client's words and not Rust's.

pub fn explain(error: &serde_path_to_error::Error<serde_json::Error>) -> String {
    let (path, inner) = (error.path().to_string(), error.inner());
    let text = inner.to_string();
    let place = format!(" at line {} column {}", inner.line(), inner.column());
    let text = text.strip_suffix(&place).unwrap_or(&text);
    let mismatch =
        text.strip_prefix("invalid type: ").or_else(|| text.strip_prefix("invalid value: "));
    match mismatch.and_then(|rest| rest.rsplit_once(", expected ")) {
        _ if path == "." => text.into(),
        Some((given, wanted)) => format!("{path} must be {}, not {}", kind(wanted), value(given)),
        None => format!("{path}: {text}"),
    }
}

fn kind(rusts: &str) -> &str {
    match rusts {
        "u16" => "a whole number from 0 to 65535",
        "u32" => "a whole number from 0 to 4294967295",
        "u64" | "usize" => "a whole number from 0 up",
        "i32" | "i64" => "a whole number",
        "f64" => "a number",
        "a boolean" => "true or false",
        "a sequence" => "a list",
        _ if rusts == "a map" || rusts.starts_with("struct ") => "an object",
        _ => rusts,
    }
}

fn value(serdes: &str) -> &str {
    match serdes {
        "sequence" => "a list",
        "map" => "an object",
        _ if serdes.starts_with("string ") => &serdes["string ".len()..],
        _ => serdes.split('`').nth(1).unwrap_or(serdes),
    }
}

#[cfg(test)]
mod tests {
    use crate::call::parse_json;
    use crate::exec::ExecRequest;

    #[test]
    fn a_wrong_value_is_named_with_what_would_be_right() {
        let whole = "limits.processes must be a whole number from 0 to 4294967295";
        for (body, message) in [
            (r#"{"limits": {"processes": -1}}"#, &*format!("{whole}, not -1")),
            (r#"{"limits": {"processes": 1.5}}"#, &format!("{whole}, not 1.5")),
            (r#"{"timeout_s": "soon"}"#, r#"timeout_s must be a number, not "soon""#),
            (r#"{"env": []}"#, "env must be an object, not a list"),
            (r#"{"pty": {"cols": 1}}"#, "pty: missing field `rows`"),
        ] {
            assert_eq!(parse_json::<ExecRequest>(body.as_bytes()).err().unwrap().message, message);
        }
    }
}
