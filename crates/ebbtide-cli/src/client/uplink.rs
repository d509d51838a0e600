//! The connection under a client's tunnels, which is replaced whenever it fails or falls silent.

use std::cell::{Cell, RefCell};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ebbtide::{Carrier, Connection, TransportConfig};
use ebbtide_h3::{ClientConnection, Code, Config};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::dial::{Dialer, resolve};
use super::opener::Opener;
use super::session::backoff;
use super::{Origin, PathSpec, Url};
use crate::args::{ClientArgs, CommonArgs};
use crate::error::{Error, Kind, Result};
use crate::tunnel::Status;
use crate::{console, limits, transport, tuning};

/// Checks for silence in the time that makes a connection count as silent.
const CHECKS: u32 = 5;

pub(crate) struct Uplink {
    dialer: Dialer,
    server: Origin,
    /// From the last look-up that worked. The resolver may itself be behind the tunnel.
    addresses: RefCell<Vec<SocketAddr>>,
    is_dialling: Cell<bool>,
    /// The server's addresses that `--path` names.
    named: Vec<SocketAddr>,
    /// In use, or silent and still hoped for.
    latest: RefCell<Option<Connection>>,
    /// How long an outage may last. Unless the user says so, a tunnel never gives up.
    outage: Option<Duration>,
    /// Empty during an outage.
    current: watch::Sender<Option<ClientConnection>>,
    status: Arc<Status>,
}

impl Uplink {
    pub(crate) fn new(
        url: &Url,
        client: &ClientArgs,
        common: &CommonArgs,
        tune: impl FnOnce(&mut TransportConfig),
        status: Arc<Status>,
    ) -> Result<Self> {
        if url.name().is_some() {
            return Err(Error::usage(format!(
                "a tunnel's URL names only the server; use https://{}",
                url.origin
            )));
        }
        Ok(Self {
            dialer: Dialer::for_tunnels(client, common, tune)?,
            server: url.origin.clone(),
            addresses: RefCell::default(),
            is_dialling: false.into(),
            latest: RefCell::default(),
            named: client.paths.iter().filter_map(PathSpec::remote).collect(),
            outage: client.timeout.filter(|limit| !limit.is_zero()),
            current: watch::Sender::new(None),
            status,
        })
    }

    /// Makes the first connection. Any failure of that one is the user's to mend.
    pub(crate) async fn connect(&self) -> Result<Connection> {
        let attempt = async |addresses: &[SocketAddr]| {
            self.addresses.replace(addresses.to_vec());
            self.dialer.connection(&self.server, addresses).await
        };
        let connection = self.dialer.first(&self.server, attempt).await?;
        self.current
            .send_replace(Some(self.adopt(connection.clone())));
        Ok(connection)
    }

    /// Keeps a connection from then on, unless an outage outlasts `--timeout`.
    pub(crate) async fn maintain(&self) -> Error {
        let server = &self.server;
        loop {
            let link = self.current.borrow().clone().expect("it has connected");
            let trouble = self.trouble(&link).await;
            self.current.send_replace(None);
            console::note(format_args!("{server} {trouble}; reconnecting"));
            self.is_dialling.set(true);
            // The old connection is the better one to have back, since its streams go on.
            let next = tokio::select! {
                () = self.revived(&link) => {
                    console::note(format_args!("{server} answers again"));
                    link
                }
                connection = self.redial() => self.adopt(connection),
                () = sleep(self.outage.unwrap_or_default()), if self.outage.is_some() => {
                    let seconds = self.outage.unwrap_or_default().as_secs_f64();
                    let message = format!(
                        "no connection to {server} for {seconds} s; check the network and the \
                         server, or drop --timeout to keep trying"
                    );
                    return Error::new(Kind::Timeout, message);
                }
            };
            self.is_dialling.set(false);
            self.current.send_replace(Some(next));
        }
    }

    pub(crate) fn opener(&self) -> Opener {
        let authorization = self
            .dialer
            .token
            .as_ref()
            .map(|token| token.authorization());
        Opener::new(self.server.clone(), authorization, self.current.subscribe())
    }

    /// Where this client now sends to the server. Anyone can forge a look-up, so its addresses count
    /// only while they are being dialled.
    pub(crate) fn server_ips(&self) -> Vec<IpAddr> {
        let mut all = self.named.clone();
        if let Some(connection) = &*self.latest.borrow() {
            all.push(connection.remote_address());
            all.extend(connection.paths().iter().map(|path| path.remote));
        }
        if self.is_dialling.get() {
            all.extend(self.addresses.borrow().iter().take(limits::PATHS));
        }
        all.iter()
            .map(|address| address.ip().to_canonical())
            .collect()
    }

    pub(crate) async fn close(&self) {
        self.dialer.close(Code::NO_ERROR.into()).await;
    }

    fn adopt(&self, connection: Connection) -> ClientConnection {
        let (server, name) = (&self.server, transport::name(&connection));
        match connection.carrier() == Carrier::Tcpls && self.dialer.has_choice() {
            true => console::note(format_args!(
                "no QUIC from {server}; carrying on over TCPLS"
            )),
            false => console::note(format_args!("connected to {server} over {name}")),
        }
        self.status.follow(&connection);
        self.latest.replace(Some(connection.clone()));
        ClientConnection::new(connection, Config::default())
    }

    /// Waits until `link` is of no use for new tunnels, and says why.
    async fn trouble(&self, link: &ClientConnection) -> &'static str {
        let (mut heard, mut quiet) = (packets_received(link), 0);
        while quiet < CHECKS {
            _ = timeout(self.dialer.patience.silence() / CHECKS, link.closed()).await;
            if !link.is_open() {
                return "has closed the connection, or lost it";
            }
            let before = std::mem::replace(&mut heard, packets_received(link));
            quiet = if heard == before { quiet + 1 } else { 0 };
        }
        "has fallen silent"
    }

    async fn revived(&self, link: &ClientConnection) {
        let heard = packets_received(link);
        while !link.is_open() || packets_received(link) == heard {
            sleep(tuning::QUIC_HEAD_START).await;
        }
    }

    /// No failure is final here: a captive portal looks like a server with the wrong certificate.
    async fn redial(&self) -> Connection {
        let mut failures = 0;
        loop {
            if failures > 0 {
                sleep(backoff(failures)).await;
                if let Ok(Ok(found)) = timeout(limits::MAX_BACKOFF, resolve(&self.server)).await {
                    self.addresses.replace(found);
                }
            }
            let addresses = self.addresses.borrow().clone();
            match self.dialer.connection(&self.server, &addresses).await {
                Ok(connection) => return connection,
                Err(super::fault::Fault::Final(error)) => self.status.warn(error),
                Err(fault) => console::detail(format_args!("trying again: {}", fault.into_error())),
            }
            failures += 1;
        }
    }
}

fn packets_received(link: &ClientConnection) -> u64 {
    link.connection().stats().packets_received
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each of these addresses is a hole in a full tunnel's routes.
    #[test]
    fn what_a_look_up_names_counts_as_the_server_only_while_it_is_dialled() {
        let client = ClientArgs {
            insecure: true,
            ..ClientArgs::default()
        };
        let (url, common) = ("localhost".parse().unwrap(), CommonArgs::default());
        let uplink = Uplink::new(&url, &client, &common, |_| {}, Arc::default()).unwrap();
        let found = (1..=100).map(|host| SocketAddr::from(([127, 0, 0, host], 443)));
        uplink.addresses.replace(found.collect());
        assert!(uplink.server_ips().is_empty());
        uplink.is_dialling.set(true);
        assert_eq!(uplink.server_ips().len(), limits::PATHS);
    }
}
