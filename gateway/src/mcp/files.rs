//! The tools that read and change files.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures_util::stream;
use rmcp::model::{CallToolResult, ContentBlock};
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;
use simmer_pool::{Overrides, Session};

use super::tools::{MAX_TEXT, open, say};
use crate::call::{Call, MAX_JSON};
use crate::error::{ApiError, Result, require};
use crate::ops::{check_source, resolve};

const IMAGES: [(&[u8], &str); 3] =
    [(b"\x89PNG", "image/png"), (b"\xff\xd8\xff", "image/jpeg"), (b"GIF8", "image/gif")];

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Read {
    /// Absolute, or from the working directory.
    path: String,
    /// The first line to show, from 1.
    offset: Option<usize>,
    /// How many lines to show, 2000 by default.
    limit: Option<usize>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Write {
    path: String,
    content: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Edit {
    path: String,
    /// Must occur exactly once, unless `replace_all` is set.
    old_string: String,
    new_string: String,
    #[serde(default)]
    replace_all: bool,
}

async fn locate(call: &Call, path: String) -> Result<(Session, String)> {
    check_source("path", &path, 4095, "4095 bytes")?;
    let session = open(call).await?;
    let folder = session.context(Overrides::default()).working_dir;
    Ok((session, resolve(&folder, &path)))
}

async fn load(session: Session, path: &str) -> Result<(Session, Vec<u8>)> {
    let (mut file, mut content) = (session.read_file(path.into()).await?, Vec::new());
    while let Some(chunk) = file.next().await? {
        content.extend_from_slice(&chunk);
        require(content.len() <= MAX_JSON, "the file is larger than 8 MiB: use bash")?;
    }
    Ok((file.into_session(), content))
}

async fn store(session: &Session, path: &str, text: String) -> Result<u64> {
    session.write_file(path.into(), None, stream::iter([Ok::<_, ApiError>(text.into())])).await
}

pub async fn read(call: &Call, Read { path, offset, limit }: Read) -> Result<CallToolResult> {
    let (session, path) = locate(call, path).await?;
    let (_, content) = load(session, &path).await?;
    if let Some((_, media_type)) = IMAGES.iter().find(|(magic, _)| content.starts_with(magic)) {
        let image = ContentBlock::image(STANDARD.encode(content), *media_type);
        return Ok(CallToolResult::success(vec![image]));
    }
    require(!content.contains(&0), "the file is neither text nor an image")?;
    let (text, mut shown) = (String::from_utf8_lossy(&content), String::new());
    let lines = (1..).zip(text.lines()).skip(offset.unwrap_or(1).saturating_sub(1));
    for (count, (number, line)) in lines.enumerate() {
        let is_full = count > 0 && shown.len() + line.len() + 16 > MAX_TEXT;
        if is_full || count >= limit.unwrap_or(2000) {
            return Ok(say(true, [shown, format!("[more from line {number}]")]));
        }
        shown += &format!("{number}\t{line}\n");
    }
    Ok(say(true, [shown]))
}

pub async fn write(call: &Call, Write { path, content }: Write) -> Result<CallToolResult> {
    let (session, path) = locate(call, path).await?;
    let size = store(&session, &path, content).await?;
    Ok(say(true, [format!("wrote {size} bytes to {path}")]))
}

pub async fn edit(call: &Call, edit: Edit) -> Result<CallToolResult> {
    let Edit { path, mut old_string, mut new_string, replace_all } = edit;
    require(!old_string.is_empty(), "old_string is empty")?;
    let (session, path) = locate(call, path).await?;
    let (session, content) = load(session, &path).await?;
    let text =
        String::from_utf8(content).map_err(|_| ApiError::bad_request("the file is not UTF-8"))?;
    // `read` does not show carriage returns, so a model cannot know to send them.
    if text.contains("\r\n") && !text.contains(&old_string) {
        [old_string, new_string] =
            [old_string, new_string].map(|part| part.replace("\r\n", "\n").replace('\n', "\r\n"));
    }
    let count = text.matches(&old_string).count();
    require(count > 0, "old_string is not in the file")?;
    let ambiguous = format!("old_string occurs {count} times: add to it, or set replace_all");
    require(count == 1 || replace_all, &ambiguous)?;
    let size = text.len() - count * old_string.len() + count * new_string.len();
    require(size <= MAX_JSON, "the file would be larger than 8 MiB: use bash")?;
    store(&session, &path, text.replace(&old_string, &new_string)).await?;
    Ok(say(true, [format!("made {count} replacement(s) in {path}")]))
}
