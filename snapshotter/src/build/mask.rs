//! Keeping a step's secrets out of its log.

/// For one stream, in which a secret may be split between two chunks.
pub struct Mask<'a> {
    secrets: Vec<&'a [u8]>,
    held: Vec<u8>,
}

impl<'a> Mask<'a> {
    pub fn new(secrets: &'a [String]) -> Self {
        // A shell drops the line break that a secret's file ends with.
        let secrets =
            secrets.iter().map(|secret| secret.trim().as_bytes()).filter(|it| !it.is_empty());
        let mut secrets: Vec<_> = secrets.collect();
        // One may be the start of another, whose end must not show.
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        Self { secrets, held: Vec::new() }
    }

    /// Returns what can be shown by now. `None` is the end of the stream.
    pub fn push(&mut self, chunk: Option<&[u8]>) -> Vec<u8> {
        self.held.extend_from_slice(chunk.unwrap_or_default());
        let (mut shown, mut rest) = (Vec::new(), &self.held[..]);
        while let [first, after @ ..] = rest {
            let may_follow = |secret: &&[u8]| secret.len() > rest.len() && secret.starts_with(rest);
            if chunk.is_some() && self.secrets.iter().any(may_follow) {
                break;
            } else if let Some(secret) = self.secrets.iter().find(|secret| rest.starts_with(secret))
            {
                shown.extend_from_slice(b"****");
                rest = &rest[secret.len()..];
            } else {
                shown.push(*first);
                rest = after;
            }
        }
        self.held = rest.to_vec();
        shown
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_masked_however_it_is_split() {
        let secrets = ["hush\n".into(), "hush:more".into()];
        for size in 1..9 {
            let mut mask = Mask::new(&secrets);
            let chunks = b"a hhush, hush:more, hus".chunks(size).map(Some).chain([None]);
            assert_eq!(
                chunks.flat_map(|chunk| mask.push(chunk)).collect::<Vec<_>>(),
                b"a h****, ****, hus"
            );
        }
    }
}
