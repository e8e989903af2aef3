//! Checking a preview's token, and taking every credential of ours out of the request.

use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use simmer_sandboxes::{Port, Sandbox};

use super::{host, is_secure};
use crate::App;
use crate::error::{ApiError, Code, Result};

pub const TOKEN_HEADER: &str = "X-Superserve-Preview-Token";
pub const TOKEN_PARAMETER: &str = "superserve_preview_token";
pub const COOKIE: &str = "simmer_preview";

pub enum Admission {
    Pass,
    Redirect(Response),
}

/// Splits `name=value` pairs into the values of one name, and the rest as it was.
fn take<'a>(pairs: impl Iterator<Item = &'a str>, name: &str) -> (Vec<String>, Vec<&'a str>) {
    let (mut values, mut rest) = (Vec::new(), Vec::new());
    for pair in pairs {
        match pair.trim().split_once('=') {
            Some((key, value)) if key == name => values.push(value.into()),
            _ => rest.push(pair.trim()),
        }
    }
    (values, rest)
}

fn take_cookies(headers: &mut HeaderMap) -> Vec<String> {
    let lines: Vec<_> = headers
        .get_all(header::COOKIE)
        .iter()
        .map(|line| String::from_utf8_lossy(line.as_bytes()))
        .collect();
    let (tokens, rest) = take(lines.iter().flat_map(|line| line.split(';')), COOKIE);
    let rest = HeaderValue::try_from(rest.join("; ")).ok().filter(|rest| !rest.is_empty());
    if !tokens.is_empty() {
        headers.remove(header::COOKIE);
        headers.extend(rest.map(|rest| (header::COOKIE, rest)));
    }
    tokens
}

fn take_parameters(request: &mut Request) -> Result<Vec<String>> {
    let uri = request.uri().clone();
    let (tokens, rest) =
        take(uri.query().into_iter().flat_map(|query| query.split('&')), TOKEN_PARAMETER);
    let mark = if rest.is_empty() { "" } else { "?" };
    let target = format!("{}{mark}{}", uri.path(), rest.join("&"));
    *request.uri_mut() =
        target.parse().map_err(|_| ApiError::bad_request("the request has no path"))?;
    Ok(tokens)
}

/// An app's own keys, in the same headers, are left for it.
fn remove_keys(app: &App, sandbox: &Sandbox, headers: &mut HeaderMap) {
    let is_ours = |value: &HeaderValue| {
        let words = value.to_str().unwrap_or_default().split([' ', ',']);
        words.map(|word| word.strip_prefix("token.").unwrap_or(word)).any(|word| {
            word.starts_with("simmer_")
                || app.access.find_key(word).is_some()
                || app.access.decode_e2b_key(word).is_some()
                || app.access.token_opens(word, sandbox)
        })
    };
    for name in ["x-api-key", "authorization", "sec-websocket-protocol"] {
        if headers.get_all(name).iter().any(is_ours) {
            headers.remove(name);
        }
    }
    // Another sandbox's token cannot be told from an app's own.
    headers.remove("x-access-token");
    if headers
        .get(header::REFERER)
        .is_some_and(|from| from.to_str().is_ok_and(|from| from.contains(TOKEN_PARAMETER)))
    {
        headers.remove(header::REFERER);
    }
}

pub fn admit(
    app: &App,
    sandbox: &Sandbox,
    number: u16,
    port: Port,
    request: &mut Request,
) -> Result<Admission> {
    let (in_query, is_get) = (take_parameters(request)?, request.method() == Method::GET);
    let target = request.uri().to_string();
    let headers = request.headers_mut();
    let in_header =
        headers.remove(TOKEN_HEADER).and_then(|token| token.to_str().ok().map(String::from));
    let in_cookies = take_cookies(headers);
    remove_keys(app, sandbox, headers);
    let opens = |token: &&String| app.access.preview_token_opens(token, sandbox, number, port);
    let has_traffic_token = app.access.take_traffic_token(sandbox, headers);
    if !port.is_private
        || (has_traffic_token && port.token_version == 0)
        || in_header.iter().any(|token| opens(&token))
    {
        return Ok(Admission::Pass);
    }
    if let Some(token) = in_query.iter().find(opens) {
        if !is_get || headers.contains_key(header::UPGRADE) {
            return Ok(Admission::Pass);
        }
        let secure = if is_secure(app, headers) { "; Secure" } else { "" };
        let cookie = format!("{COOKIE}={token}; Path=/; HttpOnly; SameSite=Lax{secure}");
        // Two slashes would lead to another host.
        let location = format!("/{}", target.trim_start_matches(['/', '\\']));
        let headers = [
            (header::SET_COOKIE, cookie),
            (header::LOCATION, location),
            (header::CACHE_CONTROL, "no-store".into()),
        ];
        return Ok(Admission::Redirect((StatusCode::FOUND, headers).into_response()));
    }
    // Previews are all one site to a browser, which sends this cookie for any of their pages.
    let origin = headers.get(header::ORIGIN).map(|origin| origin.to_str().unwrap_or_default());
    let is_own_page = origin.is_none_or(|origin| {
        origin.split_once("://").is_some_and(|(_, from)| from == host(headers))
    });
    if is_own_page && in_cookies.iter().any(|token| opens(&token)) {
        return Ok(Admission::Pass);
    }
    // Such a port is open only because the sandbox was made through E2B's API.
    if port.token_version == 0 {
        let message = "this port is private: send a valid token in E2B-Traffic-Access-Token";
        return Err(ApiError::new(Code::Forbidden, message));
    }
    let message = format!("this port is private: send a valid token in {TOKEN_HEADER}");
    Err(ApiError::auth_failed(message))
}
