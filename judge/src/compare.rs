//! Whether an output is the expected one.

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Compare {
    Exact,
    /// White space does not count at the end of a line, or of the whole.
    #[default]
    Lines,
    Tokens,
    /// This is by tokens, and numbers may differ by this much, absolutely or relatively.
    Tolerance(f64),
}

fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.trim_ascii_end().split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii_end)
}

fn tokens(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(u8::is_ascii_whitespace).filter(|token| !token.is_empty())
}

fn is_close(given: &[u8], expected: &[u8], tolerance: f64) -> bool {
    let number = |token| str::from_utf8(token).ok()?.parse().ok().filter(|it: &f64| it.is_finite());
    let Some((given, expected)) = number(given).zip(number(expected)) else { return false };
    // A difference of exactly the tolerance, in decimals, must not fail for rounding.
    (given - expected).abs() <= (tolerance + f64::EPSILON) * expected.abs().max(1.0)
}

impl Compare {
    pub fn accepts(self, given: &[u8], expected: &[u8]) -> bool {
        // Editors put a byte order mark before an answer, and a program that echoes its input keeps one.
        let [text, wanted] =
            [given, expected].map(|it| it.strip_prefix(b"\xef\xbb\xbf").unwrap_or(it));
        match self {
            Self::Exact => given == expected,
            Self::Lines => lines(text).eq(lines(wanted)),
            Self::Tokens => tokens(text).eq(tokens(wanted)),
            Self::Tolerance(tolerance) => {
                let mut rest = tokens(text);
                let is_next = |wanted| {
                    rest.next().is_some_and(|it| it == wanted || is_close(it, wanted, tolerance))
                };
                tokens(wanted).all(is_next) && rest.next().is_none()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_accepts_all_that_a_stricter_one_does() {
        let ways = [Compare::Exact, Compare::Lines, Compare::Tokens, Compare::Tolerance(0.001)];
        for (given, expected, strictest) in [
            ("1 2\n", "1 2\n", 0),
            ("1 2 \n3\n\n", "\u{feff}1 2\r\n3", 1),
            ("\n", "", 1),
            (" 1\n2", "1 2", 2),
            ("1\n\n2", "1\n2", 2),
            ("a 1.001 2001 -0", "a 1 2e3 0", 3),
            ("1.0011", "1", 4),
            ("nan", "1", 4),
            ("inf", "1e999", 4),
            ("1 2", "1", 4),
            ("1", "1 2", 4),
            ("A", "a", 4),
        ] {
            let accepted = ways.map(|way| way.accepts(given.as_bytes(), expected.as_bytes()));
            assert_eq!(accepted, [0, 1, 2, 3].map(|it| it >= strictest), "{given:?}");
        }
    }
}
