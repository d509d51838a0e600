//! What an extension can read and write of its connection.

use std::fmt;

macro_rules! fields {
    ($($(#[$doc:meta])* $field:ident = $id:literal, $name:literal;)*) => {
        /// A number that describes a connection, one of its paths, or the extension itself.
        ///
        /// Times are in microseconds. The discriminants are stable.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Field {
            $($(#[$doc])* $field = $id,)*
        }

        impl Field {
            /// The field with this discriminant.
            #[inline]
            pub fn from_id(id: u32) -> Option<Self> {
                match id {
                    $($id => Some(Self::$field),)*
                    _ => None,
                }
            }

            /// The field that is displayed as `name`.
            pub fn from_name(name: &str) -> Option<Self> {
                match name {
                    $($name => Some(Self::$field),)*
                    _ => None,
                }
            }
        }

        impl fmt::Display for Field {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$field => $name,)*
                })
            }
        }
    };
}

fields! {
    /// The time since the connection was created.
    Now = 0, "now";
    /// 0 for a client, 1 for a server.
    Side = 1, "side";
    /// The QUIC version's number.
    Version = 2, "version";
    /// Stream bytes sent, each counted once.
    StreamBytesSent = 3, "stream_bytes_sent";
    /// Stream bytes sent again.
    StreamBytesResent = 4, "stream_bytes_resent";
    /// Stream bytes received.
    StreamBytesReceived = 5, "stream_bytes_received";
    /// About how many stream bytes wait, and may be sent.
    UnsentBytes = 6, "unsent_bytes";
    /// The largest body that one of the extension's frames is sure to have room for.
    MaxFrameSize = 7, "max_frame_size";
    /// Writable: the UDP payload size at which MTU discovery stops, from 1200. It only ever falls,
    /// and a larger size that has been found already stays in use.
    MaxPacketSize = 8, "max_packet_size";
    /// A path's smoothed round-trip time.
    Rtt = 9, "rtt";
    /// The variation of a path's round-trip time.
    RttVariation = 10, "rtt_variation";
    /// A path's least round-trip time.
    MinRtt = 11, "min_rtt";
    /// A path's largest UDP payload.
    Mtu = 12, "mtu";
    /// A path's bytes that are neither acknowledged nor declared lost.
    BytesInFlight = 13, "bytes_in_flight";
    /// The number below which all of a path's packets are acknowledged or declared lost.
    OldestInFlight = 14, "oldest_in_flight";
    /// Writable: a path's congestion window in bytes, up to 2^40. It is never under two packets.
    CongestionWindow = 15, "congestion_window";
    /// Writable: a path's pacing rate in bytes a second, from 1 to 2^50. It is never under two
    /// packets a round trip.
    PacingRate = 16, "pacing_rate";
    /// Writable: up to 4 packets that a path with any in flight sends at once, whatever its window.
    Probes = 17, "probes";
    /// Own: the time until [`Operation::Timer`](super::Operation::Timer), up to a day; 0 for never.
    /// Less than a millisecond counts as one.
    Timer = 18, "timer";
    /// Own: up to 64 bytes that packets leave as padding, so that a frame of the extension's can
    /// hold a whole payload and more. Its frames then travel alone.
    SpareRoom = 19, "spare_room";
    /// Own: whether its [`PayloadSent`](super::Operation::PayloadSent) hooks run. It starts at 1.
    ShowPayloads = 20, "show_payloads";
}

impl Field {
    /// Whether any hook may write it.
    pub fn is_writable(self) -> bool {
        use Field::*;
        self.is_own() || matches!(self, MaxPacketSize | CongestionWindow | PacingRate | Probes)
    }

    /// Whether it belongs to the extension, so that even a passive hook may write it.
    pub(crate) fn is_own(self) -> bool {
        matches!(self, Self::Timer | Self::SpareRoom | Self::ShowPayloads)
    }
}
