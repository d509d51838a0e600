//! A second, minimal implementation of QUIC's packets, for playing a peer that misbehaves.

use ebbtide_proto::{Side, Version};

mod bare;
pub(crate) mod frame;
mod packet;
mod rig;

pub(crate) use self::bare::{BarePeer, Parameters};
pub(crate) use self::packet::{Kind, Packet};
pub(crate) use self::rig::Rig;

pub(crate) const VERSIONS: [Version; 3] = [Version::V1, Version::V2, Version::Reverso];

/// Each version with each side as the target.
pub(crate) fn every_target() -> impl Iterator<Item = (Version, Side)> {
    let both = |version| [(version, Side::Client), (version, Side::Server)];
    VERSIONS.into_iter().flat_map(both)
}

/// RFC 9000 §20.1, RFC 9001 §4.8 and RFC 9368 §10.2.
pub(crate) mod code {
    pub(crate) const CONNECTION_REFUSED: u64 = 0x02;
    pub(crate) const FLOW_CONTROL_ERROR: u64 = 0x03;
    pub(crate) const STREAM_LIMIT_ERROR: u64 = 0x04;
    pub(crate) const STREAM_STATE_ERROR: u64 = 0x05;
    pub(crate) const FINAL_SIZE_ERROR: u64 = 0x06;
    pub(crate) const FRAME_ENCODING_ERROR: u64 = 0x07;
    pub(crate) const TRANSPORT_PARAMETER_ERROR: u64 = 0x08;
    pub(crate) const CONNECTION_ID_LIMIT_ERROR: u64 = 0x09;
    pub(crate) const PROTOCOL_VIOLATION: u64 = 0x0a;
    pub(crate) const INVALID_TOKEN: u64 = 0x0b;
    pub(crate) const APPLICATION_ERROR: u64 = 0x0c;
    pub(crate) const CRYPTO_BUFFER_EXCEEDED: u64 = 0x0d;
    pub(crate) const KEY_UPDATE_ERROR: u64 = 0x0e;
    pub(crate) const NO_VIABLE_PATH: u64 = 0x10;
    pub(crate) const VERSION_NEGOTIATION_ERROR: u64 = 0x11;
    pub(crate) const UNEXPECTED_MESSAGE: u64 = 0x10a;
    pub(crate) const DECRYPT_ERROR: u64 = 0x133;
    pub(crate) const PROTOCOL_VERSION: u64 = 0x146;
    pub(crate) const MISSING_EXTENSION: u64 = 0x16d;
    pub(crate) const NO_APPLICATION_PROTOCOL: u64 = 0x178;
}
