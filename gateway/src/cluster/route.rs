//! Getting a call to the host that can serve it, however things move meanwhile.
//!
//! A call is tried again only when it is certain that nothing of it was done.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderName, HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use simmer_cluster::{Cluster, Failure, HOPS, Subject};
use simmer_pool::{Destination, Errand, Error, Spill, Visit, Whereabouts};

use super::follow::OverLink;
use super::forward::forward;
use super::tape::Tape;
use super::target::{Target, may_spill, sandbox_deleter};
use crate::App;
use crate::error::{ApiError, Result};
use crate::guard::key_of;
use crate::places::Standing;

/// Names the host that served a call.
const SERVED_BY: &str = "x-simmer-host";
/// On a call that was spilled: `warm` or `room`.
const SPILL: &str = "x-simmer-spill";
const MAX_HOPS: u8 = 4;
const MAX_SPILLS: u8 = 2;
const BETWEEN_TRIES: Duration = Duration::from_millis(100);
const FETCH_WAIT: Duration = Duration::from_secs(25);

struct Journey {
    app: Arc<App>,
    cluster: Arc<Cluster>,
    head: Parts,
    tape: Tape,
    next: Next,
    /// The hosts before this one.
    hops: u8,
    spill: Spill,
    spills: u8,
}

enum Outcome {
    Done(Response),
    /// Look for its host again, after this long.
    Again(Duration),
    Redirect(Subject),
}

pub async fn route(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let Some(cluster) = app.engine.cluster().cloned() else { return next.run(request).await };
    let (mut head, body) = request.into_parts();
    let is_from_peer = head.extensions.get::<OverLink>().is_some();
    let [hops, spilled] =
        [HOPS, SPILL].map(|name| head.headers.remove(name).filter(|_| is_from_peer));
    let hops = hops.and_then(|hops| hops.to_str().ok()?.parse().ok()).unwrap_or(0);
    let spill = match spilled {
        Some(kind) if kind == "warm" => Spill::WarmOnly,
        None if may_spill(&head) => Spill::Allowed,
        _ => Spill::Never,
    };
    let mut journey =
        Journey { app, cluster, head, tape: Tape::new(body), next, hops, spill, spills: 0 };
    match journey.travel().await {
        Ok(response) => response,
        Err(error) => journey.signed(crate::e2b::in_dialect(&journey.app, &journey.head, error)),
    }
}

impl Journey {
    async fn travel(&mut self) -> Result<Response> {
        let first = Target::of(&self.app, &self.head);
        // Enough for a host to be restarted, or to be given up and stood in for.
        let deadline = Instant::now() + 2 * self.cluster.settings.lease + Duration::from_secs(5);
        let mut redirect = None;
        for round in 0.. {
            let outcome = match (&redirect, &first) {
                (Some(subject), _) => self.reach_owner(subject, true).await?,
                (_, Target::Owner(subject)) => self.reach_owner(subject, false).await?,
                (_, Target::Lead { needs_templates }) => self.reach_lead(*needs_templates).await?,
                (_, Target::Signer) => self.reach_signer().await?,
                (_, Target::Here) => self.here(Visit::default()).await?,
            };
            let wait = match outcome {
                Outcome::Done(response) => return Ok(response),
                Outcome::Again(wait) => wait,
                Outcome::Redirect(subject) => {
                    redirect = Some(subject);
                    Duration::ZERO
                }
            };
            if Instant::now() > deadline {
                break;
            } else if !wait.is_zero() || round > 8 {
                tokio::time::sleep(wait.max(BETWEEN_TRIES / 10)).await;
            }
        }
        Err(Error::Unavailable("the host that this call needs is out of reach".into()).into())
    }

    fn request(&self) -> Result<Request> {
        let spent =
            || Error::Unavailable("the sandbox moved during the upload; send it again".into());
        Ok(Request::from_parts(self.head.clone(), self.tape.play().ok_or_else(spent)?))
    }

    fn signed(&self, mut response: Response) -> Response {
        let name =
            self.cluster.roster().own().and_then(|own| HeaderValue::try_from(&own.name).ok());
        response.headers_mut().remove(SERVED_BY);
        response.headers_mut().extend(name.map(|name| (HeaderName::from_static(SERVED_BY), name)));
        response
    }

    async fn here(&mut self, visit: Visit) -> Result<Outcome> {
        let mut request = self.request()?;
        request.extensions_mut().insert(self.spill);
        // A WebSocket's handler outlives the response.
        request.extensions_mut().insert(visit.clone());
        let response = self.next.clone().run(request).await;
        drop(visit);
        match response
            .extensions()
            .get::<ApiError>()
            .and_then(|error| error.elsewhere.as_deref().cloned())
        {
            None => Ok(Outcome::Done(self.signed(response))),
            Some(Destination::Owner(subject)) => Ok(Outcome::Redirect(subject)),
            Some(Destination::Peer { id, warm_only }) => self.spill_to(&id, warm_only).await,
            Some(Destination::Back) => {
                Ok(Outcome::Done(StatusCode::MISDIRECTED_REQUEST.into_response()))
            }
        }
    }

    /// `None` if it could not be sent.
    async fn pass(
        &mut self,
        host: &str,
        reason: &'static str,
        spill: Option<&'static str>,
    ) -> Result<Option<Response>> {
        let roster = self.cluster.roster();
        let Some(peer) = roster.get(host) else {
            // It has joined since the last heartbeat.
            self.cluster.beat_now().await;
            return Ok(None);
        };
        if peer.is_fading() {
            // If it hangs, the call could not be tried on the host that takes over.
            return Ok(None);
        }
        if self.hops >= MAX_HOPS {
            return Err(Error::Unavailable(
                "the hosts differ on whose call this is; try again".into(),
            )
            .into());
        }
        // Only the other host can tell whether its token is good.
        let has_token = self.head.headers.contains_key("x-access-token");
        if has_token || matches!(key_of(&self.app, &self.head), Ok(Some(_))) {
            self.head.extensions.get().inspect(|standing: &&Standing| standing.vouch());
        }
        let mut request = self.request()?;
        let headers = request.headers_mut();
        headers.insert(HOPS, u16::from(self.hops + 1).into());
        if let Some(kind) = spill {
            headers.insert(SPILL, HeaderValue::from_static(kind));
        }
        if self.app.has_tls {
            headers.insert("x-forwarded-proto", HeaderValue::from_static("https"));
        }
        match forward(&self.cluster, peer, request, reason == "owner" && !peer.is_lost()).await {
            Ok(response) => {
                metrics::counter!("simmer_forwarded_total", "reason" => reason).increment(1);
                Ok(Some(response))
            }
            Err(Failure::NotSent(_)) => Ok(None),
            Err(Failure::Lost(cause)) => {
                tracing::warn!(host = peer.name, cause, "a host was lost during a call");
                let message =
                    "the host was lost during this call, which may or may not have been done";
                Err(ApiError::new(StatusCode::BAD_GATEWAY, "host_unreachable", message))
            }
        }
    }

    async fn spill_to(&mut self, host: &str, warm_only: bool) -> Result<Outcome> {
        let response =
            self.pass(host, "spill", Some(if warm_only { "warm" } else { "room" })).await?;
        let refusals = [StatusCode::MISDIRECTED_REQUEST, StatusCode::TOO_MANY_REQUESTS];
        if let Some(response) = response.filter(|response| !refusals.contains(&response.status())) {
            return Ok(Outcome::Done(response));
        }
        self.cluster.roster().get(host).inspect(|peer| peer.pass_over());
        self.spills += 1;
        self.spill = if self.spills < MAX_SPILLS { self.spill } else { Spill::Never };
        Ok(Outcome::Again(Duration::ZERO))
    }

    /// `must_exist` is for what a handler has asked for, and would only ask for again.
    async fn reach_owner(&mut self, subject: &Subject, must_exist: bool) -> Result<Outcome> {
        let (app, roster) = (self.app.clone(), self.cluster.roster());
        // A host that was sent the call is the last resort, so it asks the store.
        let known = app.routing.known(subject).filter(|host| {
            self.hops == 0
                && !must_exist
                && !app.engine.holds(subject)
                && roster.get(host).is_some_and(|peer| peer.may_own())
        });
        let found = match known {
            Some(host) => Whereabouts::At(host),
            None => {
                let deleter = sandbox_deleter(&app, &self.head);
                let errand = Errand { was_chosen: self.hops > 0, deleted_by: deleter.as_deref() };
                app.engine.locate(&self.cluster, subject, errand).await?
            }
        };
        let host = match (found, subject) {
            (Whereabouts::Nowhere, Subject::Workspace(_, name)) if must_exist => {
                return Err(Error::no_such("workspace", name).into());
            }
            (Whereabouts::Nowhere, _) => return self.here(Visit::default()).await,
            (Whereabouts::Here(visit), _) => return self.here(visit).await,
            (Whereabouts::Moving, _) => return Ok(Outcome::Again(Duration::ZERO)),
            (Whereabouts::At(host), _) => host,
        };
        let response = self.pass(&host, "owner", None).await;
        let name = response.iter().flatten().next().and_then(|it| it.headers().get(SERVED_BY));
        let server = roster.others().find(|peer| name.is_some_and(|name| *name == *peer.name));
        app.routing.learn(subject, server.map(|peer| &*peer.id));
        Ok(response?.map_or(Outcome::Again(BETWEEN_TRIES), Outcome::Done))
    }

    async fn reach_lead(&mut self, needs_templates: bool) -> Result<Outcome> {
        let roster = self.cluster.roster();
        if self.hops == 0 && roster.lead() != self.cluster.id() {
            let response = self.pass(roster.lead(), "lead", None).await?;
            return Ok(response.map_or(Outcome::Again(BETWEEN_TRIES), Outcome::Done));
        }
        if needs_templates {
            self.app.engine.await_templates(|_| true, FETCH_WAIT).await;
        }
        self.here(Visit::default()).await
    }

    async fn reach_signer(&mut self) -> Result<Outcome> {
        let is_refused = |response: &Response| response.status() == StatusCode::UNAUTHORIZED;
        let own = self.here(Visit::default()).await?;
        if self.hops == 0 && matches!(&own, Outcome::Done(response) if is_refused(response)) {
            for peer in self.cluster.roster().others().filter(|peer| peer.may_own()) {
                if let Some(response) =
                    self.pass(&peer.id, "owner", None).await?.filter(|it| !is_refused(it))
                {
                    return Ok(Outcome::Done(response));
                }
            }
        }
        Ok(own)
    }
}
