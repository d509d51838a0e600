//! Acts on the frames of an authenticated packet.

use std::time::Instant;

use bytes::Bytes;

use super::Connection;
use super::handshake::Role;
use super::receive::Packet;
use crate::error::{Code, TransportError};
#[cfg(feature = "extension")]
use crate::extension::Anchor;
use crate::limits::TOKEN_BYTES;
use crate::path::RouteId;
use crate::quic::landing::position;
use crate::recovery::received::MIN_ACK_DELAY;
use crate::stream::{Arrival, Outcome};
use crate::wire::frame::{AckFrequency, Frame, Frames, NewConnectionId, sole_stream_frame};
use crate::wire::header::{PacketKind, Space};
use crate::wire::multipath::PathFrame;
use crate::{Event, PathId, Side};

/// What sorts of frame a packet held.
#[derive(Debug, Default, Clone, Copy)]
pub(super) struct Contents {
    pub(super) ack_eliciting: bool,
    pub(super) non_probing: bool,
}

impl Connection {
    /// Returns `None` for a packet that must go unacknowledged.
    #[inline]
    pub(super) fn on_frames(
        &mut self,
        now: Instant,
        route: RouteId,
        packet: &Packet<'_>,
    ) -> Result<Option<Contents>, TransportError> {
        let reversed = packet.version.is_reversed();
        // Landed data goes first, before another frame can overwrite or free its place.
        let (chunk, arrival, lead) = match packet.landed {
            Some(landed) => (
                landed.chunk,
                landed.arrival,
                landed.alone.then_some(landed.at),
            ),
            None => match sole_stream_frame(packet.payload, reversed) {
                Some((chunk, data)) if packet.kind == PacketKind::OneRtt => (
                    chunk,
                    Arrival::Elsewhere(data),
                    Some(position(packet.payload, data)),
                ),
                _ => return self.on_each_frame(now, route, packet),
            },
        };
        if !reversed {
            self.predictor.observe(chunk, lead);
        }
        match self.streams.on_data(chunk, arrival)? {
            Outcome::Refused => Ok(None),
            Outcome::Taken if lead.is_some() => Ok(Some(Contents {
                ack_eliciting: true,
                non_probing: true,
            })),
            Outcome::Taken => self.on_each_frame(now, route, packet),
        }
    }

    fn on_each_frame(
        &mut self,
        now: Instant,
        route: RouteId,
        packet: &Packet<'_>,
    ) -> Result<Option<Contents>, TransportError> {
        if packet.payload.is_empty() {
            return Err(Code::PROTOCOL_VIOLATION.because("a packet with no frames"));
        }
        let reversed = packet.version.is_reversed();
        let (mut contents, mut datagrams) = (Contents::default(), 0);
        let mut frames = Frames::new(packet.payload, reversed);
        while let (before, Some(frame)) = (frames.bytes_left(), frames.next()) {
            #[cfg(feature = "extension")]
            if let Err(error) = frame {
                frames = Frames::new(self.on_unknown_frame(packet, before, error)?, reversed);
                (contents.ack_eliciting, contents.non_probing) = (true, true);
                match self.lifecycle.is_open() {
                    true => continue,
                    false => return Ok(None),
                }
            }
            let frame = frame?;
            contents.ack_eliciting |= frame.is_ack_eliciting();
            contents.non_probing |= !frame.is_probing();
            let blame = |error: TransportError| error.in_frame(frame.type_code());
            if !is_allowed(&frame, packet.kind, self.side) {
                return Err(blame(
                    Code::PROTOCOL_VIOLATION.because("a frame that this packet may not carry"),
                ));
            }
            if let Frame::Stream(chunk, data) = frame {
                let at = position(packet.payload, data);
                if packet
                    .landed
                    .is_some_and(|landed| (landed.at, landed.chunk) == (at, chunk))
                {
                    continue;
                }
                if !reversed {
                    self.predictor.observe(
                        chunk,
                        (at + data.len() == packet.payload.len()).then_some(at),
                    );
                }
                if self
                    .streams
                    .on_data(chunk, Arrival::Elsewhere(data))
                    .map_err(blame)?
                    == Outcome::Refused
                {
                    // A copy of the packet may yet be taken. Other frames can safely act twice.
                    self.incoming_datagrams.take_back(datagrams);
                    return Ok(None);
                }
            } else if let Frame::Datagram(data) = frame {
                self.on_datagram(data, before - frames.bytes_left())
                    .map_err(blame)?;
                datagrams += 1;
            } else {
                #[cfg(feature = "extension")]
                self.watch_frame(Anchor::Pre, &frame, packet.number);
                self.on_frame(now, route, packet.kind.space(), &frame)
                    .map_err(blame)?;
                #[cfg(feature = "extension")]
                self.watch_frame(Anchor::Post, &frame, packet.number);
            }
            if !self.lifecycle.is_open() {
                return Ok(None);
            }
        }
        Ok(Some(contents))
    }

    fn on_frame(
        &mut self,
        now: Instant,
        route: RouteId,
        space: Space,
        frame: &Frame<'_>,
    ) -> Result<(), TransportError> {
        // RFC 9000's frames are about the initial path, whichever carries them (RFC 10069 §2.3).
        let mut about_initial = |frame| self.on_frame_about(now, PathId::INITIAL, &frame);
        match *frame {
            Frame::Ack(ref ack) if space == Space::Data => {
                about_initial(PathFrame::Ack(ack.clone()))?
            }
            Frame::NewConnectionId(new) => about_initial(PathFrame::NewConnectionId(new))?,
            Frame::RetireConnectionId(sequence) => {
                about_initial(PathFrame::RetireConnectionId(sequence))?
            }
            Frame::Path(id, ref frame) => self.on_path_frame(now, id, frame)?,
            Frame::Addresses(sequence, list) => self.on_addresses(sequence, list)?,
            Frame::PspKeys(sequence, body) => self.on_psp_keys(sequence, body)?,
            Frame::Padding(_) | Frame::Ping | Frame::Stream(..) | Frame::Datagram(_) => {}
            // Credit is granted as it is earned, whether or not the peer asks.
            Frame::DataBlocked(_) | Frame::StreamsBlocked(..) => {}
            Frame::Ack(ref ack) => self.on_ack(now, space, ack)?,
            Frame::Crypto { offset, data } => self.on_crypto(now, space, offset, data)?,
            Frame::ResetStream {
                id,
                code,
                final_size,
            } => self.streams.on_reset(id, code, final_size)?,
            Frame::StopSending { id, code } => self.streams.on_stop_sending(id, code)?,
            Frame::MaxData(limit) => self.streams.on_max_data(limit),
            Frame::MaxStreamData(id, limit) => self.streams.on_max_stream_data(id, limit)?,
            Frame::MaxStreams(dir, limit) => self.streams.on_max_streams(dir, limit),
            Frame::StreamDataBlocked(id, _) => self.streams.on_stream_data_blocked(id)?,
            Frame::NewToken(token) => self.on_new_token(token),
            Frame::PathChallenge(data) => self.on_path_challenge(route, data),
            Frame::PathResponse(data) => self.on_path_response(now, data),
            Frame::Close(close) => self.on_peer_close(now, &close),
            // The handshake's packets are in flight on the initial path, whichever brings this.
            Frame::HandshakeDone => {
                self.with_path(PathId::INITIAL, |this| this.confirm_handshake(now));
            }
            Frame::AckFrequency(request) => self.on_ack_frequency(request)?,
            Frame::ImmediateAck => self.path.space.received.ack_now(),
        }
        Ok(())
    }

    fn on_new_token(&mut self, token: &[u8]) {
        if let Role::Client(client) = &self.handshake.role
            && token.len() <= TOKEN_BYTES
        {
            client
                .config
                .sessions
                .store_token(&client.name, self.version, token);
        }
    }

    pub(super) fn on_new_connection_id(
        &mut self,
        new: &NewConnectionId,
    ) -> Result<(), TransportError> {
        if self.handshake.remote_id.is_some_and(|id| id.is_empty()) {
            return Err(
                Code::PROTOCOL_VIOLATION.because("a new connection ID from a peer that uses none")
            );
        }
        self.path.remote_ids.on_new(new)?;
        self.path.settle_ids();
        self.offer_migration();
        Ok(())
    }

    fn on_datagram(&mut self, data: &[u8], frame_len: usize) -> Result<(), TransportError> {
        // The limit counts the frame's type and length too (RFC 9221 §3).
        if frame_len > self.config.max_datagram_frame() {
            return Err(Code::PROTOCOL_VIOLATION.because("a datagram beyond what we allowed"));
        }
        self.incoming_datagrams.push(
            Bytes::copy_from_slice(data),
            None,
            self.config.datagram_receive_buffer,
        );
        self.notify(Event::DatagramReceived);
        Ok(())
    }

    fn on_ack_frequency(&mut self, request: AckFrequency) -> Result<(), TransportError> {
        if !(MIN_ACK_DELAY.as_micros() as u64..(1 << 14) * 1000).contains(&request.max_delay_micros)
        {
            return Err(Code::PROTOCOL_VIOLATION.because("an acknowledgement delay out of range"));
        }
        for path in self.all_paths_mut() {
            path.space.received.set_policy(request);
        }
        Ok(())
    }
}

/// RFC 9000 §12.4, table 3, and §12.5; RFC 10069 §4.
fn is_allowed(frame: &Frame<'_>, kind: PacketKind, receiver: Side) -> bool {
    match frame {
        Frame::Padding(_) | Frame::Ping => true,
        Frame::Close(close) if close.frame_type.is_some() => true,
        Frame::Ack(_) | Frame::Crypto { .. } => kind != PacketKind::ZeroRtt,
        Frame::NewToken(_) | Frame::HandshakeDone | Frame::Addresses(..) => {
            kind == PacketKind::OneRtt && receiver == Side::Client
        }
        Frame::PathResponse(_)
        | Frame::AckFrequency(_)
        | Frame::ImmediateAck
        | Frame::Path(..)
        | Frame::PspKeys(..) => kind == PacketKind::OneRtt,
        _ => matches!(kind, PacketKind::ZeroRtt | PacketKind::OneRtt),
    }
}
