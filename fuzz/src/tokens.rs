//! Tokens: only the very text that was issued opens anything, and only until it expires.

use simmer_gateway::parsers::Signer;

const SUBJECT: &str = "sandbox:0";
const EXPIRY: u64 = 1000;

pub fn check(input: &[u8]) -> bool {
    let (signer, text) = (Signer::new("secret"), String::from_utf8_lossy(input));
    let opens = [
        signer.verifies(&text, SUBJECT),
        signer.verifies_at(&text, SUBJECT, EXPIRY),
        signer.verifies_at(&text, SUBJECT, 1),
    ];
    let [plain, lasting, expiring] = [0, 1, 2].map(|index| seeds()[index] == input);
    assert_eq!(opens, [plain, lasting, lasting || expiring]);
    assert!(text == SUBJECT || !signer.verifies(&signer.sign(&text), SUBJECT));
    opens.contains(&true)
}

pub fn seeds() -> Vec<Vec<u8>> {
    let signer = Signer::new("secret");
    let until = |expiry| signer.sign_until(SUBJECT, expiry);
    [signer.sign(SUBJECT), until(None), until(Some(EXPIRY))].map(Into::into).into()
}
