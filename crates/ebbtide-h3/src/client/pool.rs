use std::{
    collections::HashMap,
    fmt, mem,
    net::SocketAddr,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll},
    time::Duration,
};

use ebbtide::Endpoint;
use http::{Request, Response, Uri, uri::Scheme};
use tokio::{net::lookup_host, sync::OnceCell, task::JoinSet, time::timeout};

use super::{ClientConnection, Content, Outgoing};
use crate::{Body, BoxError, Config, Error, ErrorKind, limits, lock};

/// The head start of each address over the next, as RFC 8305 section 5 recommends.
const CONNECT_STAGGER: Duration = Duration::from_millis(250);

/// Sends requests to any `https` origin, keeping one connection to each. Clones share them.
///
/// It replaces a connection that has closed or is going away. A request that the server did not
/// act on is sent again, unless some of its body had been taken.
///
/// ```
/// # async fn example(mut config: ebbtide::ClientConfig) -> Result<(), Box<dyn std::error::Error>> {
/// use ebbtide_h3::{ALPN, Client, Config};
///
/// config.alpn(&[ALPN]);
/// let endpoint = ebbtide::Endpoint::client("[::]:0".parse()?)?;
/// endpoint.set_default_client_config(config);
///
/// let client = Client::new(endpoint, Config::default());
/// let response = client.get("https://example.org/".parse()?).await?;
/// let page = response.into_body().bytes(1 << 20).await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Client(Arc<Pool>);

struct Pool {
    endpoint: Endpoint,
    config: Config,
    origins: Mutex<HashMap<(String, u16), Arc<Slot>>>,
}

/// One attempt to connect, whose outcome all the requests that waited for it share.
type Slot = OnceCell<Result<ClientConnection, Error>>;

impl Client {
    /// A client that connects with the endpoint's default client configuration, which must list
    /// [`ALPN`](crate::ALPN).
    pub fn new(endpoint: Endpoint, config: Config) -> Self {
        Self(Arc::new(Pool {
            endpoint,
            config,
            origins: Mutex::default(),
        }))
    }

    /// Sends a GET request.
    pub async fn get(&self, uri: Uri) -> Result<Response<Body>, Error> {
        let mut request = Request::new(Body::empty());
        *request.uri_mut() = uri;
        self.send(request).await
    }

    /// Sends a request to the origin of its URI. See [`ClientConnection::send`].
    pub async fn send<B>(&self, request: Request<B>) -> Result<Response<Body>, Error>
    where
        B: http_body::Body + Send + 'static,
        B::Error: Into<BoxError>,
    {
        let mut request = Outgoing::new(request)?;
        let mut attempts = 1;
        loop {
            let connection = self.connection(&request.head.uri).await?;
            match connection.send_outgoing(&mut request).await {
                Err(error)
                    if error.is_unprocessed()
                        && !matches!(request.content, Content::Taken)
                        && attempts < limits::REQUEST_ATTEMPTS =>
                {
                    attempts += 1;
                }
                result => return result,
            }
        }
    }

    /// The connection to the origin of `uri`, made if there is none.
    pub async fn connection(&self, uri: &Uri) -> Result<ClientConnection, Error> {
        let host = uri.host().filter(|_| uri.scheme() == Some(&Scheme::HTTPS));
        let host = host.ok_or_else(|| {
            Error::new(
                ErrorKind::InvalidMessage,
                "the URI must start with https://",
            )
        })?;
        let port = match uri
            .authority()
            .and_then(|authority| authority.as_str().rsplit_once(host))
        {
            Some((_, "" | ":")) => Some(443),
            _ => uri.port_u16(),
        };
        let port =
            port.ok_or_else(|| Error::new(ErrorKind::InvalidMessage, "the URI's port is invalid"))?;
        let host = host.trim_matches(['[', ']']);

        let slot = self.slot((host.to_ascii_lowercase(), port));
        let connect = async || {
            let connection = self.connect(host, port).await.map_err(Error::unprocessed)?;
            Ok(ClientConnection::new(connection, self.0.config.clone()))
        };
        slot.get_or_init(connect).await.clone()
    }

    /// Shuts down every current connection. See [`ClientConnection::shutdown`].
    pub async fn shutdown(&self) {
        let origins = mem::take(&mut *lock(&self.0.origins));
        let mut closing = JoinSet::new();
        for connection in origins.values().filter_map(|slot| slot.get()?.clone().ok()) {
            closing.spawn(async move { connection.shutdown().await });
        }
        while closing.join_next().await.is_some() {}
    }

    fn slot(&self, origin: (String, u16)) -> Arc<Slot> {
        let is_live = |slot: &Arc<Slot>| match slot.get() {
            Some(outcome) => outcome.as_ref().is_ok_and(ClientConnection::is_open),
            None => Arc::strong_count(slot) > 1,
        };
        let mut origins = lock(&self.0.origins);
        if let Some(slot) = origins.get(&origin).filter(|slot| is_live(slot)) {
            return slot.clone();
        }
        origins.retain(|_, slot| is_live(slot));
        origins.entry(origin).or_default().clone()
    }

    /// Races the host's addresses, each with a head start over the next (RFC 8305).
    async fn connect(&self, host: &str, port: u16) -> Result<ebbtide::Connection, Error> {
        let addresses = lookup_host((host, port)).await.map_err(|error| {
            Error::with_source(ErrorKind::Connect, "cannot resolve the host", error)
        })?;
        let addresses = interleave_families(addresses.collect());
        // 0-RTT returns before the address has answered, so it would win every race.
        let early = addresses.len() == 1;

        let mut failure = Error::new(ErrorKind::Connect, "the host has no address");
        let mut attempts = JoinSet::new();
        let mut addresses = addresses.into_iter();
        loop {
            if let Some(address) = addresses.next() {
                attempts.spawn(handshake(
                    self.0.endpoint.clone(),
                    address,
                    host.to_owned(),
                    early,
                ));
            }
            match timeout(CONNECT_STAGGER, attempts.join_next()).await {
                Ok(Some(Ok(Ok(connection)))) => return Ok(connection),
                // An answer, such as a bad certificate, says more than another address's silence.
                Ok(Some(Ok(Err(error)))) if weight(&error) >= weight(&failure) => failure = error,
                Ok(None) => return Err(failure),
                _ => {}
            }
        }
    }
}

impl<B> tower_service::Service<Request<B>> for Client
where
    B: http_body::Body + Send + 'static,
    B::Error: Into<BoxError>,
{
    type Response = Response<Body>;
    type Error = Error;
    type Future = Pin<Box<dyn Future<Output = Result<Response<Body>, Error>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let client = self.clone();
        Box::pin(async move { client.send(request).await })
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client")
            .field("config", &self.0.config)
            .finish_non_exhaustive()
    }
}

async fn handshake(
    endpoint: Endpoint,
    address: SocketAddr,
    host: String,
    early: bool,
) -> Result<ebbtide::Connection, Error> {
    let mut connecting = endpoint.connect(address, &host).map_err(|error| {
        Error::with_source(ErrorKind::Connect, "cannot start a connection", error)
    })?;
    if early {
        match connecting.into_0rtt().await {
            Ok(connection) => return Ok(connection),
            Err(unchanged) => connecting = unchanged,
        }
    }
    connecting.await.map_err(Error::handshake_failed)
}

fn weight(error: &Error) -> u8 {
    match error.connection_error() {
        None => 0,
        Some(ebbtide::ConnectionError::TimedOut(_)) => 1,
        Some(_) => 2,
    }
}

/// Alternates IPv4 and IPv6, starting with the resolver's first choice, and keeps the first few.
fn interleave_families(addresses: Vec<SocketAddr>) -> Vec<SocketAddr> {
    let mut ranks = [0, 0];
    let mut ranked: Vec<_> = (addresses.into_iter())
        .map(|address| {
            let rank = &mut ranks[usize::from(address.is_ipv6())];
            *rank += 1;
            (*rank, address)
        })
        .collect();
    ranked.sort_by_key(|&(rank, _)| rank);
    ranked.truncate(limits::CONNECT_ADDRESSES);
    ranked.into_iter().map(|(_, address)| address).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn address_families_take_turns() {
        let parse = |text: &str| {
            text.split(' ')
                .map(|a| a.parse().unwrap())
                .collect::<Vec<SocketAddr>>()
        };
        assert_eq!(
            interleave_families(parse("[::1]:1 [::1]:2 [::1]:3 127.0.0.1:4")),
            parse("[::1]:1 127.0.0.1:4 [::1]:2 [::1]:3")
        );
    }

    #[test]
    fn few_of_a_names_many_addresses_are_tried_but_both_families_are() {
        let many = (1..100).map(|port| SocketAddr::from(([127, 0, 0, 1], port)));
        let tried = interleave_families(many.chain("[::1]:1".parse()).collect());
        assert!(tried.len() == 8 && tried[1].is_ipv6());
    }
}
