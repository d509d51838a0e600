//! The sans-I/O core of a connection, whichever carrier it has.

use std::fmt;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bytes::Bytes;
use ebbtide_proto::{
    self as proto, Addresses, Event, PathError, SendDatagramError, Streams, WhenFull,
};

use crate::rustls::pki_types::CertificateDer;
use crate::tcpls::TcpCore;
use crate::{
    ConnectionError, ConnectionStats, ExportError, HandshakeInfo, PathId, PathStats, PathStatus,
    Side, StreamId, VarInt,
};

#[expect(
    clippy::large_enum_variant,
    reason = "a box would cost QUIC an indirection"
)]
pub(crate) enum Core {
    Quic(proto::Connection),
    Tcp(Box<TcpCore>),
}

/// Defines methods that both cores have.
macro_rules! either {
    ($(fn $name:ident($self:ident: $receiver:ty $(, $arg:ident: $kind:ty)*) $(-> $output:ty)?;)*) => {$(
        #[inline]
        pub(crate) fn $name($self: $receiver $(, $arg: $kind)*) $(-> $output)? {
            match $self {
                Self::Quic(quic) => quic.$name($($arg),*),
                Self::Tcp(tcp) => tcp.session.$name($($arg),*),
            }
        }
    )*};
}

impl Core {
    either! {
        fn streams(self: &mut Self) -> &mut Streams;
        fn poll_event(self: &mut Self) -> Option<Event>;
        fn send_datagram(self: &mut Self, data: Bytes, when_full: WhenFull, expiry: Option<Instant>) -> Result<(), SendDatagramError>;
        fn read_datagram(self: &mut Self) -> Option<Bytes>;
        fn max_datagram_size(self: &Self) -> Option<usize>;
        fn close(self: &mut Self, now: Instant, code: VarInt, reason: &[u8]);
        fn close_when_delivered(self: &mut Self, code: VarInt, reason: &[u8], deadline: Instant);
        fn close_reason(self: &Self) -> Option<&ConnectionError>;
        fn is_delivered(self: &Self) -> bool;
        fn is_handshaking(self: &Self) -> bool;
        fn has_early_keys(self: &Self) -> bool;
        fn handshake_info(self: &Self) -> Option<HandshakeInfo>;
        fn peer_identity(self: &Self) -> Option<&[CertificateDer<'static>]>;
        fn export_keying_material(self: &Self, out: &mut [u8], label: &[u8], context: &[u8]) -> Result<(), ExportError>;
        fn force_key_update(self: &mut Self);
        fn side(self: &Self) -> Side;
        fn addresses(self: &Self) -> Addresses;
        fn rtt(self: &Self) -> Duration;
        fn stats(self: &Self) -> ConnectionStats;
        fn report_traffic(self: &mut Self);
        fn is_multipath(self: &Self) -> bool;
        fn paths(self: &Self) -> Vec<PathStats>;
        fn close_path(self: &mut Self, now: Instant, id: PathId) -> Result<(), PathError>;
        fn set_path_status(self: &mut Self, id: PathId, status: PathStatus) -> Result<(), PathError>;
        fn pin_stream(self: &mut Self, stream: StreamId, path: Option<PathId>) -> Result<(), PathError>;
        fn announce_addresses(self: &mut Self, addresses: &[SocketAddr]) -> Result<(), PathError>;
        fn announced_addresses(self: &Self) -> &[SocketAddr];
    }

    /// For code that only the UDP driver's connections reach.
    #[inline]
    pub(crate) fn quic(&mut self) -> &mut proto::Connection {
        match self {
            Self::Quic(quic) => quic,
            Self::Tcp(_) => unreachable!("a TCP session has a driver of its own"),
        }
    }

    /// For code that only TCP sessions reach.
    #[inline]
    pub(crate) fn tcp(&mut self) -> &mut TcpCore {
        match self {
            Self::Tcp(tcp) => tcp,
            Self::Quic(_) => unreachable!("a QUIC connection has no TCP sockets"),
        }
    }

    pub(crate) fn is_tcp(&self) -> bool {
        matches!(self, Self::Tcp(_))
    }
}

impl fmt::Debug for Core {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Quic(quic) => quic.fmt(f),
            Self::Tcp(tcp) => tcp.session.fmt(f),
        }
    }
}
