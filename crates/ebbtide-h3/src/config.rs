use std::time::Duration;

use bytes::BytesMut;
use ebbtide::{ServerConfig, Side};

use crate::{limits, settings};

/// HTTP/3 settings for a client or a server.
///
/// The number of concurrent requests, flow control and the idle timeout belong to
/// [`ebbtide::TransportConfig`].
///
/// ```
/// let mut config = ebbtide_h3::Config::default();
/// config.extended_connect(true).max_field_section_size(16 * 1024);
/// let server = ebbtide_h3::Server::new(config);
/// ```
#[derive(Clone, Debug)]
pub struct Config {
    pub(crate) max_field_section_size: u32,
    pub(crate) qpack_table_capacity: u32,
    pub(crate) qpack_blocked_streams: u16,
    pub(crate) header_timeout: Duration,
    pub(crate) extended_connect: bool,
    pub(crate) datagrams: bool,
    pub(crate) grease: bool,
    pub(crate) early_requests: EarlyRequests,
}

impl Config {
    /// The largest header or trailer section to accept. The default is 64 KiB.
    ///
    /// A field counts as its name, its value and 32 bytes. The limit applies to a section's
    /// declared length before it is buffered, and to its fields as they are decoded. A server
    /// answers a larger request with 431.
    pub fn max_field_section_size(&mut self, bytes: u32) -> &mut Self {
        self.max_field_section_size = bytes;
        self
    }

    /// The size of QPACK's dynamic table in each direction. The default is 4096; 0 turns it off.
    ///
    /// The sending direction uses at most 16 KiB, and at most what the peer allows.
    pub fn qpack_table_capacity(&mut self, bytes: u32) -> &mut Self {
        self.qpack_table_capacity = bytes;
        self
    }

    /// How many of the peer's messages may wait for table entries in transit. The default is 100.
    pub fn qpack_blocked_streams(&mut self, count: u16) -> &mut Self {
        self.qpack_blocked_streams = count;
        self
    }

    /// How long a server waits for a request's header section. The default is 30 seconds.
    pub fn header_timeout(&mut self, timeout: Duration) -> &mut Self {
        self.header_timeout = timeout;
        self
    }

    /// Whether a server offers extended CONNECT (RFC 9220). Off by default, because the offer
    /// invites browsers to open their WebSockets that way.
    pub fn extended_connect(&mut self, enabled: bool) -> &mut Self {
        self.extended_connect = enabled;
        self
    }

    /// Whether HTTP datagrams may travel as QUIC datagrams instead of capsules. On by default.
    ///
    /// Turn it off when the transport's datagrams are off.
    pub fn datagrams(&mut self, enabled: bool) -> &mut Self {
        self.datagrams = enabled;
        self
    }

    /// Whether to send a reserved setting, frame and stream, which keep peers able to ignore
    /// extensions. On by default; turn it off for a peer that cannot.
    pub fn grease(&mut self, enabled: bool) -> &mut Self {
        self.grease = enabled;
        self
    }

    /// What a server does with requests that arrive in 0-RTT, if the transport accepts any.
    pub fn early_requests(&mut self, policy: EarlyRequests) -> &mut Self {
        self.early_requests = policy;
        self
    }

    /// Has `transport` accept 0-RTT, from those clients whose tickets were issued under the
    /// settings that this configuration announces (RFC 9114 section 7.2.4.2). Call it last.
    pub fn accept_early_data(&self, transport: &mut ServerConfig) {
        let mut frame = BytesMut::new();
        settings::put_frame(&mut frame, self.clone().grease(false), Side::Server);
        transport.early_data(true).early_data_context(&frame);
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            max_field_section_size: limits::DEFAULT_FIELD_SECTION_SIZE,
            qpack_table_capacity: limits::DEFAULT_QPACK_CAPACITY,
            qpack_blocked_streams: limits::DEFAULT_QPACK_BLOCKED_STREAMS,
            header_timeout: limits::DEFAULT_HEADER_TIMEOUT,
            extended_connect: false,
            datagrams: true,
            grease: true,
            early_requests: EarlyRequests::default(),
        }
    }
}

/// What to do with a request that arrives before the handshake has completed (RFC 8470).
///
/// Such a request may be a replay, and its source address may be forged. The safe methods are
/// GET, HEAD, OPTIONS and TRACE.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum EarlyRequests {
    /// Serve safe methods at once, and the others once the handshake has completed.
    #[default]
    HoldUnsafe,
    /// Serve nothing until the handshake has completed. Choose this if you decide by address.
    HoldAll,
    /// Serve safe methods at once, and answer the others with 425 (Too Early).
    RejectUnsafe,
}
