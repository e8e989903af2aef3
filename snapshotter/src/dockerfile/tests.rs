use proptest::prelude::*;

use super::*;
use crate::plan::{Command, Copy, MountKind};

const CLEAN: &str = "ARG TAG=3\nFROM alpine:$TAG AS app\nARG TAG\nLABEL a=b\nRUN echo a && echo b\n\
    WORKDIR /srv\nCOPY --chown=app --chmod=640 a b ./\nUSER app\nRUN <<END\nls\nEND\nCMD serve\n";

fn parse(text: impl AsRef<[u8]>) -> Result<Plan, Invalid> {
    super::parse(text, &Env::new(), None)
}

fn ops(text: &str) -> Vec<Op> {
    let stages = parse(text).unwrap().stages.into_iter();
    stages.flat_map(|stage| stage.tasks).map(|task| task.op).collect()
}

fn only(text: &str) -> Op {
    ops(&format!("FROM a\n{text}")).remove(0)
}

/// The variables after these instructions, as `NAME=VALUE;…`.
fn variables(text: &str) -> String {
    let mut env = Env::new();
    for op in ops(&format!("FROM a\n{text}")) {
        let (Op::Env(pairs), before) = (op, env.clone()) else { panic!("{text}") };
        env.extend(pairs.into_iter().map(|(name, value)| (name, expand(&value, &before).unwrap())));
    }
    env.iter().map(|(name, value)| format!("{name}={value};")).collect()
}

#[test]
fn arguments_and_the_target_choose_the_image() {
    let text = "ARG TAG=3 BASE=app\nFROM --platform=linux/x86_64 alpine:${TAG%%-*} AS App\nFROM $BASE AS last\nFROM other";
    let given = Env::from([("TAG".into(), "4-slim".into())]);
    assert_eq!(super::parse(text, &given, Some("LAST")).unwrap().base(), "alpine:4");
    assert_eq!(parse(text).unwrap().base(), "other");
    assert!(super::parse(text, &given, Some("x")).unwrap_err().0.contains("no stage"));
}

#[test]
fn flags_and_forms_are_read() {
    let Op::Run(run) = only(
        r#"RUN --mount=type=cache,"target=/a b" --mount=type=ssh --network=none ["echo", "$A"]"#,
    ) else {
        panic!()
    };
    assert_eq!(run.command, Command::Exec(vec!["echo".into(), "$A".into()]));
    assert!(run.is_offline && run.mounts.len() == 1 && run.mounts[0].kind == MountKind::Cache);
    assert_eq!(run.mounts[0].target.as_deref(), Some("/a b"));

    let documents = vec![("A".into(), "$x\n".into()), ("B".into(), "\\$x\n".into())];
    let copy =
        Copy { documents, sources: vec!["c".into()], destination: "/d/".into(), ..Copy::default() };
    assert_eq!(only("COPY --link <<A <<'B' c /d/\n$x\nA\n$x\nB"), Op::Copy(copy));
    assert_eq!(ops("FROM a\nVOLUME /a\nHEALTHCHECK CMD b\nSTOPSIGNAL 9\nEXPOSE 80"), []);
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
        assert_eq!(ops(&text), ops(CLEAN), "{text:?}");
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
    assert_eq!(variables("ENV A=1 B=2*\nENV A=$B B=$A C=${B%\\*}"), "A=2*;B=1;C=2;");
}

#[test]
fn here_documents_run() {
    for text in [
        "RUN cat <<A && cat <<-'B'\n# x\nA\n\t$y\n\tB",
        "RUN <<END\n#!/bin/sh -e\necho '# x'\necho '$y'\nEND",
        "RUN : $((1 << A)) '<<B' && printf '# x\\n$y\\n' # <<C",
    ] {
        let Op::Run(run) = only(text) else { panic!("{text}") };
        let command = crate::plan::Inherited::default().arguments(&run.command);
        let output = std::process::Command::new(&command[0]).args(&command[1..]).output().unwrap();
        assert_eq!(output.stdout, b"# x\n$y\n", "{command:?}");
    }
}

#[test]
fn every_line_that_is_wrong_is_named_at_once() {
    let wrong = [
        ("FROM --platform=linux/arm64 b", "FROM: sandboxes run only"),
        ("apt-get install", "APT-GET: there is no such"),
        ("RUN --mount=type=cache a", "RUN: --mount needs"),
        ("RUN --security=insecure a", "RUN: --security"),
        ("ADD https://example.test/a.git /", "ADD: a Git repository"),
        ("ONBUILD FROM b", "ONBUILD: FROM cannot"),
        ("ENV A=\"b", "ENV: a \" is not closed"),
        ("WORKDIR ${A:1}", "WORKDIR: cannot expand"),
        ("RUN <<END\na", "the here-document END"),
    ];
    let error = parse(format!("FROM a\nRUN b \\\n c\n{}", wrong.map(|(text, _)| text).join("\n")))
        .unwrap_err()
        .0;
    for (line, (_, cause)) in (4..).zip(wrong) {
        assert!(error.contains(&format!("line {line}: {cause}")), "{error}");
    }
    let wide: Vec<u8> = "\u{feff}FROM a".encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(parse(wide).unwrap_err().0.contains("UTF-16"));
    assert!(parse("").unwrap_err().0.contains("no FROM"));
    assert!(parse(vec![b'#'; 2 << 20]).unwrap_err().0.contains("1 MiB"));
}

proptest! {
    #[test]
    fn no_text_makes_it_panic(
        text in r#"((FROM|RUN|ENV|ARG|COPY|ADD|ONBUILD|USER|CMD) (<<|\$\{|:-|--chmod=|--mount=|[-%/*,\\$}="'\[\] A7é#\r\n]){0,12}\n){1,3}"#,
        bytes: Vec<u8>,
    ) {
        let _ = (parse(format!("FROM a\n{text}")), parse(text), parse(bytes));
    }
}
