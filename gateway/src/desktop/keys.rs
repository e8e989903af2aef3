//! Keys' names.

use std::collections::HashMap;
use std::sync::LazyLock;

use xkeysym::Keysym;

/// What people and models call keys, and what X does.
const ALIASES: [(&str, &str); 14] = [
    ("alt", "Alt_L"),
    ("cmd", "Super_L"),
    ("control", "Control_L"),
    ("ctrl", "Control_L"),
    ("del", "Delete"),
    ("enter", "Return"),
    ("esc", "Escape"),
    ("meta", "Super_L"),
    ("page_down", "Next"),
    ("page_up", "Prior"),
    ("pagedown", "Next"),
    ("pageup", "Prior"),
    ("shift", "Shift_L"),
    ("super", "Super_L"),
];

/// Each is under its name, and under that in lower case unless another has it.
static BY_NAME: LazyLock<HashMap<String, u32>> = LazyLock::new(|| {
    let name = |number| Some((Keysym::new(number).name()?.replace("XK_", ""), number));
    let exact: HashMap<_, _> =
        (0..=0xffff).chain(0x1008_ff00..=0x1008_ffff).filter_map(name).collect();
    let lower = exact.iter().map(|(name, number)| (name.to_lowercase(), *number));
    let aliases =
        ALIASES.iter().filter_map(|(alias, name)| Some((alias.to_string(), *exact.get(*name)?)));
    lower.chain(aliases).chain(exact.clone()).collect()
});

/// Takes one character, or a keysym's name in any case.
pub fn keysym(name: &str) -> Option<u32> {
    let character = name.parse().ok().filter(|it: &char| !it.is_control());
    let named = || BY_NAME.get(name).or_else(|| BY_NAME.get(&name.to_lowercase())).copied();
    character.map(|it| Keysym::from_char(it).raw()).or_else(named)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_known_by_their_usual_names() {
        assert!(ALIASES.iter().all(|(alias, _)| keysym(alias).is_some()));
        let names = ["Return", "ENTER", "Page_Up", "f5", "A", "+", "Aacute", "aacute"];
        assert_eq!(
            names.map(|it| keysym(it).unwrap()),
            [0xff0d, 0xff0d, 0xff55, 0xffc2, 65, 43, 0xc1, 0xe1]
        );
        assert_eq!(["", "Retrun", "\0"].map(keysym), [None; 3]);
    }
}
