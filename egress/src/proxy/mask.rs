//! Hiding secrets' values in a stream, without changing its length or holding it up.

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const IN_URL: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

#[derive(Clone, Default)]
pub struct Mask {
    needles: Vec<Vec<u8>>,
    /// The stream's last bytes, which may be the start of a needle, and what to show for them.
    held: Vec<u8>,
    shown: Vec<u8>,
}

impl Mask {
    pub fn hide(&mut self, value: &str) {
        let json = serde_json::json!(value).to_string();
        let json = &json[1..json.len() - 1];
        let mut forms = vec![value.into(), json.into(), json.replace('/', "\\/")];
        forms.push(utf8_percent_encode(value, IN_URL).to_string());
        // In base64 it starts anywhere within a group of three bytes. The characters at either end
        // also depend on its neighbours, which for a Basic password are a colon and nothing.
        for shift in 0..3 {
            let encoded = STANDARD_NO_PAD.encode([&b"::"[..shift], value.as_bytes()].concat());
            let own = encoded.get((shift * 4).div_ceil(3)..(shift + value.len()) * 4 / 3);
            let both = own.into_iter().chain(encoded.get(shift..));
            forms.extend(both.filter(|form| form.len() >= 6).map(String::from));
        }
        for form in forms.into_iter().map(String::into_bytes) {
            if !self.needles.contains(&form) {
                self.needles.push(form);
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.needles.is_empty()
    }

    pub fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    /// Returns all that is now safe to pass on.
    pub fn push(&mut self, bytes: &[u8]) -> Vec<u8> {
        self.held.extend(bytes);
        self.shown.extend(bytes);
        let mut safe = self.held.len();
        for needle in &self.needles {
            for at in memchr::memmem::find_iter(&self.held, needle) {
                self.shown[at..at + needle.len()].fill(b'*');
            }
            let tail = self.held.len().saturating_sub(needle.len() - 1);
            let mut starts = memchr::memchr_iter(needle[0], &self.held[tail..]).map(|at| tail + at);
            safe = starts
                .find(|at| needle.starts_with(&self.held[*at..]))
                .map_or(safe, |at| at.min(safe));
        }
        self.held.drain(..safe);
        let rest = self.shown.split_off(safe);
        std::mem::replace(&mut self.shown, rest)
    }

    pub fn finish(&mut self) -> Vec<u8> {
        self.held.clear();
        std::mem::take(&mut self.shown)
    }

    pub fn whole(&mut self, bytes: &[u8]) -> Vec<u8> {
        [self.push(bytes), self.finish()].concat()
    }
}

#[cfg(test)]
mod tests {
    use base64::engine::general_purpose::STANDARD;
    use proptest::prelude::*;

    use super::*;

    const VALUE: &str = "sk-re/al\"sk-key";

    fn mask() -> Mask {
        let mut mask = Mask::default();
        mask.hide(VALUE);
        mask
    }

    #[test]
    fn an_event_is_passed_on_whole_unless_it_ends_like_the_value() {
        assert_eq!(mask().push(b"data: sk-\n\n"), b"data: sk-\n\n");
        assert_eq!(mask().push(b"data: sk-re"), b"data: ");
    }

    #[test]
    fn encoded_forms_are_hidden() {
        for form in [r#"sk-re/al\"sk-key"#, r#"sk-re\/al\"sk-key"#, "sk-re%2Fal%22sk-key"] {
            assert_eq!(mask().whole(form.as_bytes()), vec![b'*'; form.len()]);
        }
        for user in ["", "a", "ab"] {
            let masked = mask().whole(STANDARD.encode(format!("{user}:{VALUE}")).as_bytes());
            assert!(masked.iter().filter(|byte| **byte == b'*').count() >= VALUE.len() * 4 / 3);
        }
    }

    proptest! {
        #[test]
        fn any_split_hides_the_same(before in "[sk\\-re]{0,9}", after in "[sk\\-re]{0,9}", piece in 1..30usize) {
            let (mut mask, text) = (mask(), format!("{before}{VALUE}{after}"));
            let mut shown: Vec<u8> = text.as_bytes().chunks(piece).flat_map(|chunk| mask.push(chunk)).collect();
            shown.extend(mask.finish());
            prop_assert_eq!(shown, text.replace(VALUE, &"*".repeat(VALUE.len())).into_bytes());
        }
    }
}
