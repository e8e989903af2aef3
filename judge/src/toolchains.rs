//! Which languages a template really has, and in which versions.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use quick_cache::sync::Cache;
use simmer_common::{Error, KeyedLocks, Result};
use simmer_protocol::Manner;

use crate::languages::Language;
use crate::lender::{Caller, Lender};
use crate::program::{Invocation, Program};

/// The template `host` can gain a toolchain and keep its version.
const DOUBT_ABSENCE_AFTER: Duration = Duration::from_secs(60);
const ANSWER_WITHIN: Duration = Duration::from_secs(30);
/// This many bytes fit in one argument, however they are quoted. No single script is as long.
const MAX_SCRIPTS: usize = 16 << 10;
/// Runs each of its arguments. A NUL ends what that printed on each stream, and its exit code follows on the output.
const RUN_EACH: &str =
    r#"for it; do (eval "$it"); code=$?; printf '\000' >&2; printf '\000%s\000' $code; done"#;

/// The key has a template, its version and a language's name.
type Versions = Cache<[String; 3], (Option<String>, Instant)>;

#[derive(Clone)]
pub struct Toolchains {
    lender: Arc<Lender>,
    versions: Arc<Versions>,
    /// A probe waits for its team's turn, so only that team may wait for the probe.
    probing: Arc<KeyedLocks>,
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

/// Reads what [`RUN_EACH`] has printed, as far as it got.
fn read_answers(stdout: &str, stderr: &str) -> Vec<Option<String>> {
    let fields: Vec<_> = stdout.split('\0').collect();
    let (whole, _) = fields[..fields.len() - 1].as_chunks();
    let answer = |([said, code], remarks): (&[&str; 2], &str)| {
        (*code == "0").then(|| version_in(&format!("{said}\n{remarks}")))
    };
    whole.iter().zip(stderr.split('\0')).map(answer).collect()
}

fn key(caller: &Caller, language: &Language) -> [String; 3] {
    [&caller.template.image.name, &caller.template.version, &language.name].map(String::clone)
}

impl Toolchains {
    pub fn new(lender: Arc<Lender>) -> Self {
        Self { lender, versions: Arc::new(Cache::new(4096)), probing: Arc::default() }
    }

    /// Gives `None` for each that the template lacks, and an empty text for one that cannot tell its version.
    /// One sandbox answers for all that are not known yet.
    pub async fn versions(
        &self,
        caller: &Caller,
        languages: &[Language],
    ) -> Result<Vec<Option<String>>> {
        if let Some(all) = languages.iter().map(|it| self.known(caller, it)).collect() {
            return Ok(all);
        }
        let Caller { owner, template, .. } = caller;
        let turn = format!("{} {} {}", owner.team_id, template.image.name, template.version);
        let probing = self.probing.lock(&turn).await;
        // Clients give up after a few seconds, and their next try must not start from nothing.
        let (this, caller, languages) = (self.clone(), caller.clone(), languages.to_vec());
        let learning = tokio::spawn(async move {
            let _probing = probing;
            this.learn(&caller, &languages).await
        });
        learning.await.map_err(anyhow::Error::from)?
    }

    fn known(&self, caller: &Caller, language: &Language) -> Option<Option<String>> {
        if language.spec.version.is_none() {
            return Some(Some(String::new()));
        }
        let (version, at) = self.versions.get(&key(caller, language))?;
        (version.is_some() || at.elapsed() < DOUBT_ABSENCE_AFTER).then_some(version)
    }

    async fn learn(&self, caller: &Caller, languages: &[Language]) -> Result<Vec<Option<String>>> {
        let (mut found, mut unknown) = (HashMap::new(), Vec::new());
        for language in languages {
            let known = self.known(caller, language);
            if found.insert(&language.name, known.clone().flatten()).is_none() && known.is_none() {
                unknown.push(language);
            }
        }
        while !unknown.is_empty() {
            let answers = self.probe(caller, &unknown).await?;
            for (language, version) in unknown.drain(..answers.len()).zip(answers) {
                self.versions.insert(key(caller, language), (version.clone(), Instant::now()));
                found.insert(&language.name, version);
            }
        }
        Ok(languages.iter().map(|language| found[&language.name].clone()).collect())
    }

    /// Answers for the first, and for as many more as there is room and time for.
    async fn probe(&self, caller: &Caller, languages: &[&Language]) -> Result<Vec<Option<String>>> {
        let mut size = 0;
        let scripts = languages.iter().flat_map(|it| it.spec.version.as_deref()).take_while(|it| {
            size += it.len();
            size <= MAX_SCRIPTS
        });
        let scripts = shlex::try_join(scripts).map_err(anyhow::Error::from)?;
        let program = Program::shell(format!("set -- {scripts}; {RUN_EACH}"), Vec::new());
        let session = self.lender.lend(caller, None, Default::default()).await?;
        let manner = Manner { excuses_waiting: true, ..Manner::default() };
        let invocation =
            Invocation { timeout: Some(ANSWER_WITHIN), manner, ..Invocation::default() };
        let output = program.start(session, invocation).await?.output(1 << 20).await?;
        let [stdout, stderr] =
            [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
        let mut answers = read_answers(&stdout, &stderr);
        // The first had all the time to itself, so without an answer it has failed.
        answers.resize(answers.len().clamp(1, languages.len()), None);
        Ok(answers)
    }

    /// Fails, and names what is missing, unless the template has it.
    pub async fn require(&self, caller: &Caller, language: &Language) -> Result<String> {
        self.versions(caller, std::slice::from_ref(language)).await?.remove(0).ok_or_else(|| {
            let command = language.spec.version.as_deref().unwrap_or_default();
            Error::Invalid(format!(
                "the template has no toolchain for {}: `{command}` fails",
                language.name
            ))
        })
    }

    pub async fn list(&self, caller: &Caller) -> Result<Vec<(Language, String)>> {
        let all = Language::all(&caller.template.settings.languages);
        let versions = self.versions(caller, &all).await?;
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
    fn only_scripts_that_have_ended_give_an_answer() {
        let stdout = ["a 1.2", "0", "", "127", "", "0", "d 7.8", "1"].join("\0");
        let stderr = ["warning 9.9", "not found", "c 3.4", ""].join("\0");
        let answers = super::read_answers(&stdout, &stderr);
        assert_eq!(answers, [Some("1.2".into()), None, Some("3.4".into())]);
        assert_eq!(super::read_answers("", ""), []);
    }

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
