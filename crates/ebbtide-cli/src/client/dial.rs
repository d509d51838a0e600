//! Reaches a server over the carrier that `--transport` allows.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use bytes::Bytes;
use ebbtide::psp::Counters;
use ebbtide::{
    Carrier, ClientConfig, Connection, ConnectionError, Endpoint, TransportConfig, VarInt, Version,
};
use futures_util::StreamExt;
use tokio::time::{Instant, timeout};

use self::patience::Patience;
use super::Origin;
use super::fault::Fault;
use super::paths::Paths;
use super::{tcp, tcpls};
use crate::args::{ClientArgs, CommonArgs, TransportChoice};
use crate::error::{Error, Kind, Result};
use crate::token::Token;
use crate::{console, limits, psp, tls, transport, tunnel};

mod addresses;
mod contest;
mod patience;

pub(crate) use self::addresses::{resolve, staggered};

pub(crate) struct Dialer {
    pub(crate) patience: Patience,
    pub(crate) token: Option<Token>,
    cipher: Option<ebbtide::Cipher>,
    paths: Paths,
    /// For QUIC and for TCPLS.
    config: ClientConfig,
    transport: TransportChoice,
    /// The eBPF object to offer over TCPLS.
    program: Option<Bytes>,
    /// Present if HTTP over TCP is an acceptable last resort.
    tcp: Option<tcp::Connector>,
    /// One for IPv4 and one for IPv6, each made when first needed.
    endpoints: [OnceCell<Endpoint>; 2],
    /// A balancer would take the same port to the same server, so the next attempt has another.
    was_refused: Cell<bool>,
    /// What is known of why each protocol has not connected, for the message if none does.
    clues: RefCell<BTreeMap<&'static str, String>>,
}

impl Dialer {
    pub(crate) fn new(client: &ClientArgs, common: &CommonArgs, alpn: &[u8]) -> Result<Self> {
        Self::tuned(client, common, alpn, |_| {})
    }

    /// Tunnels need HTTP/3, so there is no last resort.
    pub(super) fn for_tunnels(
        client: &ClientArgs,
        common: &CommonArgs,
        tune: impl FnOnce(&mut TransportConfig),
    ) -> Result<Self> {
        let dialer = Self::tuned(client, common, ebbtide_h3::ALPN, |transport| {
            tunnel::tune(transport);
            tune(transport);
        })?;
        Ok(Self {
            tcp: None,
            ..dialer
        })
    }

    fn tuned(
        client: &ClientArgs,
        common: &CommonArgs,
        alpn: &[u8],
        tune: impl FnOnce(&mut TransportConfig),
    ) -> Result<Self> {
        if client.insecure && common.token_file.is_some() {
            return Err(Error::usage(
                "--insecure would give the token to whoever answers; use --pin or --cacert instead",
            ));
        }
        let token = common.token_file.as_deref().map(Token::load).transpose()?;
        let paths = Paths::new(&client.paths, common.scheduler)?;
        let patience = Patience::new(client.timeout);
        let idle = patience.idle_timeout();
        let tls = tls::client_config(client, common)?;
        let mut settings = transport::config(common)?;
        settings
            .max_idle_timeout(Some(idle))
            .keep_alive_interval(Some(idle / 4));
        settings.handshake_timeout(Some(patience.handshake_timeout()));
        settings.psp(psp::client_config(client, common)?);
        tune(&mut settings);

        let mut config = ClientConfig::new(Arc::new(tls.clone())).map_err(transport::refused)?;
        config.alpn(&[alpn]).transport_config(Arc::new(settings));
        config.pad_first_flight(client.pad_hello.unwrap_or(0));
        config.versions(match client.transport {
            TransportChoice::Auto | TransportChoice::Tcpls | TransportChoice::Psp => {
                &[Version::Reverso, Version::V1, Version::V2]
            }
            TransportChoice::Reverso => &[Version::Reverso],
            TransportChoice::V1 => &[Version::V1],
            TransportChoice::V2 => &[Version::V2],
        });
        let may_fall_back = client.transport == TransportChoice::Auto && alpn == ebbtide_h3::ALPN;
        let tcp =
            may_fall_back.then(|| tcp::Connector::new(tls, common.cipher, paths.clone(), idle));
        Ok(Self {
            patience,
            token,
            cipher: common.cipher,
            paths,
            config,
            transport: client.transport,
            program: client
                .offer_ebpf
                .as_deref()
                .map(tcpls::load_program)
                .transpose()?,
            tcp,
            endpoints: Default::default(),
            was_refused: Cell::new(false),
            clues: RefCell::default(),
        })
    }

    /// Repeats `attempt` on the server's addresses for as long as a first connection may take.
    pub(crate) async fn first<T>(
        &self,
        server: &Origin,
        attempt: impl AsyncFn(&[SocketAddr]) -> Result<T, Fault>,
    ) -> Result<T> {
        let silence = self
            .patience
            .handshake_timeout()
            .min(self.patience.idle_timeout())
            / 2;
        let attempts = async {
            let addresses = resolve(server).await?;
            let mut refusals = 0;
            loop {
                let started = Instant::now();
                match attempt(&addresses).await {
                    Err(fault) if fault.is_refusal() && refusals < limits::REFUSALS => {
                        refusals += 1;
                        tokio::time::sleep(limits::MIN_BACKOFF).await;
                    }
                    // Silence is worth waiting out; any other answer would come again.
                    Err(Fault::Lost(_)) if started.elapsed() >= silence => {}
                    outcome => return outcome.map_err(Fault::into_error),
                }
            }
        };
        let Some(limit) = self.patience.first_connection else {
            return attempts.await;
        };
        timeout(limit, attempts).await.unwrap_or_else(|_| {
            let describe = |(protocol, clue)| format!(" (over {protocol}: {clue})");
            let clues: String = self.clues.take().into_iter().map(describe).collect();
            let message = format!(
                "the connection to {server} timed out after {} s{clues}; check the address, that the \
                 server is running, and that UDP or TCP gets through",
                limit.as_secs_f64(),
            );
            Err(Error::new(Kind::Connect, message))
        })
    }

    /// Whether `--transport` leaves the carrier to us.
    pub(super) fn has_choice(&self) -> bool {
        self.transport == TransportChoice::Auto
    }

    /// One attempt over QUIC or TCPLS.
    async fn connect(
        &self,
        carrier: Carrier,
        server: &Origin,
        addresses: &[SocketAddr],
    ) -> Result<Connection, Fault> {
        let unusable = |error: &dyn std::fmt::Display| {
            let message =
                format!("cannot connect to {server}: {error}; check the address and the network");
            Fault::Lost(Error::new(Kind::Connect, message))
        };
        let ways = self
            .paths
            .ways(addresses)
            .map_err(|error| unusable(&error))?;
        let mut attempts = staggered(&ways, |way| async move {
            let endpoint = self
                .endpoint(way.remote)
                .map_err(|error| unusable(&error))?;
            let mut config = self.config.clone();
            config.carrier(carrier);
            let options = way.options(self.was_refused.take());
            let connecting = endpoint.connect_from(config, &options, way.remote, &server.host);
            let connection = connecting.map_err(|error| unusable(&error))?.await;
            let connection = connection.map_err(|error| self.explain(carrier, server, &error))?;
            Ok((connection, way))
        });
        let mut last = unusable(&"it has no address");
        while let Some(outcome) = attempts.next().await {
            match outcome {
                Err(fault @ Fault::Lost(_)) => {
                    self.was_refused.set(fault.is_refusal());
                    last = fault;
                }
                Ok((connection, way)) => {
                    let cipher = connection
                        .handshake_info()
                        .map(|info| info.cipher.to_string());
                    tls::check_cipher(&server.to_string(), self.cipher, cipher.as_deref())?;
                    if self.transport == TransportChoice::Psp {
                        psp::enter(&connection, server).await?;
                    }
                    let (name, address) =
                        (transport::name(&connection), connection.remote_address());
                    console::detail(format_args!("connected to {address} over {name}"));
                    #[cfg(feature = "plugins")]
                    crate::plugin::note_inactive(&connection);
                    self.paths.spread(&connection, way, server, addresses);
                    if let Some(controls) = connection.tcpls() {
                        if let Some(program) = self.program.clone() {
                            tokio::spawn(tcpls::offer(controls.clone(), program));
                        }
                        tokio::spawn(tcpls::watch(controls));
                    }
                    return Ok(connection);
                }
                Err(fault) => return Err(fault),
            }
        }
        Err(last)
    }

    fn explain(&self, carrier: Carrier, server: &Origin, error: &ConnectionError) -> Fault {
        match error {
            ConnectionError::TimedOut(timeout) => timeout
                .last_send_error()
                .into_iter()
                .for_each(|error| self.note_clue("UDP", error)),
            ConnectionError::Tcp(failure) => self.note_clue("TCP", failure),
            _ => {}
        }
        match carrier {
            Carrier::Quic => Fault::of_quic(server, error),
            _ => Fault::of_tcpls(server, error),
        }
    }

    /// The PSP packets of every connection so far, and those that reached none.
    pub(crate) fn psp_counters(&self) -> Option<Counters> {
        let mut total = (self.transport == TransportChoice::Psp).then(Counters::default)?;
        for endpoint in self.endpoints.iter().filter_map(OnceCell::get) {
            total += endpoint.psp_counters();
        }
        Some(total)
    }

    pub(crate) async fn close(&self, code: VarInt) {
        for endpoint in self.endpoints.iter().filter_map(OnceCell::get) {
            transport::close(endpoint, code).await;
        }
    }

    fn note_clue(&self, protocol: &'static str, error: &dyn std::fmt::Display) {
        self.clues.borrow_mut().insert(protocol, error.to_string());
    }

    fn endpoint(&self, remote: SocketAddr) -> io::Result<&Endpoint> {
        let (slot, local) = match remote {
            SocketAddr::V4(_) => (&self.endpoints[0], (Ipv4Addr::UNSPECIFIED, 0).into()),
            SocketAddr::V6(_) => (&self.endpoints[1], (Ipv6Addr::UNSPECIFIED, 0).into()),
        };
        match slot.get() {
            Some(endpoint) => Ok(endpoint),
            None => Endpoint::client(local).map(|endpoint| slot.get_or_init(|| endpoint)),
        }
    }
}
