//! Transport parameters (RFC 9000 §18), which every version encodes as v1 does.

use std::net::{SocketAddr, SocketAddrV4, SocketAddrV6};

use super::connection_id::{ConnectionId, ResetToken};
use super::cursor::{Forward, Reader, Sink};
use super::frame::ADDRESSES;
use super::header::version_list;
use super::psp::{Offer, PSP_PARAMETER};
use super::varint::varint_len;
use crate::error::{Code, TransportError};
use crate::limits::{BASE_MTU, MAX_STREAM_COUNT, MAX_UDP_PAYLOAD};
use crate::{PathId, Side};

const ORIGINAL_DESTINATION_ID: u64 = 0x00;
const RESET_TOKEN: u64 = 0x02;
const DISABLE_MIGRATION: u64 = 0x0c;
const PREFERRED_ADDRESS: u64 = 0x0d;
const INITIAL_SOURCE_ID: u64 = 0x0f;
const RETRY_SOURCE_ID: u64 = 0x10;
const VERSION_INFORMATION: u64 = 0x11;
const MAX_PATH_ID: u64 = 0x3e;
const GREASE_QUIC_BIT: u64 = 0x2ab2;
const MIN_ACK_DELAY: u64 = 0xff04_de1b;
/// Our own: the sender of this parameter takes VReverso packets without quiceh's sender rules.
const RELAXED_REVERSO: u64 = 0xebb7_1de0;
/// Of the form 31n + 27, which peers must ignore (RFC 9000 §18.1).
const RESERVED: u64 = 31 * 0xebb + 27;

macro_rules! params {
    ($($(#[$doc:meta])* $name:ident = $id:literal, default $default:expr, valid $valid:expr;)*) => {
        #[derive(Debug, Clone, PartialEq, Eq)]
        pub(crate) struct Params {
            $($(#[$doc])* pub(crate) $name: u64,)*
            /// In microseconds. Its presence announces ACK frequency support.
            pub(crate) min_ack_delay: Option<u64>,
            /// Its presence announces Multipath QUIC (RFC 10069 §2.1).
            pub(crate) max_path_id: Option<PathId>,
            /// Whether a client wants ADDRESSES frames.
            pub(crate) takes_addresses: bool,
            pub(crate) psp: Option<Offer>,
            pub(crate) disable_migration: bool,
            pub(crate) grease_quic_bit: bool,
            pub(crate) relaxed_reverso: bool,
            pub(crate) original_destination_id: Option<ConnectionId>,
            pub(crate) initial_source_id: Option<ConnectionId>,
            pub(crate) retry_source_id: Option<ConnectionId>,
            pub(crate) reset_token: Option<ResetToken>,
            pub(crate) preferred_address: Option<Box<PreferredAddress>>,
            pub(crate) versions: Option<VersionInformation>,
            /// Those that our extensions add, encoded.
            #[cfg(feature = "extension")]
            pub(crate) of_extensions: Vec<u8>,
        }

        impl Default for Params {
            fn default() -> Self {
                Self {
                    $($name: $default,)*
                    min_ack_delay: None,
                    max_path_id: None,
                    takes_addresses: false,
                    psp: None,
                    disable_migration: false,
                    grease_quic_bit: false,
                    relaxed_reverso: false,
                    original_destination_id: None,
                    initial_source_id: None,
                    retry_source_id: None,
                    reset_token: None,
                    preferred_address: None,
                    versions: None,
                    #[cfg(feature = "extension")]
                    of_extensions: Vec::new(),
                }
            }
        }

        impl Params {
            fn write_integers(&self, out: &mut Vec<u8>) {
                $(if self.$name != $default {
                    write_integer(out, $id, self.$name);
                })*
            }

            /// Ignores an unknown `id`; fails on an invalid value.
            fn read_integer(&mut self, id: u64, value: &[u8]) -> Option<()> {
                match id {
                    $($id => self.$name = integer(value).filter(|v| ($valid).contains(v))?,)*
                    _ => {}
                }
                Some(())
            }
        }
    };
}

params! {
    /// In milliseconds; 0 for none.
    max_idle_timeout = 0x01, default 0, valid 0..;
    max_udp_payload = 0x03, default u64::from(MAX_UDP_PAYLOAD), valid u64::from(BASE_MTU)..;
    max_data = 0x04, default 0, valid 0..;
    max_stream_data_bidi_local = 0x05, default 0, valid 0..;
    max_stream_data_bidi_remote = 0x06, default 0, valid 0..;
    max_stream_data_uni = 0x07, default 0, valid 0..;
    max_streams_bidi = 0x08, default 0, valid 0..=MAX_STREAM_COUNT;
    max_streams_uni = 0x09, default 0, valid 0..=MAX_STREAM_COUNT;
    ack_delay_exponent = 0x0a, default 3, valid 0..=20;
    /// In milliseconds.
    max_ack_delay = 0x0b, default 25, valid 0..1 << 14;
    active_connection_ids = 0x0e, default 2, valid 2..;
    max_datagram_frame = 0x20, default 0, valid 0..;
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct PreferredAddress {
    pub(crate) v4: Option<SocketAddrV4>,
    pub(crate) v6: Option<SocketAddrV6>,
    pub(crate) id: ConnectionId,
    pub(crate) reset_token: ResetToken,
}

/// RFC 9368 §3.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct VersionInformation {
    pub(crate) chosen: u32,
    pub(crate) available: Vec<u32>,
}

impl Params {
    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(192);
        self.write_integers(&mut out);
        #[cfg(feature = "extension")]
        out.bytes(&self.of_extensions);
        if let Some(delay) = self.min_ack_delay {
            write_integer(&mut out, MIN_ACK_DELAY, delay);
        }
        if let Some(limit) = self.max_path_id {
            write_integer(&mut out, MAX_PATH_ID, limit.into());
        }
        let preferred_address = self.preferred_address.as_ref().map(|p| p.to_bytes());
        let versions = self.versions.as_ref().map(VersionInformation::to_bytes);
        let psp = self.psp.map(Offer::to_bytes);
        let flag = |set: bool| set.then_some(&[][..]);
        for (id, value) in [
            (DISABLE_MIGRATION, flag(self.disable_migration)),
            (GREASE_QUIC_BIT, flag(self.grease_quic_bit)),
            (RESERVED, flag(self.grease_quic_bit)),
            (RELAXED_REVERSO, flag(self.relaxed_reverso)),
            (ADDRESSES, flag(self.takes_addresses)),
            (PSP_PARAMETER, psp.as_ref().map(|offer| &offer[..])),
            (
                ORIGINAL_DESTINATION_ID,
                self.original_destination_id.as_deref(),
            ),
            (INITIAL_SOURCE_ID, self.initial_source_id.as_deref()),
            (RETRY_SOURCE_ID, self.retry_source_id.as_deref()),
            (
                RESET_TOKEN,
                self.reset_token.as_ref().map(|token| &token[..]),
            ),
            (PREFERRED_ADDRESS, preferred_address.as_deref()),
            (VERSION_INFORMATION, versions.as_deref()),
        ] {
            if let Some(value) = value {
                out.varint(id);
                out.prefixed(value);
            }
        }
        out
    }

    /// Parses and checks what `sender` sent.
    pub(crate) fn read(encoded: &[u8], sender: Side) -> Result<Self, TransportError> {
        let error = |reason: String| Code::TRANSPORT_PARAMETER_ERROR.because(reason);
        let mut params = Self::default();
        let mut seen = Vec::with_capacity(24);
        let mut from: Forward = Reader(encoded);
        while !from.is_empty() {
            let (Some(id), Some(value)) = (from.varint(), from.prefixed()) else {
                return Err(error("truncated transport parameters".into()));
            };
            let server_only = [
                ORIGINAL_DESTINATION_ID,
                RESET_TOKEN,
                PREFERRED_ADDRESS,
                RETRY_SOURCE_ID,
            ];
            if sender == Side::Client && server_only.contains(&id) {
                return Err(error(format!("only servers send parameter {id:#x}")));
            }
            if params.read_one(id, value, sender).is_none() {
                return Err(error(format!("invalid value for parameter {id:#x}")));
            }
            seen.push(id);
        }
        seen.sort_unstable();
        if let Some(pair) = seen.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(error(format!("parameter {:#x} appears twice", pair[0])));
        }
        if params.min_ack_delay > Some(params.max_ack_delay * 1000) {
            return Err(error("min_ack_delay exceeds max_ack_delay".into()));
        }
        Ok(params)
    }

    fn read_one(&mut self, id: u64, value: &[u8], sender: Side) -> Option<()> {
        let flag = value.is_empty().then_some(true);
        match id {
            DISABLE_MIGRATION => self.disable_migration = flag?,
            GREASE_QUIC_BIT => self.grease_quic_bit = flag?,
            // The value is free for later revisions of relaxed mode.
            RELAXED_REVERSO => self.relaxed_reverso = true,
            ADDRESSES => self.takes_addresses = true,
            PSP_PARAMETER => self.psp = Some(Offer::read(value)?),
            MAX_PATH_ID => self.max_path_id = Some(PathId(integer(value)?.try_into().ok()?)),
            MIN_ACK_DELAY => self.min_ack_delay = Some(integer(value)?),
            ORIGINAL_DESTINATION_ID => {
                self.original_destination_id = Some(ConnectionId::new(value)?)
            }
            INITIAL_SOURCE_ID => self.initial_source_id = Some(ConnectionId::new(value)?),
            RETRY_SOURCE_ID => self.retry_source_id = Some(ConnectionId::new(value)?),
            RESET_TOKEN => self.reset_token = Some(value.try_into().ok()?),
            PREFERRED_ADDRESS => {
                self.preferred_address = Some(PreferredAddress::read(value)?.into())
            }
            VERSION_INFORMATION => self.versions = Some(VersionInformation::read(value, sender)?),
            _ => self.read_integer(id, value)?,
        }
        Some(())
    }

    /// Drops what a client must not carry into another connection (RFC 9000 §7.4.1).
    pub(crate) fn for_early_data(self) -> Self {
        let fresh = Self::default();
        Self {
            ack_delay_exponent: fresh.ack_delay_exponent,
            max_ack_delay: fresh.max_ack_delay,
            min_ack_delay: None,
            max_path_id: None,
            grease_quic_bit: false,
            ..self
        }
    }

    /// The limits that 0-RTT relies on, which a server that accepts it must not have lowered
    /// (RFC 9000 §7.4.1, RFC 9221 §3).
    pub(crate) fn early_data_limits(&self) -> [u64; 8] {
        [
            self.max_data,
            self.max_stream_data_bidi_local,
            self.max_stream_data_bidi_remote,
            self.max_stream_data_uni,
            self.max_streams_bidi,
            self.max_streams_uni,
            self.active_connection_ids,
            self.max_datagram_frame,
        ]
    }
}

impl PreferredAddress {
    /// The address of the same family as `current`.
    pub(crate) fn instead_of(&self, current: SocketAddr) -> Option<SocketAddr> {
        match current {
            SocketAddr::V4(_) => self.v4.map(Into::into),
            SocketAddr::V6(_) => self.v6.map(Into::into),
        }
    }

    fn to_bytes(&self) -> Vec<u8> {
        let mut out = Vec::new();
        out.bytes(&self.v4.map_or([0; 4], |v4| v4.ip().octets()));
        out.bytes(&self.v4.map_or(0, |v4| v4.port()).to_be_bytes());
        out.bytes(&self.v6.map_or([0; 16], |v6| v6.ip().octets()));
        out.bytes(&self.v6.map_or(0, |v6| v6.port()).to_be_bytes());
        out.short_prefixed(&self.id);
        out.bytes(&self.reset_token);
        out
    }

    fn read(value: &[u8]) -> Option<Self> {
        let mut from: Forward = Reader(value);
        let v4 = SocketAddrV4::new(from.array::<4>()?.into(), u16::from_be_bytes(from.array()?));
        let v6 = SocketAddrV6::new(
            from.array::<16>()?.into(),
            u16::from_be_bytes(from.array()?),
            0,
            0,
        );
        let address = Self {
            v4: (!v4.ip().is_unspecified() && v4.port() != 0).then_some(v4),
            v6: (!v6.ip().is_unspecified() && v6.port() != 0).then_some(v6),
            id: ConnectionId::new(from.short_prefixed().filter(|id| !id.is_empty())?)?,
            reset_token: from.array()?,
        };
        from.is_empty().then_some(address)
    }
}

impl VersionInformation {
    fn to_bytes(&self) -> Vec<u8> {
        let numbers = std::iter::once(&self.chosen).chain(&self.available);
        numbers.flat_map(|number| number.to_be_bytes()).collect()
    }

    /// RFC 9368 §4: no version is 0, and a client lists the one that it chose.
    fn read(value: &[u8], sender: Side) -> Option<Self> {
        let numbers = version_list(value).filter(|numbers| !numbers.contains(&0))?;
        let (&chosen, available) = numbers.split_first()?;
        (sender == Side::Server || available.contains(&chosen)).then(|| Self {
            chosen,
            available: available.to_vec(),
        })
    }
}

fn write_integer(out: &mut Vec<u8>, id: u64, value: u64) {
    out.varint(id);
    out.varint(varint_len(value) as u64);
    out.varint(value);
}

fn integer(value: &[u8]) -> Option<u64> {
    let mut from: Forward = Reader(value);
    from.varint().filter(|_| from.is_empty())
}
