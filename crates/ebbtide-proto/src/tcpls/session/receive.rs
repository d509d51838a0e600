//! Opens records, straight into a stream's buffer where that is possible, and acts on their frames.
//!
//! Before a tag verifies, nothing is allocated and only bytes that hold nothing are written. The
//! records before it say where a record's data should belong; its own frame decides.

use std::time::Instant;

use bytes::Bytes;

use super::Session;
use super::failover::{cut_off, tcp_failure};
use crate::crypto::channel::{Content, RECORD_HEADER, application_data};
use crate::error::{Code, TransportError};
use crate::quic::landing::position;
use crate::stream::{Arrival, Outcome, Streams};
use crate::tcpls::frame::{Frame, Frames};
use crate::tcpls::ledger::Urgency;
use crate::tcpls::message::Message;
use crate::tcpls::pipe::{Pipe, Stage};
use crate::tcpls::{Notice, SocketId, trace};
use crate::tuning::LANDED_RECORD;
use crate::wire::frame::{Chunk, Frame as Quic};
use crate::wire::header::TAG_LEN;
use crate::wire::protected::Truncated;
use crate::{ConnectionError, Event, PathClosure, Side};

/// A STREAM frame whose data is in its place. The record's own bytes there are not plaintext.
type Landed = Option<(Chunk, Arrival<'static>)>;

impl Session {
    /// Takes whole records off the front of `data`, which is all that a socket has read and this
    /// has not yet taken, and returns how many bytes that was. Those bytes are overwritten.
    pub fn receive(&mut self, now: Instant, socket: SocketId, mut data: &mut [u8]) -> usize {
        let len = data.len();
        while let Some(at) = self.find(socket) {
            let (wanted, path) = (self.wants_input(), &mut self.paths[at]);
            let Some(pipe) = path.pipe_mut().filter(|_| wanted) else {
                return len - data.len();
            };
            pipe.heard = now;
            match pipe.tls.next_record(&mut data) {
                Ok(Some(record)) => {
                    path.bytes_received += record.len() as u64;
                    self.on_record(now, at, record);
                }
                Ok(None) => return len - data.len(),
                Err(error) => self.lose(now, at, error),
            }
        }
        len
    }

    #[inline]
    fn on_record(&mut self, now: Instant, at: usize, record: &mut [u8]) {
        let Some(pipe) = self.paths[at].pipe_mut() else {
            return;
        };
        let opened = match self.config.always_in_place {
            true => pipe.tls.read(record).map(|content| (content, None)),
            false => open(pipe, &mut self.streams, record),
        };
        let stage = pipe.stage;
        let handled = match opened {
            Ok((Content::Data(data), _)) if self.plain.is_some() => self.on_plain(now, Some(data)),
            Ok((Content::End, _)) if self.plain.is_some() => self.on_plain(now, None),
            Ok((Content::Data(data), landed)) if stage == Stage::Open => {
                self.on_frames(now, at, data, landed)
            }
            Ok((Content::Data(data), _)) => return self.on_greeting(now, at, data),
            Ok((Content::Nothing, _)) => return self.on_tls_progress(now, at),
            Ok((Content::End, _)) => return self.lose(now, at, cut_off()),
            Err(error) => return self.lose(now, at, error),
        };
        if let Err(error) = handled.and_then(|()| self.read_messages(now)) {
            self.fail(now, error);
        }
    }

    /// Until a server has proved that it holds the session, nothing that it sends can affect it.
    fn on_greeting(&mut self, now: Instant, at: usize, record: &[u8]) {
        let Some(pipe) = self.paths[at].pipe_mut() else {
            return;
        };
        let (stage, number, mut frames) = (pipe.stage, pipe.received.records, Frames(record));
        pipe.received.records += 1;
        let greeted =
            match (frames.next(), frames.next(), number, stage) {
                (Some(Ok(Frame::Settings(settings))), None, 0, _) => {
                    self.on_server_settings(now, at, &settings)
                }
                (Some(Ok(Frame::Joined(proof))), None, 1, Stage::Joining(Some(claim))) => {
                    return self.on_joined(now, at, &claim, &proof);
                }
                _ => Err(Code::PROTOCOL_VIOLATION
                    .because("the server sent neither settings nor a proof")),
            };
        match (greeted, stage) {
            (Ok(()), _) => {}
            (Err(error), Stage::Opening) => self.fail(now, error),
            (Err(error), _) => self.lose(now, at, ConnectionError::TransportError(error)),
        }
    }

    #[inline]
    fn on_frames(
        &mut self,
        now: Instant,
        at: usize,
        record: &[u8],
        landed: Landed,
    ) -> Result<(), TransportError> {
        // Landed data goes first, before another frame can overwrite or free its place.
        let mut taken = match landed {
            Some((chunk, arrival)) => self.streams.on_data(chunk, arrival)? == Outcome::Taken,
            None => true,
        };
        if let (Some(qlog), Some(pipe)) = (&mut self.qlog, self.paths[at].pipe()) {
            trace::record(
                qlog,
                now,
                "record_received",
                (pipe.number, pipe.received.records),
                record,
            );
        }
        let (mut urgency, mut named, mut implied) = (Urgency::Never, None, None);
        for frame in Frames(record) {
            urgency = urgency.max(match frame? {
                Frame::Quic(Quic::Stream(chunk, data)) => {
                    if landed.is_none() || position(record, data) > 0 {
                        taken &= self.streams.on_data(chunk, Arrival::Elsewhere(data))?
                            == Outcome::Taken;
                    }
                    implied = Some((chunk.id, chunk.end()));
                    self.clock.on_activity(now);
                    // The sender is waiting to hear that a stream is over.
                    if chunk.fin {
                        Urgency::Now
                    } else {
                        Urgency::Soon
                    }
                }
                Frame::Next(place) => {
                    named = Some(place);
                    Urgency::Never
                }
                Frame::Quic(Quic::Close(close)) => {
                    // The peer says so, where QUIC would leave each end to find out for itself.
                    let is_idle = close.code == 0 && close.frame_type.is_some();
                    self.end(
                        now,
                        if is_idle {
                            self.timed_out()
                        } else {
                            close.into()
                        },
                    );
                    return Ok(());
                }
                Frame::Quic(frame) => self
                    .on_quic_frame(now, &frame)
                    .map_err(|error| error.in_frame(frame.type_code()))?,
                frame => self.on_own_frame(now, at, &frame)?,
            });
        }
        if !taken {
            // TCP cannot refuse one record, so all from this one on must come again.
            let error = tcp_failure(
                std::io::ErrorKind::OutOfMemory,
                "its data left too many gaps in a stream",
            );
            self.lose(now, at, error);
        } else if let Some(pipe) = self.paths[at].pipe_mut() {
            pipe.expected = named.or(implied).or(pipe.expected);
            pipe.received.on_record(now, urgency);
        }
        Ok(())
    }

    fn on_quic_frame(&mut self, now: Instant, frame: &Quic<'_>) -> Result<Urgency, TransportError> {
        match *frame {
            Quic::Padding(_) => return Ok(Urgency::Never),
            Quic::ImmediateAck => return Ok(Urgency::Now),
            Quic::Ping | Quic::DataBlocked(_) | Quic::StreamsBlocked(..) => {}
            Quic::ResetStream {
                id,
                code,
                final_size,
            } => self.streams.on_reset(id, code, final_size)?,
            Quic::StopSending { id, code } => self.streams.on_stop_sending(id, code)?,
            Quic::MaxData(limit) => self.streams.on_max_data(limit),
            Quic::MaxStreamData(id, limit) => self.streams.on_max_stream_data(id, limit)?,
            Quic::MaxStreams(dir, limit) => self.streams.on_max_streams(dir, limit),
            Quic::StreamDataBlocked(id, _) => self.streams.on_stream_data_blocked(id)?,
            Quic::Datagram(data) if data.len() < self.config.max_datagram_frame() => {
                let capacity = self.config.datagram_receive_buffer;
                self.incoming_datagrams
                    .push(Bytes::copy_from_slice(data), None, capacity);
                self.notify(Event::DatagramReceived);
            }
            _ => {
                return Err(
                    Code::PROTOCOL_VIOLATION.because("a frame that this session may not carry")
                );
            }
        }
        self.clock.on_activity(now);
        Ok(match frame {
            Quic::ResetStream { .. } => Urgency::Now,
            _ => Urgency::Soon,
        })
    }

    fn on_own_frame(
        &mut self,
        now: Instant,
        at: usize,
        frame: &Frame<'_>,
    ) -> Result<Urgency, TransportError> {
        match *frame {
            Frame::Ack { records, delay } => {
                self.on_ack(now, at, records, Some(delay))?;
                return Ok(Urgency::Never);
            }
            Frame::Message { sequence, body } if !self.is_handshaking() => {
                self.mailbox.insert(sequence, body)?
            }
            Frame::Report(report) => self.on_report(now, at, &report),
            Frame::Echo => self.queue_report(now, at, true),
            Frame::Drain => {
                self.on_drain(at);
                return Ok(Urgency::Now);
            }
            _ => return Err(Code::PROTOCOL_VIOLATION.because("a frame out of its place")),
        }
        Ok(Urgency::Soon)
    }

    #[inline]
    fn read_messages(&mut self, now: Instant) -> Result<(), TransportError> {
        while self.close_reason.is_none()
            && let Some(body) = self.mailbox.next_incoming()
        {
            if self.is_backlogged() {
                return Err(Code::PROTOCOL_VIOLATION
                    .because("the peer asks for more messages than it acknowledges"));
            }
            let message = Message::read(&body);
            self.on_message(
                now,
                message.ok_or_else(|| {
                    Code::FRAME_ENCODING_ERROR.because("unknown or malformed message")
                })?,
            )?;
        }
        Ok(())
    }

    fn on_message(&mut self, now: Instant, message: Message<'_>) -> Result<(), TransportError> {
        match message {
            Message::Token(..) | Message::Addresses(_) if self.side() == Side::Server => {
                return Err(Code::PROTOCOL_VIOLATION.because("a message that only servers send"));
            }
            Message::Token(number, token) => self.on_token(now, number, token),
            Message::Addresses(addresses) => self.on_addresses(now, addresses),
            Message::Abandon {
                connection,
                records,
            } => self.on_abandon(now, connection, records)?,
            Message::Status(id, status) => {
                if let Some(at) = self.find_path(id)
                    && std::mem::replace(&mut self.paths[at].peer_status, status) != status
                {
                    self.notify(Event::PathChanged(id));
                }
            }
            Message::ClosePath(id) => {
                if let Some(at) = self.find_path(id) {
                    self.retire_path(now, at, PathClosure::Peer(0u32.into()));
                }
            }
            Message::Failover(enabled) => {
                self.failover = enabled;
                self.restart_silence(now);
                self.post_notice(Notice::Failover(enabled));
            }
            Message::UserTimeout(id, timeout) => self.on_user_timeout(now, id, timeout),
            Message::Congestion(id, name) => self.on_congestion(id, name),
            Message::Code(part) => self.on_code(part)?,
            Message::Program(id) => self.on_program(id),
            Message::Answer(id, refusal) => self.on_answer(id, refusal),
        }
        Ok(())
    }
}

/// Runs exactly one AEAD operation. The record then holds its plaintext, but for what has landed.
#[inline]
fn open<'a>(
    pipe: &mut Pipe,
    streams: &mut Streams,
    record: &'a mut [u8],
) -> Result<(Content<'a>, Landed), ConnectionError> {
    let len = record.len().saturating_sub(RECORD_HEADER + TAG_LEN);
    let target = pipe
        .expected
        .filter(|_| len >= LANDED_RECORD && pipe.tls.opens_out_of_place());
    let target = target.and_then(|(id, offset)| {
        let offset = Truncated {
            value: offset as u32,
            bits: u32::BITS,
        };
        Some((id, streams.vacancy(id, offset, len)?))
    });
    let Some((id, vacancy)) = target else {
        return Ok((pipe.tls.read(record)?, None));
    };
    pipe.tls.open_to(record, vacancy.bytes)?;

    let (plaintext, mut landed, mut misplaced) = (&*vacancy.bytes, None, 0);
    for frame in Frames(application_data(plaintext).unwrap_or_default()) {
        if let Ok(Frame::Quic(Quic::Stream(chunk, data))) = frame {
            let in_place =
                position(plaintext, data) == 0 && (chunk.id, chunk.offset) == (id, vacancy.offset);
            match in_place && chunk.len > 0 {
                true => landed = Some((chunk, vacancy.arrival)),
                false => misplaced += u64::from(chunk.len),
            }
        }
    }
    let (inner, rest) = (
        &mut record[RECORD_HEADER..][..len],
        landed.map_or(0, |(chunk, _)| chunk.len as usize),
    );
    inner[rest..].copy_from_slice(&plaintext[rest..]);
    streams.count_misplaced(misplaced);
    Ok((pipe.tls.interpret(inner)?, landed))
}
