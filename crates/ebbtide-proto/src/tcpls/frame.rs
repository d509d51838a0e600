//! The frames of a record, which is read from its end. Streams, flow control, datagrams and closing
//! use QUIC's frames, as VReverso lays them out.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::TcpInfo;
use super::config::bounded_user_timeout;
use super::token::Token;
use crate::error::{Code, TransportError};
use crate::wire::cursor::{Encode, Reader, Sink};
use crate::wire::frame::{self as quic, Frames as QuicFrames};
use crate::{Addresses, PathId, PathStatus, StreamId};

const ACK: u64 = 0x20;
const NEXT: u64 = 0x21;
const SETTINGS: u64 = 0x22;
const JOIN: u64 = 0x23;
const JOINED: u64 = 0x24;
const MESSAGE: u64 = 0x25;
const ECHO: u64 = 0x26;
const REPORT: u64 = 0x27;
const DRAIN: u64 = 0x28;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Frame<'a> {
    Quic(quic::Frame<'a>),
    /// How many records have arrived on this connection, and how long ago the last one did that
    /// asked for this.
    Ack {
        records: u64,
        delay: Duration,
    },
    /// Where the data of the next record belongs.
    Next(Place),
    Settings(Settings<'a>),
    Join(Join),
    /// The server's proof.
    Joined([u8; 32]),
    Message {
        sequence: u64,
        body: &'a [u8],
    },
    Echo,
    Report(Report),
    /// The sender puts nothing more on this connection that would need sending again.
    Drain,
}

/// A stream, and an offset in it.
pub(super) type Place = (StreamId, u64);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Settings<'a> {
    pub(super) failover: bool,
    /// Whether the server issues join tokens.
    pub(super) joins: bool,
    pub(super) early_data_accepted: bool,
    pub(super) user_timeout: Option<Duration>,
    /// QUIC's transport parameters.
    pub(super) params: &'a [u8],
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Join {
    pub(super) token: Token,
    pub(super) path: PathId,
    pub(super) status: PathStatus,
    pub(super) proof: [u8; 32],
}

/// One end's view of a TCP connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Report {
    pub(super) answers_echo: bool,
    pub(super) addresses: Addresses,
    pub(super) tcp: TcpInfo,
}

impl<'a> Frame<'a> {
    /// The longest NEXT frame, and the longest fields of a STREAM frame that starts its record.
    pub(super) const MAX_PLACE_LEN: usize = 17;

    fn read(code: u64, from: &mut Reader<'a, true>) -> Option<Self> {
        Some(match code {
            ACK => Self::Ack {
                records: from.varint()?,
                delay: Duration::from_micros(from.varint()?),
            },
            NEXT => Self::Next((StreamId(from.varint()?), from.varint()?)),
            SETTINGS => {
                let (flags, timeout) = (from.varint()?, from.varint()?);
                Self::Settings(Settings {
                    failover: flags & 1 != 0,
                    joins: flags & 2 != 0,
                    early_data_accepted: flags & 4 != 0,
                    user_timeout: (timeout > 0)
                        .then(|| bounded_user_timeout(Duration::from_millis(timeout))),
                    params: from.prefixed()?,
                })
            }
            JOIN => Self::Join(Join {
                token: Token(from.array()?),
                path: read_path(from)?,
                status: read_status(from)?,
                proof: from.array()?,
            }),
            JOINED => Self::Joined(from.array()?),
            MESSAGE => Self::Message {
                sequence: from.varint()?,
                body: from.prefixed()?,
            },
            ECHO => Self::Echo,
            REPORT => Self::Report(Report::read(from)?),
            DRAIN => Self::Drain,
            _ => return None,
        })
    }

    /// The frame by itself, as the plaintext of a record.
    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.encoded_len()];
        self.write(&mut bytes, true);
        bytes
    }
}

impl Encode for Frame<'_> {
    fn encode(&self, out: &mut impl Sink) {
        let mut fields = |fields: &[u64]| fields.iter().for_each(|field| out.varint(*field));
        match self {
            Self::Quic(frame) => frame.encode(out),
            Self::Ack { records, delay } => fields(&[ACK, *records, micros(*delay)]),
            Self::Next((id, offset)) => fields(&[NEXT, id.0, *offset]),
            Self::Settings(settings) => {
                let flags = flags([
                    settings.failover,
                    settings.joins,
                    settings.early_data_accepted,
                ]);
                let timeout = settings.user_timeout.unwrap_or_default();
                fields(&[SETTINGS, flags, timeout.as_millis() as u64]);
                out.prefixed(settings.params);
            }
            Self::Join(join) => {
                out.varint(JOIN);
                out.bytes(&join.token.0);
                write_path_status(out, join.path, join.status);
                out.bytes(&join.proof);
            }
            Self::Joined(proof) => {
                out.varint(JOINED);
                out.bytes(proof);
            }
            Self::Message { sequence, body } => {
                fields(&[MESSAGE, *sequence]);
                out.prefixed(body);
            }
            Self::Echo => fields(&[ECHO]),
            Self::Report(report) => report.encode(out),
            Self::Drain => fields(&[DRAIN]),
        }
    }
}

impl Report {
    fn read(from: &mut Reader<'_, true>) -> Option<Self> {
        let flags = from.varint()?;
        let small = |from: &mut Reader<'_, true>| u32::try_from(from.varint()?).ok();
        Some(Self {
            answers_echo: flags & 1 != 0,
            addresses: Addresses {
                local: read_address(from)?,
                remote: read_address(from)?,
            },
            tcp: TcpInfo {
                rtt: Duration::from_micros(small(from)?.into()),
                min_rtt: Duration::from_micros(small(from)?.into()),
                congestion_window: from.varint()?,
                segment_size: small(from)?,
                retransmissions: small(from)?,
                delivery_rate: from.varint()?,
                client_clock: Some(small(from)?).filter(|_| flags & 2 != 0),
                window_scales: Some(from.array()?).filter(|_| flags & 4 != 0),
                fast_open: flags & 8 != 0,
            },
        })
    }

    fn encode(&self, out: &mut impl Sink) {
        let tcp = &self.tcp;
        out.varint(REPORT);
        out.varint(flags([
            self.answers_echo,
            tcp.client_clock.is_some(),
            tcp.window_scales.is_some(),
            tcp.fast_open,
        ]));
        write_address(out, self.addresses.local);
        write_address(out, self.addresses.remote);
        for field in [
            micros(tcp.rtt),
            micros(tcp.min_rtt),
            tcp.congestion_window,
            tcp.segment_size.into(),
            tcp.retransmissions.into(),
            tcp.delivery_rate,
            tcp.client_clock.unwrap_or(0).into(),
        ] {
            out.varint(field.min(crate::VarInt::MAX.0));
        }
        out.bytes(&tcp.window_scales.unwrap_or_default());
    }
}

/// The first is the lowest bit.
fn flags<const N: usize>(bits: [bool; N]) -> u64 {
    bits.iter()
        .rfold(0, |flags, bit| flags << 1 | u64::from(*bit))
}

fn micros(time: Duration) -> u64 {
    time.as_micros().min(u32::MAX.into()) as u64
}

pub(super) fn read_path<const R: bool>(from: &mut Reader<'_, R>) -> Option<PathId> {
    u32::try_from(from.varint()?).ok().map(PathId::from)
}

pub(super) fn read_status<const R: bool>(from: &mut Reader<'_, R>) -> Option<PathStatus> {
    match from.varint()? {
        0 => Some(PathStatus::Available),
        1 => Some(PathStatus::Backup),
        _ => None,
    }
}

pub(super) fn write_path_status(out: &mut impl Sink, path: PathId, status: PathStatus) {
    out.varint(u32::from(path).into());
    out.varint((status == PathStatus::Backup).into());
}

pub(super) fn read_address<const R: bool>(from: &mut Reader<'_, R>) -> Option<SocketAddr> {
    let ip = match from.byte()? {
        4 => IpAddr::from(from.array::<4>()?),
        6 => IpAddr::from(from.array::<16>()?),
        _ => return None,
    };
    Some(SocketAddr::new(ip, u16::from_be_bytes(from.array()?)))
}

pub(super) fn write_address(out: &mut impl Sink, address: SocketAddr) {
    out.bytes(&[if address.is_ipv4() { 4 } else { 6 }]);
    match address.ip() {
        IpAddr::V4(ip) => out.bytes(&ip.octets()),
        IpAddr::V6(ip) => out.bytes(&ip.octets()),
    }
    out.bytes(&address.port().to_be_bytes());
}

/// The frames of a record's plaintext, last first. An error ends the iteration.
pub(super) struct Frames<'a>(pub(super) &'a [u8]);

impl<'a> Iterator for Frames<'a> {
    type Item = Result<Frame<'a>, TransportError>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let all = std::mem::take(&mut self.0);
        let mut from = Reader::<true>(all);
        let Some(code @ ACK..=DRAIN) = from.varint() else {
            let mut frames = QuicFrames::new(all, true);
            let frame = frames.next()?;
            self.0 = &all[..frames.bytes_left()];
            return Some(frame.map(Frame::Quic));
        };
        let Some(frame) = Frame::read(code, &mut from) else {
            let error = Code::FRAME_ENCODING_ERROR.because("malformed frame");
            return Some(Err(error.in_frame(code)));
        };
        self.0 = from.0;
        Some(Ok(frame))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_frame_reads_back_and_none_survives_the_loss_of_a_byte() {
        let tcp = TcpInfo {
            rtt: Duration::from_micros(20_500),
            congestion_window: 1 << 33,
            window_scales: Some([7, 10]),
            client_clock: Some(u32::MAX),
            ..TcpInfo::default()
        };
        let frames = [
            Frame::Quic(quic::Frame::MaxData(70_000)),
            Frame::Ack {
                records: 9,
                delay: Duration::from_millis(3),
            },
            Frame::Next((StreamId(4), 1 << 40)),
            Frame::Settings(Settings {
                failover: true,
                joins: false,
                early_data_accepted: true,
                user_timeout: Some(Duration::from_millis(250)),
                params: b"params",
            }),
            Frame::Join(Join {
                token: Token([1; 32]),
                path: 70.into(),
                status: PathStatus::Backup,
                proof: [2; 32],
            }),
            Frame::Joined([3; 32]),
            Frame::Message {
                sequence: 300,
                body: b"body",
            },
            Frame::Report(Report {
                answers_echo: true,
                addresses: Addresses {
                    local: "192.0.2.1:443".parse().unwrap(),
                    remote: "[2001:db8::1]:9".parse().unwrap(),
                },
                tcp,
            }),
        ];
        let record: Vec<u8> = frames.iter().rev().flat_map(Frame::to_bytes).collect();
        assert_eq!(
            Frames(&record).collect::<Result<Vec<_>, _>>().unwrap(),
            frames
        );
        for frame in frames {
            let cut = &frame.to_bytes()[1..];
            assert!(Frames(cut).next().unwrap().is_err(), "{frame:?}");
        }
    }

    #[test]
    fn the_documented_example_is_right() {
        assert_eq!(
            Frame::Next((StreamId(4), 1000)).to_bytes(),
            [0x0f, 0xa1, 0x10, 0x84]
        );
    }
}
