//! The flags for running a server under load and among others: see `docs/operations.md`.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use clap::{Args, value_parser};
use ebbtide::{EndpointConfig, QuicLb, ServerConfig};

use crate::args::parse_listen;
use crate::error::{Error, Kind, Result};
use crate::files::text;
use crate::limits;
use crate::units::{parse_seconds, parse_size};

#[derive(Args, PartialEq, Default)]
#[command(about = None, long_about = None, next_help_heading = "Operating a server")]
pub(crate) struct OperationsArgs {
    /// Refuse clients beyond this many QUIC connections and TCPLS sessions [default: 100000]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    max_connections: Option<u32>,
    /// The most TCP connections that `serve` and `vpn` keep open [default: 1024]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub(super) max_tcp_connections: Option<u32>,
    /// Refuse clients beyond this many handshakes under way [default: 4096]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    max_handshakes: Option<u32>,
    /// With this many handshakes under way, have clients prove their address first; 0 always does
    /// [default: a quarter of --max-handshakes]
    #[arg(long, value_name = "N")]
    retry_above: Option<u32>,
    /// The most that the buffers of all connections hold, from 16MiB [default: 4GiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_memory)]
    max_memory: Option<u64>,
    /// How long requests may take to finish after SIGINT or SIGTERM; 0 is for ever [default: 30]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    drain_timeout: Option<Duration>,
    /// Serve Prometheus metrics at /metrics, and readiness at /ready, over plain HTTP
    #[arg(long, value_name = "ADDR:PORT", value_parser = parse_listen)]
    pub(super) metrics: Option<SocketAddr>,
    /// Keys for tickets and address tokens that servers share, one per line as `ebbtide token`
    /// writes them; the first seals
    #[arg(long, value_name = "FILE")]
    pub(super) ticket_key: Option<PathBuf>,
    /// Put this server's ID in its connection IDs, for a QUIC-LB load balancer
    #[arg(long, value_name = "HEX", value_parser = parse_server_id)]
    lb_server_id: Option<Box<[u8]>>,
    /// The balancer's key, as 32 hex digits; without it, observers can read the server's ID
    #[arg(long, value_name = "FILE", requires = "lb_server_id")]
    pub(super) lb_key: Option<PathBuf>,
    /// The ID of the balancer's configuration, from 0 to 6 [default: 0]
    #[arg(long, value_name = "N", requires = "lb_server_id")]
    lb_config: Option<u8>,
    /// The length of the balancer's nonces [default: 8]
    #[arg(long, value_name = "BYTES", requires = "lb_server_id")]
    lb_nonce: Option<usize>,
    /// End a failed server's connections at once; safe only if no packet can reach the wrong server
    #[arg(long, requires_all = ["lb_server_id", "ticket_key"])]
    pub(super) share_resets: bool,
}

impl OperationsArgs {
    pub(super) fn set_caps(&self, config: &mut ServerConfig) {
        if let Some(count) = self.max_connections {
            config.max_connections(count.into());
        }
        if let Some(count) = self.max_handshakes {
            config.max_handshakes(count.into());
        }
        if let Some(count) = self.retry_above {
            config.retry_above(count.into());
        }
    }

    pub(super) fn endpoint_config(&self) -> Result<EndpointConfig> {
        let mut config = EndpointConfig::default();
        if let Some(bytes) = self.max_memory {
            config.max_buffer_memory(bytes);
        }
        if let Some(server_id) = &self.lb_server_id {
            let ids = QuicLb::new(
                self.lb_config.unwrap_or(0),
                server_id,
                self.lb_nonce.unwrap_or(8),
            );
            let mut ids = ids.map_err(|error| {
                Error::usage(format!(
                    "{error}; use the balancer's values for the --lb flags"
                ))
            })?;
            if let Some(path) = &self.lb_key {
                ids = ids.with_key(&read_lb_key(path)?);
            }
            config.connection_ids(Arc::new(ids));
        }
        Ok(config)
    }

    pub(super) fn drain_timeout(&self) -> Duration {
        match self.drain_timeout {
            Some(Duration::ZERO) => Duration::MAX,
            chosen => chosen.unwrap_or(limits::DRAIN_TIMEOUT),
        }
    }
}

/// The draft's YANG model puts colons between the bytes.
fn from_hex(text: &str) -> Option<Vec<u8>> {
    hex::decode(text.strip_prefix("0x").unwrap_or(text).replace(':', "")).ok()
}

fn read_lb_key(path: &Path) -> Result<[u8; 16]> {
    let content = text::decode(&text::read(path)?);
    let key = match crate::token::parse(&content).as_deref() {
        Ok([line]) => from_hex(line).and_then(|key| key.try_into().ok()),
        _ => None,
    };
    key.ok_or_else(|| {
        let path = path.display();
        let message = format!("{path} is no QUIC-LB key; write the balancer's as 32 hex digits");
        Error::new(Kind::Credentials, message)
    })
}

fn parse_server_id(text: &str) -> Result<Box<[u8]>, &'static str> {
    let id = from_hex(text).map(Vec::into_boxed_slice);
    id.ok_or("expected two hex digits for each byte, such as 002a")
}

fn parse_memory(text: &str) -> Result<u64, &'static str> {
    let bytes = Some(parse_size(text)?).filter(|bytes| *bytes >= 16 << 20);
    bytes.ok_or("one honest transfer needs 16MiB")
}
