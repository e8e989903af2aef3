//! Dockerfiles: an error is short, and one saved on Windows reads as any other does.

use simmer_snapshotter::dockerfile::parse;
use simmer_snapshotter::plan::Plan;

fn read(input: &[u8]) -> Option<Plan> {
    let given = [("TAG".into(), "3.1-é".into())].into();
    parse(input, &given, None)
        .inspect_err(|error| assert!(error.0.len() < 32 << 10, "{error}"))
        .ok()
}

pub fn check(input: &[u8]) -> bool {
    let Some(spec) = read(input) else { return false };
    if let Ok(text) = str::from_utf8(input)
        && !text.contains(['\r', '\u{feff}'])
    {
        let saved = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        assert_eq!(read(saved.as_bytes()), Some(spec));
    }
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    let one = "ARG TAG=3\nFROM --platform=$BUILDPLATFORM alpine:${TAG:-1} AS app\nENV A=\"b c\" D='$e'\n\
        COPY --chown=app --chmod=640 [\"a\", \"b\"] ./\nRUN <<-END\n\tls\n\tEND\nCMD [\"serve\"]\n";
    let other =
        "# escape=`\nFROM a\nRUN echo a `\n# note\n && echo é\nWORKDIR /${A:+b}\nUSER app:1\n";
    let stages = "ARG TAG\nFROM a:${TAG%%-*} AS b\nSHELL [\"bash\", \"-c\"]\nONBUILD ADD --checksum=$S u ./\n\
        FROM b${TAG//./_}\nRUN --mount=type=cache,target=/c --network=none d\nCOPY --from=b <<E f /\n${G:?h}\nE\n";
    vec![one.into(), other.into(), stages.into()]
}
