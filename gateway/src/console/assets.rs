//! The page and its files, which `scripts/console` builds.

use std::sync::LazyLock;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use sha2::{Digest, Sha256};
use simmer_common::Error;

use crate::call::Call;
use crate::error::Result;
use crate::table::{Table, Who};

/// Nothing inline, nothing from elsewhere, no frames either way, and no text parsed as markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; font-src 'self'; \
    img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; \
    frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

struct Asset {
    name: &'static str,
    media_type: &'static str,
    content: &'static [u8],
    tag: String,
}

macro_rules! asset {
    ($name:literal, $media_type:literal) => {{
        let content = include_bytes!(concat!("../../../console/dist/", $name));
        let tag = format!("\"{}\"", hex::encode(&Sha256::digest(content)[..16]));
        Asset { name: $name, media_type: $media_type, content, tag }
    }};
}

static PAGE: LazyLock<Asset> = LazyLock::new(|| asset!("index.html", "text/html; charset=utf-8"));
static FILES: LazyLock<[Asset; 6]> = LazyLock::new(|| {
    [
        asset!("app.js", "text/javascript; charset=utf-8"),
        asset!("app.css", "text/css; charset=utf-8"),
        asset!("icon.svg", "image/svg+xml"),
        asset!("inter-latin-wght-normal.woff2", "font/woff2"),
        asset!("jetbrains-mono-latin-400-normal.woff2", "font/woff2"),
        asset!("licenses.txt", "text/plain; charset=utf-8"),
    ]
});

pub fn routes(table: &mut Table) {
    table.add("GET /", Who::Anyone, "The console", page).gives_media("text/html");
    table
        .add("GET /console/assets/{name}", Who::Anyone, "One of the console's files", file)
        .gives_media("*/*");
}

async fn page(call: Call) -> Result<Response> {
    Ok(reply(&call, &PAGE))
}

async fn file(call: Call) -> Result<Response> {
    let asset = FILES.iter().find(|asset| asset.name == call.subject());
    Ok(reply(&call, asset.ok_or_else(|| Error::no_such("file", call.subject()))?))
}

fn reply(call: &Call, asset: &'static Asset) -> Response {
    let headers = [
        ("content-type", asset.media_type),
        ("etag", &asset.tag),
        // Checked on every load, so that an upgrade shows at once.
        ("cache-control", "no-cache"),
        ("content-security-policy", POLICY),
        ("x-content-type-options", "nosniff"),
        ("referrer-policy", "same-origin"),
        // A preview that opens the console gets no handle on its window.
        ("cross-origin-opener-policy", "same-origin"),
        ("cross-origin-resource-policy", "same-origin"),
    ];
    match call.head.headers.get(header::IF_NONE_MATCH) {
        Some(tag) if *tag == asset.tag => (StatusCode::NOT_MODIFIED, headers).into_response(),
        _ => (headers, asset.content).into_response(),
    }
}
