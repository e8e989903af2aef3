//! Judge0's numbers for languages.

use simmer_judge::{Caller, Language};
use simmer_snapshotter::LanguageSpec;

pub const PROJECT: u32 = 89;
const TEXT: u32 = 43;
const EXECUTABLE: u32 = 44;

/// Each has our name, Judge0's, and its numbers in every edition. Those that we do not ship, a template may define.
const NUMBERS: &[(&str, &str, &[u32])] = &[
    ("assembly", "Assembly", &[45]),
    ("bash", "Bash", &[46]),
    ("c", "C", &[50, 48, 49, 75, 103, 104, 110, 1]),
    ("cpp", "C++", &[54, 52, 53, 76, 105, 2]),
    ("csharp", "C#", &[51, 22]),
    ("dart", "Dart", &[90]),
    ("elixir", "Elixir", &[57]),
    ("fortran", "Fortran", &[59]),
    ("go", "Go", &[60, 95, 106, 107]),
    ("haskell", "Haskell", &[61]),
    ("java", "Java", &[62, 91, 4]),
    ("javascript", "JavaScript", &[63, 93, 97, 102]),
    ("kotlin", "Kotlin", &[78, 111]),
    ("lua", "Lua", &[64]),
    ("ocaml", "OCaml", &[65]),
    ("pascal", "Pascal", &[67]),
    ("perl", "Perl", &[85]),
    ("php", "PHP", &[68, 98]),
    ("python", "Python", &[71, 92, 100, 109, 113, 10, 33]),
    ("r", "R", &[80, 99]),
    ("ruby", "Ruby", &[72]),
    ("rust", "Rust", &[73, 108]),
    ("scala", "Scala", &[81, 112]),
    ("sql", "SQL", &[82]),
    ("swift", "Swift", &[83]),
    ("typescript", "TypeScript", &[74, 94, 101]),
    ("text", "Plain Text", &[TEXT]),
    ("executable", "Executable", &[EXECUTABLE]),
    ("project", "Multi-file program", &[PROJECT]),
];

/// The numbers below 43 are the extra edition's.
pub fn numbers(is_extra: bool) -> impl Iterator<Item = u32> {
    let all = NUMBERS.iter().flat_map(|(.., numbers)| numbers.iter().copied());
    all.filter(move |number| *number == PROJECT || (*number < TEXT) == is_extra)
}

pub fn title(number: u32, version: &str) -> String {
    let title =
        NUMBERS.iter().find(|(.., numbers)| numbers.contains(&number)).map_or("", |it| it.1);
    if version.is_empty() { title.into() } else { format!("{title} ({version})") }
}

pub fn find(caller: &Caller, number: u32) -> Option<Language> {
    let (name, ..) = NUMBERS.iter().find(|(.., numbers)| numbers.contains(&number))?;
    let (file, run) = match number {
        TEXT => ("text.txt", "cat {file}"),
        EXECUTABLE => ("a.out", "{file}"),
        // Its archive has the commands, and it has no source.
        PROJECT => (".project", "bash run"),
        _ => return Language::find(&caller.template.settings.languages, name).ok(),
    };
    let spec = LanguageSpec { file: file.into(), run: run.into(), ..LanguageSpec::default() };
    Some(Language { name: (*name).into(), spec, interpreter: None })
}
