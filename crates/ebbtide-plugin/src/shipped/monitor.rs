//! The application's side of the `monitor` plugin, whose messages are [`Report`]s.

use serde::Serialize;

/// The first number of a message.
const FORMAT: u64 = 1;

/// A connection's metrics so far. Serialise it to export it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// `handshake` when that has completed, `interval` if the setting asks for it, and `closed`.
    pub event: &'static str,
    /// `client` or `server`.
    pub side: &'static str,
    /// The QUIC version's number.
    pub version: u64,
    /// Microseconds since the connection began.
    pub time_us: u64,
    /// Packets sent.
    pub packets_sent: u64,
    /// UDP payload bytes sent.
    pub bytes_sent: u64,
    /// Packets received and processed.
    pub packets_received: u64,
    /// UDP payload bytes received.
    pub bytes_received: u64,
    /// Packets declared lost.
    pub packets_lost: u64,
    /// Stream bytes sent, each counted once.
    pub stream_bytes_sent: u64,
    /// Stream bytes sent again.
    pub stream_bytes_resent: u64,
    /// Stream bytes received.
    pub stream_bytes_received: u64,
    /// The smoothed round-trip time of the path that last sent.
    pub rtt_us: u64,
    /// That path's least round-trip time.
    pub min_rtt_us: u64,
    /// That path's congestion window in bytes.
    pub congestion_window: u64,
}

impl Report {
    /// Reads one of the plugin's messages.
    pub fn parse(message: &[u8]) -> Option<Self> {
        let mut numbers = message.as_chunks().0.iter().map(|n| u64::from_le_bytes(*n));
        let mut next = || numbers.next();
        next().filter(|format| *format == FORMAT)?;
        Some(Self {
            event: ["handshake", "interval", "closed"].get(next()? as usize)?,
            side: ["client", "server"].get(next()? as usize)?,
            version: next()?,
            time_us: next()?,
            packets_sent: next()?,
            bytes_sent: next()?,
            packets_received: next()?,
            bytes_received: next()?,
            packets_lost: next()?,
            stream_bytes_sent: next()?,
            stream_bytes_resent: next()?,
            stream_bytes_received: next()?,
            rtt_us: next()?,
            min_rtt_us: next()?,
            congestion_window: next()?,
        })
    }
}
