//! Getting a call to the host that can serve it, however things move meanwhile.
//!
//! A call is tried again only when it is certain that nothing of it was done.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{HeaderName, HeaderValue, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use simmer_cluster::{Cluster, Failure, HOPS, LocalGuard, Location, Lookup, Membership};
use simmer_common::{Error, Subject};
use simmer_judge::Language;
use simmer_pool::Wants;
use simmer_runtime::Lifetime;
use simmer_snapshotter::Distribution;

use super::follow::OverLink;
use super::forward::forward;
use super::replay::ReplayBody;
use super::target::{Needs, Target};
use crate::App;
use crate::call::{About, MAX_JSON, check_declared_length, parse_json};
use crate::connection_limit::mark_trusted;
use crate::dispatch::Address;
use crate::e2b::template_name;
use crate::error::{ApiError, Code, Result};
use crate::guard::{key_of, volume_token};
use crate::headers::header_text;

/// This header names the host that served a call.
const SERVED_BY: &str = "x-simmer-host";
/// A call that was spilled has this header, with `warm` or `room`.
const SPILL: &str = "x-simmer-spill";
const MAX_HOPS: u8 = 4;
const MAX_SPILLS: u8 = 2;
const BETWEEN_TRIES: Duration = Duration::from_millis(100);
const FETCH_WAIT: Duration = Duration::from_secs(25);
const BODY_WITHIN: Duration = Duration::from_secs(30);

/// What may become of a call that needs a new sandbox when the pool here is empty.
#[derive(Clone, Copy, PartialEq)]
enum Spill {
    /// It may be offered to this many more hosts.
    Allowed(u8),
    /// It was spilled here, and goes back unless a member is warm.
    WarmOnly,
}

struct RoutedRequest<'a> {
    app: &'a Arc<App>,
    cluster: &'a Cluster,
    membership: &'a Arc<Membership>,
    address: &'a Address,
    head: Parts,
    body: ReplayBody,
    team_id: Option<String>,
    /// The number of hosts before this one.
    hops: u8,
    spill: Spill,
}

enum Outcome {
    Done(Response),
    /// The request's host must be looked for again, after this long.
    Again(Duration),
    /// The request belongs with this subject's owner.
    Follow {
        subject: Subject,
        must_exist: bool,
    },
}

pub async fn route(
    app: &Arc<App>,
    cluster: &Cluster,
    address: &Address,
    mut head: Parts,
    body: Body,
) -> Response {
    let is_from_peer = head.extensions.get::<OverLink>().is_some();
    let [hops, spilled] =
        [HOPS, SPILL].map(|name| head.headers.remove(name).filter(|_| is_from_peer));
    let hops = hops.and_then(|hops| hops.to_str().ok()?.parse().ok()).unwrap_or(0);
    let spill = match spilled {
        Some(kind) if kind == "warm" => Spill::WarmOnly,
        Some(_) => Spill::Allowed(0),
        None => Spill::Allowed(MAX_SPILLS),
    };
    let key = key_of(app, &head).ok().flatten().or_else(|| Some(volume_token(app, &head)?.key));
    let team_id = key.map(|key| key.team_id);
    let (membership, body) = (&cluster.membership, ReplayBody::new(body));
    let mut request =
        RoutedRequest { app, cluster, membership, address, head, body, team_id, hops, spill };
    request.deliver().await.unwrap_or_else(|error| request.signed(address.render(error)))
}

impl RoutedRequest<'_> {
    async fn deliver(&mut self) -> Result<Response> {
        let (mut target, mut must_exist) =
            (Target::of(self.app, self.address, self.team_id.as_deref()), false);
        // This is enough for a host to be restarted, or to be given up and stood in for.
        let deadline = Instant::now() + 2 * self.membership.settings.lease + Duration::from_secs(5);
        for round in 0.. {
            let outcome = match &target {
                Target::Owner(subject) => self.reach_owner(subject, must_exist).await?,
                Target::Lead { needs_templates } => self.reach_lead(*needs_templates).await?,
                Target::Signer => self.reach_signer().await?,
                Target::New => self.place_new().await?,
                Target::Here => self.here(LocalGuard::default()).await?,
            };
            let wait = match outcome {
                Outcome::Done(response) => return Ok(response),
                Outcome::Again(wait) => wait,
                Outcome::Follow { subject, must_exist: is_needed } => {
                    (target, must_exist) = (Target::Owner(subject), is_needed);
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
        Ok(Request::from_parts(self.head.clone(), self.body.read().ok_or_else(spent)?))
    }

    fn signed(&self, mut response: Response) -> Response {
        let name =
            self.membership.roster().own().and_then(|own| HeaderValue::try_from(&own.name).ok());
        response.headers_mut().remove(SERVED_BY);
        response.headers_mut().extend(name.map(|name| (HeaderName::from_static(SERVED_BY), name)));
        response
    }

    async fn here(&self, guard: LocalGuard) -> Result<Outcome> {
        let mut request = self.request()?;
        // A WebSocket's handler outlives the response.
        request.extensions_mut().insert(guard.clone());
        let served = self.address.serve(self.app, request).await;
        drop(guard);
        match served {
            Err(ApiError { moved: Some(subject), .. }) => {
                Ok(Outcome::Follow { subject: *subject, must_exist: true })
            }
            served => Ok(Outcome::Done(self.signed(served?))),
        }
    }

    /// Gives `None` if it could not be sent.
    async fn pass(
        &self,
        host: &str,
        reason: &'static str,
        spill: Option<&'static str>,
    ) -> Result<Option<Response>> {
        let roster = self.membership.roster();
        let Some(peer) = roster.get(host) else {
            // It has joined since the last heartbeat.
            self.membership.beat_now().await;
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
        if has_token || self.team_id.is_some() {
            mark_trusted(&self.head.extensions);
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
        match forward(self.membership, peer, request, reason == "owner" && !peer.is_lost()).await {
            Ok(response) => {
                metrics::counter!("simmer_forwarded_total", "reason" => reason).increment(1);
                Ok(Some(response))
            }
            Err(Failure::NotSent(_)) => Ok(None),
            Err(Failure::Lost(cause)) => {
                tracing::warn!(host = peer.name, cause, "a host was lost during a call");
                let message =
                    "the host was lost during this call, which may or may not have been done";
                Err(ApiError::new(Code::HostUnreachable, message))
            }
        }
    }

    /// A body that cannot be read says nothing here. Its handler will refuse it.
    async fn needs(&self, is_json: bool) -> Needs {
        let read = async {
            check_declared_length(&self.head, MAX_JSON as u64, "").ok().filter(|()| is_json)?;
            parse_json(&axum::body::to_bytes(self.body.read()?, MAX_JSON).await.ok()?).ok()
        };
        tokio::time::timeout(BODY_WITHIN, read).await.ok().flatten().unwrap_or_default()
    }

    /// Sends a call to the workspace that it needs, or else to a host that can serve it soon.
    async fn place_new(&mut self) -> Result<Outcome> {
        let (app, here) = (self.app, LocalGuard::default());
        let (Ok(matched), Some(team_id)) = (&self.address.route, self.team_id.clone()) else {
            return self.here(here).await;
        };
        let (about, roster) = (matched.route.about, self.membership.roster());
        let needs = self.needs(matched.route.takes_json).await;
        let volume = needs.volumes.into_iter().flatten().next().map(|it| it.name);
        let writable =
            needs.mounts.into_iter().find(|it| it.version.is_none()).map(|it| it.workspace);
        if let Some(name) = needs
            .workspace
            .or(writable)
            .or(volume)
            .filter(|name| simmer_snapshotter::check_name(&name.to_ascii_lowercase()).is_ok())
        {
            return Ok(Outcome::Follow {
                subject: Subject::Workspace(team_id, name),
                must_exist: false,
            });
        }
        let is_repeat = header_text(&self.head, "idempotency-key")
            .is_some_and(|key| app.registry.made_with(&team_id, key).is_some());
        if about == About::NewWorkspace || is_repeat || self.spill == Spill::Allowed(0) {
            return self.here(here).await;
        }
        let name = app.templates.name_or_default(needs.template.as_deref().map(template_name));
        let template =
            app.templates.ready(&team_id, &name).filter(|_| needs.from_snapshot.is_none());
        let (is_draining, is_lasting) = (self.membership.is_draining(), about != About::Run);
        let lifetime = if is_lasting { Lifetime::Lasting } else { app.pools.lifetime_for_call() };
        let wants = Wants {
            language: needs.language.as_deref().and_then(Language::interpreter_for),
            network: is_lasting,
            secrets: false,
            lifetime,
            durable: is_lasting,
        };
        let pool = template.and_then(|template| app.pools.of(&template).ok());
        if let Some(pool) = pool.filter(|pool| is_draining || !pool.has_member(wants)) {
            let warmest = roster.warmest(&pool.template().tagged_key());
            if (warmest.is_some() || self.spill == Spill::WarmOnly) && !is_draining {
                pool.note_demand(wants);
            }
            if self.spill == Spill::WarmOnly {
                return Ok(Outcome::Done(StatusCode::MISDIRECTED_REQUEST.into_response()));
            } else if let Some(peer) = warmest {
                return self.spill_to(&peer.id, "warm").await;
            }
        }
        let roomiest = roster.roomiest().filter(|_| self.spill != Spill::WarmOnly);
        if let Some(peer) = roomiest.filter(|_| is_draining) {
            return self.spill_to(&peer.id, "room").await;
        }
        match (self.here(here).await, roomiest) {
            (Err(ApiError { code: Code::Overloaded, .. }), Some(peer)) => {
                self.spill_to(&peer.id, "room").await
            }
            (outcome, _) => outcome,
        }
    }

    async fn spill_to(&mut self, host: &str, kind: &'static str) -> Result<Outcome> {
        let response = self.pass(host, "spill", Some(kind)).await?;
        let refusals = [StatusCode::MISDIRECTED_REQUEST, StatusCode::TOO_MANY_REQUESTS];
        if let Some(response) = response.filter(|response| !refusals.contains(&response.status())) {
            return Ok(Outcome::Done(response));
        }
        if let Some(peer) = self.membership.roster().get(host) {
            peer.pass_over();
        }
        if let Spill::Allowed(left) = &mut self.spill {
            *left = left.saturating_sub(1);
        }
        Ok(Outcome::Again(Duration::ZERO))
    }

    /// `must_exist` is for what a handler has missed, and would only miss again.
    async fn reach_owner(&mut self, subject: &Subject, must_exist: bool) -> Result<Outcome> {
        let (routes, locator, roster) =
            (&self.app.routing.routes, &self.cluster.locator, self.membership.roster());
        // A host that was sent the call is the last resort, so it asks the store.
        let known = routes.get(subject).filter(|host| {
            self.hops == 0
                && !must_exist
                && !locator.holds(subject)
                && roster.get(host).is_some_and(|peer| peer.may_own())
        });
        let route = self
            .address
            .route
            .as_ref()
            .ok()
            .filter(|_| self.address.preview.is_none())
            .map(|it| &it.route);
        let found = match known {
            Some(host) => Location::At(host),
            None => {
                let deleted_by =
                    self.team_id.as_deref().filter(|_| route.is_some_and(|it| it.deletes_subject));
                locator.locate(subject, Lookup { was_chosen: self.hops > 0, deleted_by }).await?
            }
        };
        let may_create =
            route.is_some_and(|it| it.method == Method::POST || it.method == Method::PUT);
        let host = match (found, subject) {
            (Location::Nowhere, Subject::Workspace(_, name)) if must_exist => {
                return Err(Error::no_such("workspace", name).into());
            }
            (Location::Nowhere, Subject::Tenant(..)) if may_create => {
                return self.place_new().await;
            }
            (Location::Nowhere, _) => return self.here(LocalGuard::default()).await,
            (Location::Here(guard), _) => return self.here(guard).await,
            (Location::Moving, _) => return Ok(Outcome::Again(Duration::ZERO)),
            (Location::At(host), _) => host,
        };
        let response = self.pass(&host, "owner", None).await;
        let name = response.iter().flatten().next().and_then(|it| it.headers().get(SERVED_BY));
        match roster.others().find(|peer| name.is_some_and(|name| *name == *peer.name)) {
            Some(server) => routes.insert(subject.clone(), server.id.clone()),
            None => drop(routes.remove(subject)),
        }
        Ok(response?.map_or(Outcome::Again(BETWEEN_TRIES), Outcome::Done))
    }

    async fn reach_lead(&self, needs_templates: bool) -> Result<Outcome> {
        let roster = self.membership.roster();
        if self.hops == 0 && roster.lead() != self.membership.id() {
            let response = self.pass(roster.lead(), "lead", None).await?;
            return Ok(response.map_or(Outcome::Again(BETWEEN_TRIES), Outcome::Done));
        }
        if needs_templates {
            self.cluster.templates.wait_for(&|_| true, FETCH_WAIT).await;
        }
        self.here(LocalGuard::default()).await
    }

    async fn reach_signer(&self) -> Result<Outcome> {
        let own = self.here(LocalGuard::default()).await;
        if self.hops == 0 && matches!(own, Err(ApiError { code: Code::AuthFailed, .. })) {
            for peer in self.membership.roster().others().filter(|peer| peer.may_own()) {
                let response = self.pass(&peer.id, "owner", None).await?;
                if let Some(response) =
                    response.filter(|it| it.status() != StatusCode::UNAUTHORIZED)
                {
                    return Ok(Outcome::Done(response));
                }
            }
        }
        own
    }
}
