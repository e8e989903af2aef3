use std::process::Command;

use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;

const CLEAN: &str = "ARG TAG=3\nFROM alpine:$TAG AS app\nARG TAG\nLABEL a=b\nRUN echo a && echo b\n\
    WORKDIR /srv\nCOPY --chown=app --chmod=640 a b ./\nUSER app\nRUN <<END\nls\nEND\nCMD serve\n";

fn steps(text: &str) -> Value {
    json!(parse(format!("FROM a\n{text}")).unwrap().steps)
}

/// The variables after these instructions, as `NAME=VALUE;…`.
fn variables(text: &str) -> String {
    let mut env = Env::new();
    for step in parse(format!("FROM a\n{text}")).unwrap().steps {
        let Step::Env { key, value } = step else { panic!("{step:?}") };
        env.insert(key, expand(&value, &env).unwrap());
    }
    env.iter().map(|(name, value)| format!("{name}={value};")).collect()
}

#[test]
fn instructions_become_steps() {
    let copy = json!({"sources": ["a", "b"], "destination": "./", "owner": "app", "mode": 0o640});
    let expected = json!({"from": "alpine:3", "start_cmd": "serve", "steps": [
        {"arg": {"key": "TAG", "value": "3"}}, {"run": "echo a && echo b"}, {"workdir": "/srv"},
        {"copy": copy}, {"user": {"name": "app", "sudo": false}}, {"run": "ls\n"},
    ]});
    assert_eq!(json!(parse(CLEAN).unwrap()), expected);
    assert_eq!(steps(r#"RUN ["echo", "it's $A"]"#), json!([{"run": r"echo 'it'\''s $A'"}]));
    assert_eq!(steps("RUN [ -e a ]"), json!([{"run": "[ -e a ]"}]));
    assert_eq!(steps(r#"ADD ["a b", "/c"]"#)[0]["copy"]["sources"], json!(["a b"]));
}

#[test]
fn untidy_files_read_as_clean_ones() {
    for text in [
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        format!("\u{feff}{CLEAN}"),
        CLEAN.trim_end().replace("RUN ", "  run\t").replace("FROM", "from").replace("AS", "as"),
        CLEAN.replace("&& ", "&& \\  \n  # why \\\n\n"),
        format!("# syntax=x\n# Escape = `\n{}", CLEAN.replace("&& ", "&& `\n")),
    ] {
        assert_eq!(parse(&text).unwrap(), parse(CLEAN).unwrap(), "{text:?}");
    }
    assert!(parse(b"# caf\xe9\nFROM a").is_ok());
}

#[test]
fn values_are_quoted_and_expanded_as_docker_does() {
    assert_eq!(variables("ENV A one  \"two\""), "A=one  two;");
    assert_eq!(
        variables(r#"ENV A="a \"b\" \d" B='$A\' C=c\ \$A D="#),
        r#"A=a "b" \d;B=$A\;C=c $A;D=;"#
    );
    assert_eq!(variables("ENV A=1\nENV B=$A\"x\" C=\\\\$A D=${E:-a b}"), r"A=1;B=1x;C=\1;D=a b;");
    assert_eq!(variables("ENV A=1\nENV A=2$A B=$A"), "A=21;B=1;");
}

#[test]
fn here_documents_run() {
    for text in [
        "RUN cat <<A && cat <<-'B'\n# x\nA\n\t$y\n\tB",
        "RUN <<END\n#!/bin/sh -e\necho '# x'\necho '$y'\nEND",
        "RUN : $((1 << A)) '<<B' && printf '# x\\n$y\\n' # <<C",
    ] {
        let command = steps(text)[0]["run"].as_str().unwrap().to_owned();
        let output = Command::new("sh").args(["-c", &command]).output().unwrap();
        assert_eq!(output.stdout, b"# x\n$y\n", "{command}");
    }
}

#[test]
fn the_entrypoint_and_command_join() {
    for (text, expected) in [
        ("CMD a\nCMD [\"b\", \"c d\"]", Some("b 'c d'")),
        ("CMD [\"b\"]\nENTRYPOINT [\"a\"]", Some("a b")),
        ("ENTRYPOINT [\"a\"]\nCMD b c", Some("a /bin/sh -c 'b c'")),
        ("ENTRYPOINT a $B\nCMD c", Some("a $B")),
        ("ENTRYPOINT []\nCMD []", None),
    ] {
        assert_eq!(parse(format!("FROM a\n{text}")).unwrap().start_cmd.as_deref(), expected);
    }
}

#[test]
fn what_is_not_supported_is_named_with_its_line() {
    for (text, cause) in [
        ("FROM b", "FROM: a second stage"),
        ("volume /a", "VOLUME: this instruction"),
        ("COPY --from=b a b", "COPY: --from"),
        ("RUN --mount=type=cache a", "RUN: --mount"),
        ("ADD a.tar.gz /", "ADD: a URL, an archive"),
        ("RUN <<END\na", "the here-document END"),
        ("ENV A=\"b", "ENV: a \" is not closed"),
        ("ENV A=$B B=$A", "ENV: its variables refer"),
        ("WORKDIR ${A%b}", "WORKDIR: cannot expand"),
    ] {
        let error = parse(format!("FROM a\nRUN b \\\n c\n{text}")).unwrap_err().0;
        assert!(error.contains(&format!("line 4: {cause}")), "{error}");
    }
    let wide: Vec<u8> = "\u{feff}FROM a".encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(parse(wide).unwrap_err().0.contains("UTF-16"));
    assert!(parse("").unwrap_err().0.contains("no FROM"));
    assert!(parse(vec![b'#'; 2 << 20]).unwrap_err().0.contains("1 MiB"));
}

proptest! {
    #[test]
    fn no_text_makes_it_panic(
        text in r#"((FROM|RUN|ENV|ARG|COPY|USER|CMD) (<<|\$\{|:-|--chmod=|[-\\$}="'\[\] A7é#\r\n]){0,12}\n){1,3}"#,
        bytes: Vec<u8>,
    ) {
        let _ = (parse(format!("FROM a\n{text}")), parse(text), parse(bytes));
    }
}
