//! A peer that speaks only TLS: its byte stream is stream 0.
//!
//! TCP's own window stands in for flow control: while the stream has no credit, nothing is read.

use std::time::Instant;

use bytes::Bytes;

use super::Session;
use crate::error::TransportError;
use crate::stream::{Arrival, Outcome};
use crate::tcpls::Transmit;
use crate::tcpls::batch::Batch;
use crate::tcpls::ledger::Item;
use crate::wire::frame::{Chunk, Frame};
use crate::wire::params::Params;
use crate::{ApplicationClose, ConnectionError, Side, StreamId, VarInt};

const STREAM: StreamId = StreamId(0);

#[derive(Debug, Default)]
pub(super) struct Plain {
    /// Whether the stream exists. On a client, that is up to the application.
    opened: bool,
    /// The bytes that the stream has been given.
    received: u64,
    stream_limit: u64,
    connection_limit: u64,
    /// The rest of a record for which there was no credit.
    held: Vec<u8>,
    stopped: bool,
    pub(super) peer_ended: bool,
    /// Whether the stream has been told of that.
    end_delivered: bool,
    we_ended: bool,
}

impl Session {
    /// Whether [`receive`](Self::receive) takes anything now. Only plain TLS ever says no, until
    /// its reader has caught up and [`poll_transmit`](Self::poll_transmit) has seen that.
    #[inline]
    pub fn wants_input(&self) -> bool {
        self.plain
            .as_ref()
            .is_none_or(|plain| plain.held.is_empty())
    }

    pub(super) fn start_plain(&mut self, early_data: &[u8]) -> Result<(), TransportError> {
        let is_server = self.side() == Side::Server;
        self.peer = Params {
            max_data: VarInt::MAX.0,
            max_stream_data_bidi_local: VarInt::MAX.0,
            max_stream_data_bidi_remote: VarInt::MAX.0,
            max_streams_bidi: (!is_server).into(),
            ..Params::default()
        };
        self.streams.start(&self.peer, false);
        self.plain = Some(Plain {
            opened: is_server,
            stream_limit: self.config.stream_window,
            connection_limit: self.config.connection_window,
            ..Plain::default()
        });
        self.feed(early_data)
    }

    /// `None` is the end.
    pub(super) fn on_plain(
        &mut self,
        now: Instant,
        data: Option<&[u8]>,
    ) -> Result<(), TransportError> {
        let Some(plain) = self.plain.as_mut().filter(|plain| !plain.peer_ended) else {
            return Ok(());
        };
        plain.peer_ended = data.is_none();
        self.clock.on_activity(now);
        self.feed(data.unwrap_or_default())
    }

    /// Gives the stream as much as it has credit for, and holds the rest.
    fn feed(&mut self, data: &[u8]) -> Result<(), TransportError> {
        let Some(plain) = &mut self.plain else {
            return Ok(());
        };
        let data = if plain.stopped { &[] } else { data };
        if !plain.opened {
            plain.held = data.to_vec();
            return Ok(());
        }
        let credit = plain.stream_limit.min(plain.connection_limit) - plain.received;
        let (data, rest) = data.split_at(credit.min(data.len() as u64) as usize);
        plain.held = rest.to_vec();
        plain.end_delivered = plain.peer_ended && rest.is_empty();
        let chunk = Chunk {
            id: STREAM,
            offset: plain.received,
            len: data.len() as u32,
            fin: plain.end_delivered,
        };
        plain.received = chunk.end();
        let _has_no_gaps: Outcome = self.streams.on_data(chunk, Arrival::Elsewhere(data))?;
        Ok(())
    }

    pub(super) fn transmit_plain(&mut self, now: Instant, out: &mut [u8]) -> Option<Transmit> {
        self.follow_reader(now);
        let budget = self.paths[0].burst() as u64;
        let (pipe, plain) = (
            self.paths[0].pipe_mut().filter(|pipe| !pipe.blocked)?,
            self.plain.as_mut()?,
        );
        pipe.tls.maintain_key(self.config.key_update_interval);
        let mut len = pipe.flush(out);
        if pipe.tls.output.is_empty() && pipe.tls.is_established() {
            let mut batch = Batch::new(now, pipe, &mut out[len..], self.record_size);
            (batch.framed, batch.budget) = (false, budget);
            batch.fill(|batch| self.streams.write_data(batch));
            len += batch.finish(u64::MAX);
            while let Some(Item::Data(chunk)) =
                pipe.sent.pop_within(u64::MAX).map(|entry| entry.item)
            {
                self.streams.on_data_acked(chunk);
                self.clock.on_activity(now);
                if chunk.fin {
                    plain.we_ended = true;
                    pipe.tls.end();
                }
            }
            len += pipe.flush(&mut out[len..]);
        }
        if len == 0 && plain.we_ended && plain.end_delivered {
            let close = ApplicationClose {
                error_code: 0u32.into(),
                reason: Bytes::new(),
            };
            self.end(now, ConnectionError::ApplicationClosed(close));
        }
        self.finish_transmit(now, 0, len)
    }

    /// Acts on the signals that would have gone to the peer.
    fn follow_reader(&mut self, now: Instant) {
        let rtt = self.rtt();
        let Some(plain) = &mut self.plain else {
            return;
        };
        plain.opened |= self.streams.stop_code(STREAM).is_ok();
        while let Some((_, frame)) = self.streams.next_control(now, rtt) {
            match frame {
                Frame::MaxData(limit) => plain.connection_limit = limit,
                Frame::MaxStreamData(_, limit) => plain.stream_limit = limit,
                Frame::StopSending { .. } => plain.stopped = true,
                // TLS can show that a stream was cut off only by ending without `close_notify`.
                Frame::ResetStream { .. } => return self.end(now, ConnectionError::LocallyClosed),
                _ => {}
            }
        }
        if !plain.held.is_empty() || (plain.peer_ended && !plain.end_delivered) {
            let held = std::mem::take(&mut plain.held);
            if let Err(error) = self.feed(&held) {
                self.fail(now, error);
            }
        }
    }
}
