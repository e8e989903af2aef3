//! File URLs that the SDKs sign with a sandbox's access token.

use std::sync::Arc;

use axum::extract::Query;
use axum::http::request::Parts;
use axum::http::{Method, Uri};
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use sha2::{Digest, Sha256};
use simmer_protocol::unix_ms;
use simmer_sandboxes::Sandbox;
use subtle::ConstantTimeEq;
use tokio::sync::Semaphore;

use crate::App;
use crate::error::{ApiError, Result};

pub fn is_signed(uri: &Uri) -> bool {
    let mut pairs = uri.query().unwrap_or_default().split('&');
    uri.path() == "/files" && pairs.any(|pair| pair.starts_with("signature="))
}

pub struct Signed {
    /// What the SDK hashed, before and after the token.
    around: (String, String),
    signature: String,
}

impl Signed {
    pub fn read(head: &Parts) -> Result<Self> {
        let Query::<Vec<(String, String)>>(query) = Query::try_from_uri(&head.uri)
            .map_err(|error| ApiError::bad_request(error.body_text()))?;
        // This takes the last of each, which is the one that the handler takes.
        let get = |name| query.iter().rfind(|(key, _)| key == name).map(|(_, value)| &**value);
        let [path, user, signature] =
            ["path", "username", "signature"].map(|n| get(n).unwrap_or(""));
        let expiry = get("signature_expiration");
        if expiry.is_some_and(|at| !at.parse().is_ok_and(|at: u64| at >= unix_ms() / 1000)) {
            return Err(ApiError::auth_failed("signature is already expired"));
        }
        // A colon would let a signature for one path and user be read as that of another.
        if user.contains(':') {
            return Err(ApiError::auth_failed("a signed username cannot have a colon"));
        }
        let operation = if head.method == Method::POST { "write" } else { "read" };
        let after = expiry.map(|at| format!(":{at}")).unwrap_or_default();
        Ok(Self {
            around: (format!("{path}:{operation}:{user}:"), after),
            signature: signature.into(),
        })
    }

    /// On one origin such a URL names no sandbox, so every one that can expire is tried.
    pub async fn signer(self, app: Arc<App>, named: Option<Arc<Sandbox>>) -> Result<Arc<Sandbox>> {
        // Anyone can ask for this search, so it gets one thread.
        static SEARCHING: Semaphore = Semaphore::const_new(1);
        let permit = SEARCHING.acquire().await;
        let search = move || {
            let (_permit, start) = (permit, Sha256::new().chain_update(&self.around.0));
            let is_named = named.is_some();
            let mut candidates = named.map_or_else(|| app.registry.all(), |one| vec![one]);
            candidates.retain(|it| is_named || it.read(|record| record.timers.expiry.is_some()));
            candidates.into_iter().find(|sandbox| {
                let hash = start.clone().chain_update(app.access.token(sandbox));
                let hash = STANDARD_NO_PAD.encode(hash.chain_update(&self.around.1).finalize());
                format!("v1_{hash}").as_bytes().ct_eq(self.signature.as_bytes()).into()
            })
        };
        let found = tokio::task::spawn_blocking(search).await.ok().flatten();
        found.ok_or_else(|| ApiError::auth_failed("the signature opens no file"))
    }
}
