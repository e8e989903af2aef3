//! Small programs with known output.

use serde_json::{Value, json};

use crate::outcome::Failure;

/// This is in the working directory, since `/tmp` need not survive a fork or a wake from disk.
const MARKER_FILE: &str = "loadtest.marker";

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Language {
    Sh,
    Bash,
    Python,
    Javascript,
    Cpp,
}

impl Language {
    pub fn name(self) -> &'static str {
        match self {
            Self::Sh => "sh",
            Self::Bash => "bash",
            Self::Python => "python",
            Self::Javascript => "javascript",
            Self::Cpp => "cpp",
        }
    }
}

#[derive(Debug, Clone)]
pub struct Program {
    pub language: Language,
    pub code: String,
    pub expected: String,
}

impl Program {
    /// Prints a sum that is not in its source, so neither a cache nor an echo can answer it.
    pub fn sum(language: Language, serial: u64) -> Self {
        let salt = u64::from(rand::random::<u32>());
        let code = match language {
            Language::Sh | Language::Bash => format!("echo $(({serial} + {salt}))"),
            Language::Python => format!("print({serial} + {salt})"),
            Language::Javascript => format!("console.log(String({serial} + {salt}));"),
            // Each part runs as a variable is initialised, so that more can be added at either end.
            Language::Cpp => format!(
                "#include <cstdio>\nint sum = printf(\"%lld\\n\", {serial}LL + {salt}LL);\nint main() {{}}"
            ),
        };
        Self { language, code, expected: format!("{}\n", serial + salt) }
    }

    /// Runs `prelude`, which must print nothing, first.
    pub fn after(mut self, prelude: &str) -> Self {
        self.code = format!("{prelude}\n{}", self.code);
        self
    }

    /// Leaves `marker` (letters, digits and hyphens) in the sandbox.
    pub(crate) fn write_marker(marker: &str) -> Self {
        let code = format!("echo {marker} > {MARKER_FILE}");
        Self { language: Language::Sh, code, expected: String::new() }
    }

    /// The program also prints the sandbox's marker, to prove that it is the right sandbox with its
    /// files.
    pub(crate) fn expecting_marker(mut self, marker: &str) -> Self {
        let read = match self.language {
            Language::Sh | Language::Bash => {
                format!("read -r marker < {MARKER_FILE} && echo \"$marker\"")
            }
            Language::Python => format!("print(open('{MARKER_FILE}').read().strip())"),
            Language::Javascript => {
                format!("console.log(require('fs').readFileSync('{MARKER_FILE}', 'utf8').trim());")
            }
            Language::Cpp => format!(
                "#include <cstdlib>\nint marker = fflush(stdout) + system(\"cat {MARKER_FILE}\");"
            ),
        };
        self.code = format!("{}\n{read}", self.code);
        self.expected = format!("{}{marker}\n", self.expected);
        self
    }

    /// The body of a request to run this program.
    pub fn to_exec(&self, template: Option<&str>) -> Value {
        let mut body = match self.language {
            Language::Sh => json!({ "command": self.code }),
            language => json!({ "language": language.name(), "code": self.code }),
        };
        if let Some(template) = template {
            body["template"] = template.into();
        }
        body
    }

    pub fn check(&self, exit_code: i64, stdout: &str, stderr: &str) -> Result<(), Failure> {
        if exit_code != 0 {
            Err(Failure::wrong_answer(format!("exit code {exit_code}, stderr {stderr:?}")))
        } else if stdout != self.expected {
            Err(Failure::wrong_answer(format!("expected {:?}, got {stdout:?}", self.expected)))
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn right_output_with_a_failing_exit_code_is_wrong() {
        let program = Program::sum(Language::Python, 7);
        assert!(program.check(0, &program.expected, "").is_ok());
        assert!(program.check(124, &program.expected, "").is_err());
        assert!(program.check(0, program.expected.trim(), "").is_err());
    }
}
