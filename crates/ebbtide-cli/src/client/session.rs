//! One run's dealings with its servers: a connection to each, made again whenever it is lost, and
//! requests that are repeated until they succeed or patience ends.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderValue, Method, Request, header};
use tokio::sync::Mutex;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::budget::Budget;
use super::dial::{Dialer, resolve};
use super::fault::Fault;
use super::link::Link;
use super::progress::Progress;
use super::reply::Reply;
use super::report::Usage;
use super::{Origin, Url};
use crate::args::{ClientArgs, CommonArgs};
use crate::error::{Error, Kind, Result};
use crate::files::folder;
use crate::protocol::{Body, Entry, LISTING_VERSION, Listing, version_of};
use crate::{console, limits};

pub(super) const USER_AGENT: &str = concat!("ebbtide/", env!("CARGO_PKG_VERSION"));

pub(super) struct Session {
    pub(super) progress: Arc<Progress>,
    /// Fails every request, under way or yet to come.
    pub(super) interruption: CancellationToken,
    pub(super) budget: Budget,
    dialer: Dialer,
    peers: RefCell<HashMap<Origin, Rc<Mutex<Peer>>>>,
    /// What the connections that have been replaced did.
    retired: RefCell<Usage>,
    /// The latest failure, which explains a stall.
    trouble: RefCell<Option<Error>>,
    /// Held while a large listing is in memory.
    large_listing: Mutex<()>,
}

#[derive(Default)]
enum Peer {
    #[default]
    New,
    Reached(Link),
    /// Spares every later request the same wait for the same answer.
    Hopeless(Error),
}

/// Whether a request may carry the token, which is only for servers that the user named.
#[derive(Clone, Copy, PartialEq)]
enum Audience {
    Named,
    Stranger,
}

impl Session {
    pub(super) fn new(client: &ClientArgs, common: &CommonArgs) -> Result<Self> {
        Ok(Self {
            dialer: Dialer::new(client, common, ebbtide_h3::ALPN)?,
            progress: Progress::new(),
            interruption: CancellationToken::new(),
            budget: Budget::default(),
            peers: RefCell::default(),
            retired: RefCell::default(),
            trouble: RefCell::default(),
            large_listing: Mutex::default(),
        })
    }

    /// Repeats `attempt` until it succeeds, fails for good, or nothing has moved for too long.
    pub(super) async fn persist<T>(
        &self,
        mut attempt: impl AsyncFnMut() -> Result<T, Fault>,
    ) -> Result<T> {
        let attempts = async {
            let (mut fruitless, mut refusals) = (0, 0);
            loop {
                let before = self.progress.bytes();
                let (error, outage) = match attempt().await {
                    Ok(value) => return Ok(value),
                    // Over TCPLS, a refusal comes only after the handshake.
                    Err(fault) if fault.is_refusal() && refusals < limits::REFUSALS => {
                        refusals += 1;
                        sleep(limits::MIN_BACKOFF).await;
                        continue;
                    }
                    Err(Fault::Final(error)) => return Err(error),
                    Err(Fault::Lost(error)) => (error, self.progress.bytes() > 0),
                    Err(Fault::Broken(error)) => (error, false),
                };
                fruitless = if self.progress.bytes() > before {
                    1
                } else {
                    fruitless + 1
                };
                if fruitless >= limits::ATTEMPTS && !outage {
                    return Err(error);
                }
                console::detail(format_args!("trying again: {error}"));
                self.trouble.replace(Some(error));
                sleep(backoff(fruitless)).await;
            }
        };
        tokio::select! {
            biased;
            () = self.interruption.cancelled() => Err(Error::interrupted()),
            outcome = attempts => outcome.inspect(|_| self.progress.touch()),
            limit = self.progress.stalled(self.dialer.patience.stall) => {
                let cause = self.trouble.borrow().as_ref().map(|error| format!(" ({error})"));
                let message = format!(
                    "timed out after {} s without progress{}; run this again to resume, or raise --timeout",
                    limit.as_secs_f64(),
                    cause.unwrap_or_default(),
                );
                Err(Error::new(Kind::Timeout, message))
            }
        }
    }

    /// Resolves once a server has had ample time to hash or sync `size` bytes, and has not answered.
    pub(super) async fn overdue(&self, url: &Url, size: u64) -> Fault {
        let Some(stall) = self.dialer.patience.stall else {
            return std::future::pending().await;
        };
        sleep(stall + Duration::from_secs(size / limits::SLOW_DISK_RATE)).await;
        let message =
            format!("timed out waiting for {url} to be confirmed; run this again to resume");
        Error::new(Kind::Timeout, message).into()
    }

    /// A request with a body, which cannot follow a redirect.
    pub(super) async fn put(
        &self,
        url: &Url,
        headers: HeaderMap,
        body: Body,
    ) -> Result<Reply, Fault> {
        self.send(Method::PUT, url, headers, body, Audience::Named)
            .await
    }

    /// A GET or HEAD, following redirects.
    pub(super) async fn fetch(
        &self,
        method: Method,
        start: &Url,
        headers: HeaderMap,
    ) -> Result<Reply, Fault> {
        let (mut url, mut audience) = (start.clone(), Audience::Named);
        for _ in 0..=limits::REDIRECTS {
            let reply = self
                .send(
                    method.clone(),
                    &url,
                    headers.clone(),
                    Body::default(),
                    audience,
                )
                .await?;
            let location = match (reply.status.as_u16(), reply.headers.get(header::LOCATION)) {
                (301..=303 | 307 | 308, Some(location)) => location.as_bytes(),
                _ => return Ok(reply),
            };
            url = url.join(location).map_err(|cause| {
                let location = String::from_utf8_lossy(location);
                let message =
                    format!("{url} redirects to {location}, but {cause}; use another URL");
                Error::new(Kind::Http, message)
            })?;
            console::detail(format_args!("redirected to {url}"));
            // For good: a stranger must not choose what the token is used for back home either.
            if url.origin != start.origin {
                audience = Audience::Stranger;
                self.check_room_for(start, &url.origin)?;
            }
        }
        let message = format!(
            "{start} redirects more than {} times; use another URL",
            limits::REDIRECTS
        );
        Err(Error::new(Kind::Http, message).into())
    }

    fn check_room_for(&self, start: &Url, server: &Origin) -> Result<()> {
        let peers = self.peers.borrow();
        if peers.len() < limits::SERVERS || peers.contains_key(server) {
            return Ok(());
        }
        let message = format!(
            "{start} redirects to {server}, after {} other servers; fetch fewer files at once",
            peers.len()
        );
        Err(Error::new(Kind::Http, message))
    }

    /// A folder's entries, each with a name that is safe to join to a path.
    pub(super) async fn list(&self, url: &Url) -> Result<Vec<Entry>> {
        let unusable = |what: &str| Error::new(Kind::Protocol, format!("{url} {what}"));
        let mut json = self
            .listing_within(url, limits::SHARED_LISTING_BYTES)
            .await?;
        let _turn;
        if json.is_none() {
            // Asking again, rather than pausing, leaves no unread data to clog the connection.
            _turn = self.large_listing.lock().await;
            json = self.listing_within(url, limits::LISTING_BYTES).await?;
        }
        let json = json.ok_or_else(|| unusable("has too large a listing; split the folder"))?;
        self.budget.check_listing(&json)?;
        let listing = serde_json::from_slice::<Listing>(&json).ok();
        let Some(listing) = listing.filter(|listing| listing.version == LISTING_VERSION) else {
            return Err(unusable(match version_of(&json) {
                Some(version) if version > LISTING_VERSION => {
                    "lists folders in a newer format; upgrade ebbtide"
                }
                _ => "gives no folder listing; -r needs a folder on `ebbtide serve`",
            }));
        };
        self.budget.charge(listing.entries.len(), json.len());
        self.budget.check()?;
        match listing
            .entries
            .iter()
            .map(Entry::name)
            .find(|name| !folder::is_plain_name(name))
        {
            Some(name) => Err(unusable(&format!(
                "lists the unsafe name '{:.80}'; do not trust this server",
                name.to_string_lossy()
            ))),
            None => Ok(listing.entries),
        }
    }

    /// `None` if the listing has more than `limit` bytes.
    async fn listing_within(&self, url: &Url, limit: usize) -> Result<Option<Vec<u8>>> {
        let json = self.persist(async || {
            let accept = HeaderValue::from_static("application/json");
            let headers = HeaderMap::from_iter([(header::ACCEPT, accept)]);
            let mut reply = self.fetch(Method::GET, url, headers).await?;
            if !reply.status.is_success() {
                return Err(reply.refusal().await);
            }
            let mut json = Vec::new();
            while let Some(chunk) = reply
                .chunk()
                .await?
                .filter(|_| reply.has_media_type("application/json"))
            {
                if json.len() + chunk.len() > limit {
                    return Ok(None);
                }
                self.budget.check_room(json.len())?;
                json.extend_from_slice(&chunk);
                self.progress.touch();
            }
            Ok(Some(json))
        });
        json.await
    }

    pub(super) fn usage(&self) -> Usage {
        let mut usage = self.retired.borrow().clone();
        for peer in self.peers.borrow().values() {
            if let Ok(Peer::Reached(link)) = peer.try_lock().as_deref() {
                usage.absorb(link.usage());
            }
        }
        usage.psp = self.dialer.psp_counters();
        usage
    }

    pub(super) async fn close(&self) {
        self.dialer.close(ebbtide_h3::Code::NO_ERROR.into()).await;
    }

    async fn send(
        &self,
        method: Method,
        url: &Url,
        mut headers: HeaderMap,
        body: Body,
        audience: Audience,
    ) -> Result<Reply, Fault> {
        headers.insert(header::USER_AGENT, HeaderValue::from_static(USER_AGENT));
        // Without this field, any coding would do (RFC 9110, section 12.5.3).
        headers.insert(
            header::ACCEPT_ENCODING,
            HeaderValue::from_static("identity"),
        );
        if let (Some(token), Audience::Named) = (&self.dialer.token, audience) {
            headers.insert(header::AUTHORIZATION, token.authorization());
        }
        let mut request = Request::new(body);
        *request.method_mut() = method;
        *request.headers_mut() = headers;
        *request.uri_mut() = url.to_uri().map_err(|error| {
            Error::new(
                Kind::Http,
                format!("cannot request {url}: {error}; check the URL"),
            )
        })?;
        match self.link(&url.origin).await?.send(request).await {
            Ok(response) => Ok(Reply::new(url.clone(), response)),
            Err(error) => Err(Fault::of_request(&url.origin, &*error)),
        }
    }

    /// The connection to `server`. One caller makes it while the others wait.
    async fn link(&self, server: &Origin) -> Result<Link> {
        let peer = self
            .peers
            .borrow_mut()
            .entry(server.clone())
            .or_default()
            .clone();
        let mut peer = peer.lock().await;
        let made = match &*peer {
            Peer::Hopeless(error) => return Err(error.clone()),
            Peer::Reached(link) if link.is_open() => return Ok(link.clone()),
            Peer::Reached(_) => self.reconnect(server).await,
            Peer::New => {
                let race = async |addresses: &[_]| self.dialer.race(server, addresses).await;
                self.progress.excused(self.dialer.first(server, race)).await
            }
        };
        let before = match &*peer {
            Peer::Reached(link) => link.fallback(),
            _ => None,
        };
        let fallback = made.as_ref().ok().and_then(Link::fallback);
        if let Some(news) =
            fallback.filter(|news| self.dialer.has_choice() && before.as_ref() != Some(news))
        {
            console::note(format_args!("no QUIC from {server}; {news}"));
        }
        let next = made.clone().map_or_else(Peer::Hopeless, Peer::Reached);
        if let Peer::Reached(old) = std::mem::replace(&mut *peer, next) {
            self.retired.borrow_mut().absorb(old.usage());
        }
        made
    }

    /// Goes on until [`Self::persist`] gives up.
    async fn reconnect(&self, server: &Origin) -> Result<Link> {
        if !console::is_verbose() && self.progress.bytes() > 0 {
            console::note(format_args!(
                "lost the connection to {server}; reconnecting"
            ));
        }
        let mut failures = 0;
        loop {
            let outcome = match resolve(server).await {
                Ok(addresses) => self.dialer.race(server, &addresses).await,
                Err(error) => Err(Fault::Lost(error)),
            };
            match outcome {
                Ok(link) => return Ok(link),
                Err(Fault::Final(error)) => return Err(error),
                Err(fault) => self.trouble.replace(Some(fault.into_error())),
            };
            failures += 1;
            sleep(backoff(failures)).await;
        }
    }
}

pub(super) fn backoff(failures: u32) -> Duration {
    limits::MIN_BACKOFF
        .saturating_mul(2u32.saturating_pow(failures - 1))
        .min(limits::MAX_BACKOFF)
}

#[cfg(test)]
mod tests;
