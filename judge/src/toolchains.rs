//! Which languages a template really has, and in which versions.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use quick_cache::sync::Cache;
use simmer_common::{Error, KeyedLocks, Result};
use simmer_protocol::Manner;

use crate::languages::Language;
use crate::lender::{Caller, Lender};
use crate::program::{Invocation, Program};

/// The template `host` can gain a toolchain and keep its version.
const DOUBT_ABSENCE_AFTER: Duration = Duration::from_secs(60);
const ANSWER_WITHIN: Duration = Duration::from_secs(30);

/// The key has a template, its version and a language's name.
type Versions = Cache<[String; 3], (Option<String>, Instant)>;

pub struct Toolchains {
    lender: Arc<Lender>,
    versions: Versions,
    /// A probe waits for its team's turn, so only that team may wait for the probe.
    probing: KeyedLocks,
}

/// Finds the first number that has a dot, or else the first of any kind.
fn version_in(text: &str) -> String {
    let numbers = || {
        text.split(|c: char| !c.is_ascii_digit() && c != '.')
            .map(|it| it.trim_matches('.'))
            .filter(|it| !it.is_empty())
    };
    format!(
        "{:.32}",
        numbers().find(|it| it.contains('.')).or_else(|| numbers().next()).unwrap_or_default()
    )
}

impl Toolchains {
    pub fn new(lender: Arc<Lender>) -> Self {
        Self { lender, versions: Cache::new(4096), probing: KeyedLocks::default() }
    }

    /// Gives `None` if the template lacks it, and an empty text if the language cannot tell its version.
    pub async fn version(&self, caller: &Caller, language: &Language) -> Result<Option<String>> {
        let Some(script) = &language.spec.version else { return Ok(Some(String::new())) };
        let Caller { owner, template, .. } = caller;
        let key = [&template.image.name, &template.version, &language.name].map(String::clone);
        let _probing = self.probing.lock(&format!("{} {key:?}", owner.team_id)).await;
        if let Some((version, at)) = self.versions.get(&key)
            && (version.is_some() || at.elapsed() < DOUBT_ABSENCE_AFTER)
        {
            return Ok(version);
        }
        let version = Box::pin(self.probe(caller, script)).await?;
        self.versions.insert(key, (version.clone(), Instant::now()));
        Ok(version)
    }

    async fn probe(&self, caller: &Caller, script: &str) -> Result<Option<String>> {
        let session = self.lender.lend(caller, None, Default::default()).await?;
        let manner = Manner { excuses_waiting: true, ..Manner::default() };
        let invocation =
            Invocation { timeout: Some(ANSWER_WITHIN), manner, ..Invocation::default() };
        let program = Program::shell(script.into(), Vec::new());
        let output = program.start(session, invocation).await?.output(4096).await?;
        let said = [&output.stdout[..], b"\n", &output.stderr].concat();
        Ok(output.has_succeeded().then(|| version_in(&String::from_utf8_lossy(&said))))
    }

    /// Fails, and names what is missing, unless the template has it.
    pub async fn require(&self, caller: &Caller, language: &Language) -> Result<String> {
        self.version(caller, language).await?.ok_or_else(|| {
            let command = language.spec.version.as_deref().unwrap_or_default();
            Error::Invalid(format!(
                "the template has no toolchain for {}: `{command}` fails",
                language.name
            ))
        })
    }

    pub async fn list(&self, caller: &Caller) -> Result<Vec<(Language, String)>> {
        let all = Language::all(&caller.template.settings.languages);
        let versions =
            try_join_all(all.iter().map(|language| self.version(caller, language))).await?;
        Ok(all
            .into_iter()
            .zip(versions)
            .filter_map(|(language, version)| Some((language, version?)))
            .collect())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_version_is_found_among_other_numbers() {
        for (text, version) in [
            ("go version go1.19.8 linux/amd64", "1.19.8"),
            ("Python 3.11.2\n", "3.11.2"),
            ("x86_64 thing, version 5.2.15(1)-release.", "5.2.15"),
            ("javac 21", "21"),
            ("", ""),
        ] {
            assert_eq!(super::version_in(text), version);
        }
    }
}
