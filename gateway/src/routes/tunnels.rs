//! A plain TCP connection to a port in a sandbox.

use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

use super::LASTING;
use crate::call::Call;
use crate::error::{ApiError, Result};
use crate::table::{Table, Who};

pub fn routes(table: &mut Table) {
    for prefix in LASTING {
        let line = format!("GET {prefix}/ports/{{port}}/connect");
        table
            .add(&line, Who::Key, "Upgrade to a TCP connection to a port", connect)
            .audited_soon()
            .upgrades("Send `Connection: upgrade` and `Upgrade: tcp`. All later bytes go to and from the port.");
    }
}

async fn connect(mut call: Call) -> Result<impl IntoResponse> {
    let sandbox = call.sandbox()?;
    let port =
        call.params[1].parse().map_err(|_| ApiError::bad_request("port must be 1 to 65535"))?;
    let is_tcp = call.head.headers.get(header::UPGRADE).is_some_and(|protocol| protocol == "tcp");
    let upgrade = call.head.extensions.remove::<OnUpgrade>().filter(|_| is_tcp);
    let upgrade = upgrade.ok_or_else(|| ApiError::bad_request("send the header Upgrade: tcp"))?;
    let session = call.app.sandboxes.enter(&sandbox, call.arrived).await?;
    let mut server = session.dial(port).await?;
    let revoked = call.revoked.clone();
    tokio::spawn(async move {
        let carry = async {
            tokio::io::copy_bidirectional(&mut TokioIo::new(upgrade.await.ok()?), &mut server)
                .await
                .ok()
        };
        tokio::select! {
            _ = carry => {}
            () = session.interrupted() => {}
            () = revoked.cancelled() => {}
        }
    });
    Ok((
        StatusCode::SWITCHING_PROTOCOLS,
        [(header::CONNECTION, "upgrade"), (header::UPGRADE, "tcp")],
    ))
}
