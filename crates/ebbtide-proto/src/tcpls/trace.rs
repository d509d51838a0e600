//! TCPLS's events in a qlog trace. Tokens, proofs and the bodies of messages are left out.

use std::fmt::{self, Display, Formatter};
use std::time::Instant;

use super::frame::{Frame, Frames};
use crate::PathId;
use crate::qlog::{Qlog, write_frame};

/// `place` is the number of the record's connection, and its own.
#[cold]
pub(super) fn record(
    qlog: &mut Qlog,
    now: Instant,
    name: &str,
    place: (Option<u64>, u64),
    plaintext: &[u8],
) {
    let (connection, number) = (place.0.unwrap_or(0), place.1);
    let (len, frames) = (plaintext.len(), FrameList(plaintext));
    let data = format_args!(
        r#""connection":{connection},"record_number":{number},"raw":{{"payload_length":{len}}},"frames":[{frames}]"#
    );
    qlog.event_in(now, "tcpls", name, data);
}

pub(super) fn connection(qlog: &mut Qlog, now: Instant, name: &str, path: PathId, connection: u64) {
    let data = format_args!(r#""path":{path},"connection":{connection}"#);
    qlog.event_in(now, "tcpls", name, data);
}

struct FrameList<'a>(&'a [u8]);

impl Display for FrameList<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (index, frame) in Frames(self.0).flatten().enumerate() {
            write!(f, r#"{}{{"frame_type":"#, if index == 0 { "" } else { "," })?;
            match frame {
                Frame::Quic(frame) => write_frame(f, &frame),
                Frame::Ack { records, .. } => write!(f, r#""record_ack","records":{records}"#),
                Frame::Next((id, offset)) => {
                    write!(f, r#""next","stream_id":{id},"offset":{offset}"#)
                }
                Frame::Message { sequence, .. } => write!(f, r#""message","sequence":{sequence}"#),
                Frame::Settings(_) => f.write_str(r#""settings""#),
                Frame::Join(_) => f.write_str(r#""join""#),
                Frame::Joined(_) => f.write_str(r#""joined""#),
                Frame::Echo => f.write_str(r#""echo""#),
                Frame::Report(_) => f.write_str(r#""report""#),
                Frame::Drain => f.write_str(r#""drain""#),
            }?;
            f.write_str("}")?;
        }
        Ok(())
    }
}
