//! The SETTINGS frame (RFC 9114 section 7.2.4).

use bytes::BytesMut;
use ebbtide::Side;

use crate::{
    Config,
    error::{Code, Violation},
    frame::{self, put_varint, take_varint},
};

const QPACK_MAX_TABLE_CAPACITY: u64 = 0x01;
const MAX_FIELD_SECTION_SIZE: u64 = 0x06;
const QPACK_BLOCKED_STREAMS: u64 = 0x07;
const ENABLE_CONNECT_PROTOCOL: u64 = 0x08;
const H3_DATAGRAM: u64 = 0x33;

/// What the peer has announced.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Settings {
    pub(crate) max_field_section_size: Option<u64>,
    pub(crate) qpack_max_table_capacity: u64,
    pub(crate) qpack_blocked_streams: u64,
    pub(crate) extended_connect: bool,
    pub(crate) datagrams: bool,
}

impl Settings {
    pub(crate) fn decode(mut payload: &[u8]) -> Result<Self, Violation> {
        let invalid = |reason| Violation::new(Code::SETTINGS_ERROR, reason);
        let mut settings = Self::default();
        let mut seen = Vec::new();
        while !payload.is_empty() {
            let (Some(id), Some(value)) = (take_varint(&mut payload), take_varint(&mut payload))
            else {
                return Err(Violation::new(Code::FRAME_ERROR, "truncated setting"));
            };
            if seen.contains(&id) {
                return Err(invalid("repeated setting"));
            }
            seen.push(id);
            match id {
                0x00 | 0x02..=0x05 => return Err(invalid("setting of HTTP/2")),
                ENABLE_CONNECT_PROTOCOL | H3_DATAGRAM if value > 1 => {
                    return Err(invalid("switch that is neither 0 nor 1"));
                }
                QPACK_MAX_TABLE_CAPACITY => settings.qpack_max_table_capacity = value,
                MAX_FIELD_SECTION_SIZE => settings.max_field_section_size = Some(value),
                QPACK_BLOCKED_STREAMS => settings.qpack_blocked_streams = value,
                ENABLE_CONNECT_PROTOCOL => settings.extended_connect = value == 1,
                H3_DATAGRAM => settings.datagrams = value == 1,
                _ => {}
            }
        }
        Ok(settings)
    }
}

/// Writes the frame that announces `config`.
pub(crate) fn put_frame(out: &mut BytesMut, config: &Config, side: Side) {
    let mut payload = BytesMut::new();
    let mut put = |id, value| {
        put_varint(&mut payload, id);
        put_varint(&mut payload, value);
    };
    put(MAX_FIELD_SECTION_SIZE, config.max_field_section_size.into());
    if config.qpack_table_capacity > 0 {
        put(QPACK_MAX_TABLE_CAPACITY, config.qpack_table_capacity.into());
        put(QPACK_BLOCKED_STREAMS, config.qpack_blocked_streams.into());
    }
    if config.extended_connect && side == Side::Server {
        put(ENABLE_CONNECT_PROTOCOL, 1);
    }
    if config.datagrams {
        put(H3_DATAGRAM, 1);
    }
    if config.grease {
        put(frame::reserved_identifier(), fastrand::u16(..).into());
    }
    frame::put_frame(out, frame::SETTINGS, &payload);
}
