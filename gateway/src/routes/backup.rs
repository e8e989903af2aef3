//! A backup of a single host, made while it serves.

use axum::body::Body;
use axum::http::header;
use axum::response::IntoResponse;
use futures_util::stream;

use crate::call::Call;
use crate::error::Result;
use crate::table::{Table, Who};

pub fn routes(table: &mut Table) {
    table
        .add(
            "POST /backup",
            Who::Admin,
            "Download the data folder, keys included, as a tar archive",
            back_up,
        )
        .gives_media("application/x-tar");
}

async fn back_up(call: Call) -> Result<impl IntoResponse> {
    let mut pieces = call.app.backups.start()?;
    let body = Body::from_stream(stream::poll_fn(move |task| pieces.poll_recv(task)));
    Ok(([(header::CONTENT_TYPE, "application/x-tar")], body))
}
