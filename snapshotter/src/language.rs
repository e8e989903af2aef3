//! A language, as a template's settings define one.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Invalid;
use crate::settings::check_text;

const MAX_LANGUAGES: usize = 64;
const MAX_TEXT: usize = 4096;

pub type Languages = BTreeMap<String, LanguageSpec>;

/// The commands may have `{file}`, `{dir}`, `{class}`, `{flags}` and `{memory_mib}`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
pub struct LanguageSpec {
    /// The name under which the code is saved.
    pub file: String,
    /// The command that compiles the code, if it needs that.
    pub build: Option<String>,
    /// The command that runs it.
    pub run: String,
    /// A command that prints the toolchain's version, and fails if there is none.
    pub version: Option<String>,
    /// What a program prints on standard error when it is refused memory.
    pub out_of_memory: Option<String>,
}

pub(crate) fn check_languages(languages: &Languages) -> Result<(), Invalid> {
    if languages.len() > MAX_LANGUAGES {
        return Err(Invalid(format!("a template may define {MAX_LANGUAGES} languages")));
    }
    let is_plain = |text: &str, others: &str| {
        text.len() <= 64
            && text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c))
    };
    for (name, LanguageSpec { file, build, run, version, out_of_memory }) in languages {
        if !is_plain(name, "._+#-") {
            return Err(Invalid(format!("languages: {name:?} is not a language's name")));
        } else if !is_plain(&file.replace("{class}", "Main"), "._-") {
            return Err(Invalid(format!(
                "languages.{name}.file must be a plain name, such as main.c"
            )));
        }
        let texts = [
            ("run", Some(run)),
            ("build", build.as_ref()),
            ("version", version.as_ref()),
            ("out_of_memory", out_of_memory.as_ref()),
        ];
        for (field, text) in texts {
            text.iter().try_for_each(|text| {
                check_text(&format!("languages.{name}.{field}"), text, MAX_TEXT)
            })?;
        }
    }
    Ok(())
}
