//! qlog traces (draft-ietf-quic-qlog-main-schema and -quic-events), as JSON text sequences.
//!
//! Every string written here is ours or is hex, so nothing needs escaping.

use std::fmt::{self, Display, Formatter};
use std::io::Write;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use crate::path::link::Link;
use crate::wire::ack::{Ack, AckRanges};
use crate::wire::frame::{Frame, Frames, NewConnectionId};
use crate::wire::header::PacketKind;
use crate::wire::multipath::PathFrame;
use crate::{ConnectionError, ConnectionId, Dir, PathId, PathStats, Side, Version};

pub(crate) struct Qlog {
    /// Dropped at the first failed write: a full disk must not end a connection.
    out: Option<Box<dyn Write + Send>>,
    start: Instant,
    /// The path that events are about. Any but the initial one is named as their tuple.
    pub(crate) path: PathId,
}

/// A packet, and the plaintext that holds its frames.
pub(crate) struct Packet<'a> {
    pub(crate) kind: PacketKind,
    pub(crate) version: Version,
    pub(crate) number: u64,
    pub(crate) len: usize,
    pub(crate) payload: &'a [u8],
}

impl Qlog {
    pub(crate) fn new(
        out: Box<dyn Write + Send>,
        start: Instant,
        side: Side,
        id: &ConnectionId,
    ) -> Self {
        let mut qlog = Self {
            out: Some(out),
            start,
            path: PathId::INITIAL,
        };
        qlog.record(format_args!(
            concat!(
                r#"{{"file_schema":"urn:ietf:params:qlog:file:sequential","#,
                r#""serialization_format":"application/qlog+json-seq","title":"ebbtide","#,
                r#""trace":{{"vantage_point":{{"type":"{}"}},"#,
                r#""common_fields":{{"group_id":"{}","time_format":"relative_to_epoch","#,
                r#""reference_time":{{"clock_type":"monotonic","epoch":"unknown"}}}},"#,
                r#""event_schemas":["urn:ietf:params:qlog:events:quic"]}}}}"#,
            ),
            side, id,
        ));
        qlog
    }

    pub(crate) fn packet_sent(&mut self, now: Instant, packet: &Packet<'_>) {
        self.event(now, "packet_sent", format_args!("{packet}"));
    }

    pub(crate) fn packet_received(&mut self, now: Instant, packet: &Packet<'_>) {
        self.event(now, "packet_received", format_args!("{packet}"));
    }

    pub(crate) fn packet_lost(&mut self, now: Instant, kind: PacketKind, number: u64) {
        self.event(now, "packet_lost", format_args!("{}", Header(kind, number)));
    }

    pub(crate) fn established(&mut self, now: Instant, version: Version) {
        self.event(
            now,
            "version_information",
            format_args!(r#""chosen_version":"{:08x}""#, version.number()),
        );
        self.event(
            now,
            "connection_state_updated",
            format_args!(r#""new":"handshake_completed""#),
        );
    }

    pub(crate) fn mtu_updated(&mut self, now: Instant, mtu: u16) {
        self.event(now, "mtu_updated", format_args!(r#""new":{mtu}"#));
    }

    /// Without its addresses, a tuple counts as abandoned.
    pub(crate) fn path_updated(&mut self, now: Instant, path: Option<PathStats>) {
        let end = |address: SocketAddr| {
            let (v, ip, port) = (
                if address.is_ipv4() { 4 } else { 6 },
                address.ip(),
                address.port(),
            );
            format!(r#"{{"ip_v{v}":"{ip}","port_v{v}":{port}}}"#)
        };
        let details = path.map_or(String::new(), |path| {
            let (local, remote) = (end(path.local), end(path.remote));
            let state = format!(
                r#""status":"{:?}","health":"{:?}""#,
                path.status, path.health
            );
            format!(
                r#","tuple_local":{local},"tuple_remote":{remote},{}"#,
                state.to_lowercase()
            )
        });
        let id = self.tuple().unwrap_or_default();
        self.event(
            now,
            "tuple_assigned",
            format_args!(r#""tuple_id":"{id}"{details}"#),
        );
    }

    fn tuple(&self) -> Option<String> {
        (self.path != PathId::INITIAL).then(|| self.path.to_string())
    }

    pub(crate) fn metrics(&mut self, now: Instant, link: &Link) {
        let rtt = &link.rtt;
        let [min, smoothed, latest, variance] =
            [rtt.min, rtt.smoothed, rtt.latest, rtt.variation].map(millis);
        let (window, in_flight) = (link.window(), link.in_flight);
        let data = format_args!(
            concat!(
                r#""min_rtt":{},"smoothed_rtt":{},"latest_rtt":{},"rtt_variance":{},"#,
                r#""congestion_window":{},"bytes_in_flight":{}"#,
            ),
            min, smoothed, latest, variance, window, in_flight,
        );
        self.event(now, "recovery_metrics_updated", data);
    }

    pub(crate) fn closed(&mut self, now: Instant, error: &ConnectionError) {
        let (initiator, trigger) = match error {
            ConnectionError::VersionMismatch => ("local", "version_mismatch"),
            ConnectionError::TransportError(_) => ("local", "error"),
            ConnectionError::ConnectionClosed(_) => ("remote", "error"),
            ConnectionError::ApplicationClosed(_) => ("remote", "application"),
            ConnectionError::LocallyClosed => ("local", "application"),
            ConnectionError::Tcp(_) => ("remote", "error"),
            ConnectionError::Reset => ("remote", "stateless_reset"),
            ConnectionError::TimedOut(timeout) if timeout.is_handshake() => {
                ("local", "handshake_timeout")
            }
            ConnectionError::TimedOut(_) => ("local", "idle_timeout"),
        };
        self.event(
            now,
            "connection_closed",
            format_args!(r#""initiator":"{initiator}","trigger":"{trigger}""#),
        );
        self.flush();
    }

    /// The process may exit as soon as its connections have closed.
    pub(crate) fn flush(&mut self) {
        self.out.take_if(|out| out.flush().is_err());
    }

    fn event(&mut self, now: Instant, name: &str, data: fmt::Arguments<'_>) {
        self.event_in(now, "quic", name, data);
    }

    pub(crate) fn event_in(
        &mut self,
        now: Instant,
        schema: &str,
        name: &str,
        data: fmt::Arguments<'_>,
    ) {
        let time = millis(now.saturating_duration_since(self.start));
        let tuple = self
            .tuple()
            .map_or(String::new(), |id| format!(r#""tuple":"{id}","#));
        self.record(format_args!(
            r#"{{"time":{time},{tuple}"name":"{schema}:{name}","data":{{{data}}}}}"#
        ));
    }

    fn record(&mut self, json: fmt::Arguments<'_>) {
        self.out
            .take_if(|out| out.write_all(format!("\x1e{json}\n").as_bytes()).is_err());
    }
}

fn millis(time: Duration) -> f64 {
    time.as_micros() as f64 / 1000.0
}

struct Header(PacketKind, u64);

impl Display for Header {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let kind = match self.0 {
            PacketKind::Initial => "initial",
            PacketKind::ZeroRtt => "0RTT",
            PacketKind::Handshake => "handshake",
            PacketKind::OneRtt => "1RTT",
        };
        write!(
            f,
            r#""header":{{"packet_type":"{kind}","packet_number":{}}}"#,
            self.1
        )
    }
}

impl Display for Packet<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(
            f,
            r#"{},"raw":{{"length":{}}},"frames":["#,
            Header(self.kind, self.number),
            self.len
        )?;
        for (index, frame) in Frames::new(self.payload, self.version.is_reversed())
            .flatten()
            .enumerate()
        {
            write!(f, r#"{}{{"frame_type":"#, if index == 0 { "" } else { "," })?;
            write_frame(f, &frame)?;
            f.write_str("}")?;
        }
        f.write_str("]")
    }
}

/// Writes a frame's type, and then its fields.
pub(crate) fn write_frame(f: &mut Formatter<'_>, frame: &Frame<'_>) -> fmt::Result {
    let raw = |len: usize| format!(r#""raw":{{"payload_length":{len}}}"#);
    let hex = |data: [u8; 8]| format!(r#""data":"{:016x}""#, u64::from_be_bytes(data));
    let kind = |dir: Dir| {
        format!(
            r#""stream_type":"{}directional""#,
            if dir == Dir::Bi { "bi" } else { "uni" }
        )
    };
    match *frame {
        Frame::Padding(len) => write!(f, r#""padding",{}"#, raw(len)),
        Frame::Ping => f.write_str(r#""ping""#),
        Frame::Ack(ref ack) => write_ack(f, "ack", ack),
        Frame::ResetStream {
            id,
            code,
            final_size,
        } => write!(
            f,
            r#""reset_stream","stream_id":{id},"error":"unknown","error_code":{code},"final_size":{final_size}"#
        ),
        Frame::StopSending { id, code } => {
            write!(
                f,
                r#""stop_sending","stream_id":{id},"error":"unknown","error_code":{code}"#
            )
        }
        Frame::Crypto { offset, data } => {
            write!(f, r#""crypto","offset":{offset},{}"#, raw(data.len()))
        }
        Frame::NewToken(token) => write!(f, r#""new_token","token":{{{}}}"#, raw(token.len())),
        Frame::Stream(chunk, data) => {
            let (id, offset, fin) = (chunk.id, chunk.offset, chunk.fin);
            write!(
                f,
                r#""stream","stream_id":{id},"offset":{offset},"fin":{fin},{}"#,
                raw(data.len())
            )
        }
        Frame::MaxData(limit) => write!(f, r#""max_data","maximum":{limit}"#),
        Frame::MaxStreamData(id, limit) => {
            write!(f, r#""max_stream_data","stream_id":{id},"maximum":{limit}"#)
        }
        Frame::MaxStreams(dir, limit) => {
            write!(f, r#""max_streams",{},"maximum":{limit}"#, kind(dir))
        }
        Frame::DataBlocked(limit) => write!(f, r#""data_blocked","limit":{limit}"#),
        Frame::StreamDataBlocked(id, limit) => write!(
            f,
            r#""stream_data_blocked","stream_id":{id},"limit":{limit}"#
        ),
        Frame::StreamsBlocked(dir, limit) => {
            write!(f, r#""streams_blocked",{},"limit":{limit}"#, kind(dir))
        }
        Frame::NewConnectionId(new) => write_new_id(f, "new_connection_id", &new),
        Frame::RetireConnectionId(sequence) => {
            write!(f, r#""retire_connection_id","sequence_number":{sequence}"#)
        }
        Frame::PathChallenge(data) => write!(f, r#""path_challenge",{}"#, hex(data)),
        Frame::PathResponse(data) => write!(f, r#""path_response",{}"#, hex(data)),
        Frame::Close(close) => {
            let space = if close.frame_type.is_some() {
                "transport"
            } else {
                "application"
            };
            write!(
                f,
                r#""connection_close","error_space":"{space}","error_code":{}"#,
                close.code
            )
        }
        Frame::HandshakeDone => f.write_str(r#""handshake_done""#),
        Frame::Datagram(data) => write!(f, r#""datagram",{}"#, raw(data.len())),
        Frame::ImmediateAck
        | Frame::AckFrequency(_)
        | Frame::Addresses(..)
        | Frame::PspKeys(..) => {
            write!(f, r#""unknown","frame_type_bytes":{}"#, frame.type_code())
        }
        // The schema has no multipath frames, but lets any frame have further fields.
        Frame::Path(id, ref inner) => {
            let code = frame.type_code();
            write!(
                f,
                r#""unknown","frame_type_bytes":{code},"path_id":{id},"name":"#
            )?;
            write_path_frame(f, inner)
        }
    }
}

fn write_path_frame(f: &mut Formatter<'_>, frame: &PathFrame<'_>) -> fmt::Result {
    match *frame {
        PathFrame::Ack(ref ack) => write_ack(f, "path_ack", ack),
        PathFrame::Abandon(code) => write!(f, r#""path_abandon","error_code":{code}"#),
        PathFrame::Status(status, sequence) => {
            let status = format!("{status:?}").to_lowercase();
            write!(f, r#""path_status_{status}","sequence_number":{sequence}"#)
        }
        PathFrame::NewConnectionId(new) => write_new_id(f, "path_new_connection_id", &new),
        PathFrame::RetireConnectionId(sequence) => {
            write!(
                f,
                r#""path_retire_connection_id","sequence_number":{sequence}"#
            )
        }
        PathFrame::MaxPathId => f.write_str(r#""max_path_id""#),
        PathFrame::PathsBlocked => f.write_str(r#""paths_blocked""#),
        PathFrame::IdsBlocked(sequence) => {
            write!(f, r#""path_cids_blocked","sequence_number":{sequence}"#)
        }
    }
}

fn write_ack(f: &mut Formatter<'_>, name: &str, ack: &Ack<AckRanges<'_>>) -> fmt::Result {
    let ranges = ack.ranges.clone().map(|range| [range.start, range.end - 1]);
    write!(
        f,
        r#""{name}","acked_ranges":{:?}"#,
        ranges.collect::<Vec<_>>()
    )?;
    ack.ecn.map_or(Ok(()), |e| {
        write!(f, r#","ect0":{},"ect1":{},"ce":{}"#, e.ect0, e.ect1, e.ce)
    })
}

fn write_new_id(f: &mut Formatter<'_>, name: &str, new: &NewConnectionId) -> fmt::Result {
    write!(
        f,
        r#""{name}","sequence_number":{},"retire_prior_to":{},"connection_id":"{}""#,
        new.sequence, new.retire_prior_to, new.id
    )
}
