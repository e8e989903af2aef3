//! Keeping this host's copy of the shared records current, and answering the other hosts.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use simmer_cluster::{Ask, Cluster, HOPS};

use crate::App;

const MAX_ASK: usize = 64 << 10;

/// A request that another host has sent has this in its extensions.
#[derive(Clone)]
pub struct OverLink;

/// A change that fails to be read keeps no other from being, and all are tried again.
async fn catch_up(app: &App, cluster: &Cluster) -> anyhow::Result<()> {
    let _alone = app.routing.catching_up.lock().await;
    let mut changes = app.access.store.changes_after(cluster.membership.seen()).await?;
    let latest = changes.last().map(|change| change.tick);
    // A secret may be sealed with a key that has changed again since.
    changes.sort_by_key(|change| change.kind != "settings");
    let mut outcome = Ok(());
    for change in &changes {
        let refresh = async {
            app.access.refresh(change).await?;
            app.console.refresh(&app.access.store, change).await?;
            cluster.refresh(change).await
        };
        outcome = outcome.and(refresh.await);
    }
    outcome?;
    cluster.membership.has_seen(latest.unwrap_or(0));
    Ok(())
}

pub async fn keep_following(app: Arc<App>, cluster: Arc<Cluster>) {
    loop {
        let tick = cluster.membership.falls_behind().await;
        match catch_up(&app, &cluster).await {
            Ok(()) => cluster.membership.has_seen(tick),
            Err(error) => {
                tracing::error!(
                    error = format!("{error:#}"),
                    "cannot read what other hosts have changed"
                );
                tokio::time::sleep(cluster.membership.period()).await;
            }
        }
    }
}

/// This runs in front of the routes, on the link's listener.
pub async fn over_link(State(app): State<Arc<App>>, mut request: Request, next: Next) -> Response {
    let Some(cluster) = app.cluster.as_ref().filter(|_| !request.headers().contains_key(HOPS))
    else {
        request.extensions_mut().insert(OverLink);
        return next.run(request).await;
    };
    let body = axum::body::to_bytes(request.into_body(), MAX_ASK).await.unwrap_or_default();
    let answer = match serde_json::from_slice(&body) {
        Ok(Ask::CatchUp) => {
            catch_up(&app, cluster).await.map(|()| true).map_err(|it| it.to_string())
        }
        Ok(ask) => cluster.answer(ask).await,
        Err(_) => Err("that host runs another version, which does not know this".into()),
    };
    Json(answer).into_response()
}
