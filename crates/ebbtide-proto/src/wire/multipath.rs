//! The frames of Multipath QUIC (RFC 10069 §4), and the list in our own ADDRESSES frame.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

use super::ack::{Ack, AckRanges};
use super::cursor::{Encode, Forward, Reader, Sink};
use super::frame::NewConnectionId;
use crate::{PathId, PathStatus, VarInt};

const PATH_ACK: u64 = 0x3e;

/// What follows the path ID that starts each of these frames.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum PathFrame<'a> {
    Ack(Ack<AckRanges<'a>>),
    Abandon(VarInt),
    /// With its sequence number.
    Status(PathStatus, u64),
    NewConnectionId(NewConnectionId),
    RetireConnectionId(u64),
    MaxPathId,
    PathsBlocked,
    /// With the sequence number that the sender expects next.
    IdsBlocked(u64),
}

impl<'a> PathFrame<'a> {
    pub(super) fn type_code(&self) -> u64 {
        match self {
            Self::Ack(_) => PATH_ACK,
            Self::Abandon(_) => 0x3e75,
            Self::Status(PathStatus::Backup, _) => 0x3e76,
            Self::Status(PathStatus::Available, _) => 0x3e77,
            Self::NewConnectionId(_) => 0x3e78,
            Self::RetireConnectionId(_) => 0x3e79,
            Self::MaxPathId => 0x3e7a,
            Self::PathsBlocked => 0x3e7b,
            Self::IdsBlocked(_) => 0x3e7c,
        }
    }

    pub(super) fn read<const R: bool>(code: u64, from: &mut Reader<'a, R>) -> Option<Self> {
        Some(match code {
            0x3e | 0x3f => Self::Ack(Ack::read(from, code == 0x3f)?),
            0x3e75 => Self::Abandon(VarInt(from.varint()?)),
            0x3e76 => Self::Status(PathStatus::Backup, from.varint()?),
            0x3e77 => Self::Status(PathStatus::Available, from.varint()?),
            0x3e78 => Self::NewConnectionId(NewConnectionId::read(from)?),
            0x3e79 => Self::RetireConnectionId(from.varint()?),
            0x3e7a => Self::MaxPathId,
            0x3e7b => Self::PathsBlocked,
            0x3e7c => Self::IdsBlocked(from.varint()?),
            _ => return None,
        })
    }

    pub(super) fn encode(&self, path: u64, out: &mut impl Sink) {
        let with_ecn = matches!(self, Self::Ack(ack) if ack.ecn.is_some());
        out.varint(self.type_code() + u64::from(with_ecn));
        out.varint(path);
        match *self {
            Self::Ack(ref ack) => ack.encode_fields(out),
            Self::NewConnectionId(new) => new.encode_fields(out),
            Self::Abandon(VarInt(value))
            | Self::Status(_, value)
            | Self::RetireConnectionId(value)
            | Self::IdsBlocked(value) => out.varint(value),
            Self::MaxPathId | Self::PathsBlocked => {}
        }
    }
}

/// A PATH_ACK frame to send or, with no path, an ACK frame.
pub(crate) struct AckFor<R>(pub(crate) Option<PathId>, pub(crate) Ack<R>);

impl<R: Iterator<Item = Range<u64>> + Clone> Encode for AckFor<R> {
    fn encode(&self, out: &mut impl Sink) {
        let Self(Some(path), ack) = self else {
            return self.1.encode(out);
        };
        out.varint(PATH_ACK + u64::from(ack.ecn.is_some()));
        out.varint((*path).into());
        ack.encode_fields(out);
    }
}

/// Each address is the length of its IP address in one byte, that address, and the port.
pub(crate) fn write_addresses(addresses: &[SocketAddr]) -> Vec<u8> {
    let mut out = Vec::new();
    for address in addresses {
        match address.ip() {
            IpAddr::V4(ip) => out.short_prefixed(&ip.octets()),
            IpAddr::V6(ip) => out.short_prefixed(&ip.octets()),
        }
        out.bytes(&address.port().to_be_bytes());
    }
    out
}

pub(crate) fn read_addresses(list: &[u8]) -> Option<Vec<SocketAddr>> {
    let (mut from, mut addresses): (Forward, _) = (Reader(list), Vec::new());
    while !from.is_empty() {
        let ip = match from.byte()? {
            4 => IpAddr::from(from.array::<4>()?),
            16 => IpAddr::from(from.array::<16>()?),
            _ => return None,
        };
        addresses.push(SocketAddr::new(ip, u16::from_be_bytes(from.array()?)));
    }
    Some(addresses)
}
