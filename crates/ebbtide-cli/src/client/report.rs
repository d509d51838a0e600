//! What a transfer says of itself at the end. Scripts rely on the JSON names.

use std::net::SocketAddr;
use std::time::Duration;

use ebbtide::psp::Counters;
use ebbtide::{Carrier, Cipher, Connection, PathHealth};
use serde::Serialize;

use super::paths::local_address;
use super::progress::Progress;
use crate::error::Error;
use crate::{psp, tls, transport, units};

#[derive(Serialize)]
pub(crate) struct Report {
    pub(crate) ok: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) error: Option<Error>,
    #[serde(flatten)]
    pub(crate) usage: Usage,
    pub(crate) bytes: u64,
    pub(crate) seconds: f64,
    pub(crate) bits_per_second: f64,
    longest_stall_ms: f64,
}

impl Report {
    /// Stops the clock.
    pub(crate) fn new(progress: &Progress, usage: Usage, error: Option<Error>) -> Self {
        progress.hide();
        let (bytes, seconds) = (progress.bytes(), progress.elapsed().as_secs_f64());
        Self {
            ok: error.is_none(),
            error,
            usage,
            bytes,
            seconds,
            bits_per_second: (bytes as f64 * 8.0 / seconds.max(1e-9)).round(),
            longest_stall_ms: milliseconds(progress.longest_stall()),
        }
    }

    /// `1.00 GiB in 0.52 s (16.52 Gbit/s) over reverso`.
    pub(super) fn summary(&self) -> String {
        let (size, rate) = (units::size(self.bytes), units::rate(self.bits_per_second));
        let transport = self.usage.transport.as_deref().unwrap_or_default();
        let paths = match self.usage.paths.len() {
            0 | 1 => String::new(),
            count => format!(", on {count} paths"),
        };
        format!(
            "{size} in {:.2} s ({rate}) over {transport}{paths}",
            self.seconds
        )
    }
}

/// What the connections of a transfer were like. The names are absent if none was made.
#[derive(Clone, Default, Serialize)]
pub(crate) struct Usage {
    pub(crate) transport: Option<String>,
    pub(crate) cipher: Option<String>,
    pub(crate) key_exchange: Option<String>,
    pub(crate) bytes_copied: u64,
    pub(crate) paths: Vec<Path>,
    pub(crate) plugins: Vec<String>,
    /// A session puts in its dialer's, since some packets reach no connection.
    #[serde(
        skip_serializing_if = "Option::is_none",
        serialize_with = "psp::serialize"
    )]
    pub(crate) psp: Option<Counters>,
}

impl Usage {
    pub(crate) fn of(connection: &Connection) -> Self {
        let (stats, handshake) = (connection.stats(), connection.handshake_info());
        let mut used: Vec<_> = stats.paths.iter().chain(&stats.closed_paths).collect();
        used.retain(|path| path.health != PathHealth::Validating);
        used.sort_by_key(|path| path.id);
        let paths = used.into_iter().map(|path| Path {
            udp_payload: (connection.carrier() == Carrier::Quic).then_some(path.mtu),
            ..Path::new(
                local_address(path),
                path.remote,
                path.bytes_sent + path.bytes_received,
                path.rtt,
            )
        });
        Self {
            transport: Some(transport::name(connection)),
            cipher: handshake.as_ref().map(|info| match info.cipher {
                // PSP has no ChaCha20.
                Cipher::ChaCha20 if stats.psp.is_some() => Cipher::Aes256.to_string(),
                cipher => cipher.to_string(),
            }),
            key_exchange: handshake
                .and_then(|info| info.key_exchange)
                .map(tls::key_exchange_name),
            bytes_copied: stats.bytes_copied,
            paths: paths.collect(),
            #[cfg(feature = "plugins")]
            plugins: connection.extensions(),
            #[cfg(not(feature = "plugins"))]
            plugins: Vec::new(),
            psp: stats.psp,
        }
    }

    /// Adds a later connection, whose names then stand for the whole.
    pub(super) fn absorb(&mut self, mut later: Self) {
        later.bytes_copied += self.bytes_copied;
        for path in std::mem::take(&mut self.paths) {
            match later
                .paths
                .iter_mut()
                .find(|same| (same.local, same.remote) == (path.local, path.remote))
            {
                Some(same) => same.bytes += path.bytes,
                None => later.paths.push(path),
            }
        }
        *self = later;
    }
}

#[derive(Clone, Serialize)]
pub(crate) struct Path {
    pub(crate) local: SocketAddr,
    pub(crate) remote: SocketAddr,
    pub(crate) bytes: u64,
    pub(crate) rtt_ms: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) udp_payload: Option<u16>,
}

impl Path {
    pub(super) fn new(local: SocketAddr, remote: SocketAddr, bytes: u64, rtt: Duration) -> Self {
        Self {
            local,
            remote,
            bytes,
            rtt_ms: milliseconds(rtt),
            udp_payload: None,
        }
    }
}

fn milliseconds(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1000.0
}
