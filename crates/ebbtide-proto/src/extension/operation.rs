//! The operations, and the anchors that each one has.

use std::fmt;
use std::sync::Arc;

use super::AGREEMENTS;
use crate::VarInt;

/// Where a hook is attached to an operation.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Anchor {
    /// Before it. Any number of extensions may watch here. They cannot write the connection's
    /// fields or call operations, but may write their own, reserve frames and inject payloads.
    Pre,
    /// In its place. One extension at most may do so.
    Replace,
    /// After it, on the terms of [`Pre`](Self::Pre).
    Post,
    /// In its place, for the application alone to call.
    External,
}

impl Anchor {
    /// The anchor that is displayed as `name`.
    pub fn from_name(name: &str) -> Option<Self> {
        let all = [Self::Pre, Self::Replace, Self::Post, Self::External];
        all.into_iter().find(|anchor| anchor.name() == name)
    }

    fn name(self) -> &'static str {
        match self {
            Self::Pre => "pre",
            Self::Replace => "replace",
            Self::Post => "post",
            Self::External => "external",
        }
    }

    pub(crate) fn is_passive(self) -> bool {
        matches!(self, Self::Pre | Self::Post)
    }
}

impl fmt::Display for Anchor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

macro_rules! operations {
    (
        plain { $($(#[$plain_doc:meta])* $plain:ident = $plain_name:literal;)* }
        numbered { $($(#[$doc:meta])* $numbered:ident = $name:literal;)* }
    ) => {
        /// A step in a connection's life that can be watched or replaced.
        ///
        /// Arguments are listed in order. Times are in microseconds, and moments count from the
        /// connection's creation. *Own* operations concern one extension, which replaces them
        /// without conflict. *Events* have only `post`. A *decision* passes its replacer the core's
        /// choice as a further argument, and its `post` hooks the choice that was made. Its
        /// arguments and records never grow; more is learnt through fields.
        #[derive(Debug, Clone, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Operation {
            $($(#[$plain_doc])* $plain,)*
            $($(#[$doc])* $numbered(u64),)*
            /// One that an extension defines. Input, output and result are as it sees fit.
            Named(Arc<str>),
        }

        enum Kind {
            $($plain,)*
            $($numbered,)*
            Named,
        }

        impl Operation {
            pub(crate) const KINDS: usize = Kind::Named as usize + 1;

            /// The operation of this name and parameter. Names with a dot are left to extensions.
            pub fn from_name(name: &str, parameter: Option<u64>) -> Option<Self> {
                match (name, parameter) {
                    $(($plain_name, None) => Some(Self::$plain),)*
                    $(($name, Some(parameter)) => Some(Self::$numbered(parameter)),)*
                    (name, None) if name.contains('.') => Some(Self::Named(name.into())),
                    _ => None,
                }
            }

            /// Its name, without the parameter.
            pub fn name(&self) -> &str {
                match self {
                    $(Self::$plain => $plain_name,)*
                    $(Self::$numbered(_) => $name,)*
                    Self::Named(name) => name,
                }
            }

            /// The frame type or transport parameter that it is about.
            pub fn parameter(&self) -> Option<u64> {
                match self {
                    $(Self::$numbered(parameter))|* => Some(*parameter),
                    _ => None,
                }
            }

            #[inline]
            pub(crate) fn kind(&self) -> usize {
                (match self {
                    $(Self::$plain => Kind::$plain,)*
                    $(Self::$numbered(_) => Kind::$numbered,)*
                    Self::Named(_) => Kind::Named,
                }) as usize
            }
        }
    };
}

operations! {
    plain {
        /// Own: the extension is being attached. A result other than 0 calls that off.
        Init = "init";
        /// Own: the peer's transport parameters are known, and any agreement holds.
        Start = "start";
        /// Own: the time set in [`Field::Timer`](super::Field::Timer) has come.
        Timer = "timer";
        /// Own: a payload that it injected was accepted. Path, packet number.
        PacketRecovered = "packet_recovered";
        /// Event: the handshake has completed.
        Established = "established";
        /// Event: the connection has ended, and nothing runs after this. The argument is 0 if an
        /// application closed it, 1 after a timeout, and 2 otherwise.
        Closed = "closed";
        /// Event: a batch has left. Path, packets, bytes.
        PacketsSent = "packets_sent";
        /// Event: a batch has arrived. Path, packets accepted, bytes.
        PacketsReceived = "packets_received";
        /// Event: an ACK frame took packets out of flight. Path, packets, bytes.
        PacketsAcked = "packets_acked";
        /// Event: packets were declared lost. Path, packets, bytes.
        PacketsLost = "packets_lost";
        /// Event: an ack-eliciting 1-RTT packet is about to be sealed. Path, packet number, and
        /// whether it left the [spare room](super::Field::SpareRoom). The input is its frames,
        /// without leading padding. While it is hooked, packets are not sent in runs.
        PayloadSent = "payload_sent";
        /// Event: such a packet has been processed. Path, packet number; the same input. While it
        /// is hooked, packets are decrypted where they arrived, and their data is copied.
        PayloadReceived = "payload_received";
        /// Event: the sender has run out of data. The argument says whether a stream's end is
        /// still in flight.
        Idle = "idle";
        /// Decision: the smoothed round-trip time, up to a minute. Path, sample, the peer's delay.
        UpdateRtt = "update_rtt";
        /// Decision, after each of those: the probe timeout, from a millisecond to a minute. Path.
        ProbeTimeout = "probe_timeout";
        /// Decision: how many packets, from 1 to 4, a probe timeout sends. Path, timeouts in a row.
        Retransmit = "retransmit";
        /// Decision: the spin bit of the next batch. Path.
        SpinBit = "spin_bit";
        /// Congestion control, whose replacer sets the path's window and pacing rate. Signal
        /// (0 new path, 1 acknowledgement, 2 loss, 3 congestion mark, 4 the last loss was false),
        /// path, now, MTU, smoothed RTT, bytes, when the newest of them left, a flag (1: the window
        /// was in use; 2: the congestion is persistent), and the RTT sample or 0.
        Congestion = "congestion";
        /// Decision: the index of the path for the next burst, or `u64::MAX` to wait, which holds
        /// only while data is in flight or paced. Paths, bytes waiting.
        ///
        /// The input has eight little-endian 64-bit numbers for each path: ID, whether it
        /// is a backup, health (0 working, 1 failing), RTT, least RTT, window, bytes in flight, room.
        ChoosePath = "choose_path";
        /// Decision: the index of the stream that opens the next burst, among up to 32 of the highest
        /// priority. Streams. The input has two such numbers for each: ID, unsent bytes.
        ChooseStream = "choose_stream";
    }
    numbered {
        /// Our value of a transport parameter is the output. A result of 0 leaves it out.
        WriteParameter = "write_parameter";
        /// The peer's value is the input; a server reads before it writes. A result other than 0
        /// refuses it.
        ReadParameter = "read_parameter";
        /// The result is the length of a frame's body, or `u64::MAX` if that is malformed. The input
        /// is the rest of the packet, which in VReverso is read from its end. Without a replacer,
        /// the core puts a length before each body.
        ParseFrame = "parse_frame";
        /// A frame has arrived. Path, packet number; its body is the replacer's input. A result
        /// other than 0 blames the peer. The core's own types can be watched, but for STREAM and
        /// DATAGRAM. A frame in a packet that goes unacknowledged may be seen again.
        ProcessFrame = "process_frame";
        /// A reservation's turn has come. Room, path, packet number. The body is the output, and
        /// none is no frame. The room is less than was reserved only if no packet has more. The
        /// result is a tag for the next two.
        WriteFrame = "write_frame";
        /// A frame was acknowledged. Tag.
        FrameAcked = "frame_acked";
        /// A frame seems lost. It may be told again, and may yet be acknowledged. Tag.
        FrameLost = "frame_lost";
    }
}

impl Operation {
    /// Whether it can be hooked there.
    pub fn allows(&self, anchor: Anchor) -> bool {
        use Operation::*;
        if self.parameter().is_some_and(|id| id > VarInt::MAX.0) {
            return false;
        }
        match *self {
            Named(_) => true,
            _ if anchor == Anchor::External => false,
            Init | Start | Timer | PacketRecovered => anchor == Anchor::Replace,
            Established | Closed | PacketsSent | PacketsReceived | PacketsAcked | PacketsLost
            | PayloadSent | PayloadReceived | Idle => anchor == Anchor::Post,
            UpdateRtt | ProbeTimeout | Retransmit | SpinBit | Congestion | ChoosePath
            | ChooseStream => true,
            WriteParameter(id) => !is_core_parameter(id),
            // A server's parameters hold its stateless reset token, which is as good as a key.
            ReadParameter(0x02 | 0x0d) => false,
            ReadParameter(id) => anchor.is_passive() || !is_core_parameter(id),
            ProcessFrame(0x08..=0x0f | 0x30 | 0x31) => false,
            ProcessFrame(code) => anchor.is_passive() || !is_core_frame(code),
            ParseFrame(code) | WriteFrame(code) | FrameAcked(code) | FrameLost(code) => {
                !is_core_frame(code)
            }
        }
    }

    pub(crate) fn is_own(&self) -> bool {
        use Operation::*;
        matches!(self, Init | Start | Timer | PacketRecovered)
    }

    /// Whether its input is for the replacer alone.
    pub(crate) fn has_private_input(&self) -> bool {
        use Operation::*;
        matches!(self, ParseFrame(_) | ProcessFrame(_) | Named(_))
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        self.parameter().map_or(Ok(()), |id| write!(f, "({id:#x})"))
    }
}

/// An extension that wrote one of these could forge stream data.
fn is_core_frame(code: u64) -> bool {
    matches!(
        code,
        0..=0x1f | 0x30 | 0x31 | 0x3e | 0x3f | 0xaf | 0x3e75..=0x3e7c | 0xebb7_1de0..=0xebb7_1de7
    )
}

fn is_core_parameter(id: u64) -> bool {
    let is_reserved = id % 31 == 27;
    is_reserved
        || matches!(
            id,
            0..=0x11 | 0x20 | 0x3e | 0x2ab2 | 0xff04_de1b | 0xebb7_1de0..=AGREEMENTS
        )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::cursor::{Forward, Reader, Sink};
    use crate::wire::frame::Frames;

    #[test]
    fn no_frame_that_the_core_reads_is_left_to_extensions() {
        for code in (0..0x4000).chain(0xebb7_1d00..0xebb7_1e00) {
            let is_read = [0, 1].into_iter().any(|filler| {
                let mut payload = Vec::new();
                payload.varint(code);
                payload.extend([filler; 64]);
                Frames::new(&payload, false).next().unwrap().is_ok()
            });
            assert!(!is_read || is_core_frame(code), "{code:#x}");
        }
    }

    #[test]
    fn no_parameter_that_the_core_writes_is_left_to_extensions() {
        let encoded = crate::TransportConfig::default().params().to_bytes();
        let mut from: Forward = Reader(&encoded);
        while let (Some(id), Some(_)) = (from.varint(), from.prefixed()) {
            assert!(is_core_parameter(id), "{id:#x}");
        }
        assert!(from.is_empty());
    }
}
