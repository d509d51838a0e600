//! Chooses the frames of each packet.

use std::time::Instant;

use super::Connection;
use super::close::Farewell;
use super::scheduling::Load;
use crate::limits::BASE_MTU;
use crate::quic::builder::{Builder, StreamSink};
use crate::recovery::received::{ReceivedPackets, Report};
use crate::recovery::sent::SentFrame;
use crate::stream::Control;
use crate::wire::cursor::Encode;
use crate::wire::frame::Frame;
use crate::wire::header::{PacketKind, Space};
use crate::wire::multipath::AckFor;
use crate::{Event, PathId};

/// A CRYPTO frame's type, offset and length at their longest.
const CRYPTO_FIELDS: usize = 1 + 8 + 4;

impl Connection {
    /// How many ack-eliciting 0-RTT or 1-RTT packets of `size` should leave now.
    pub(super) fn data_allowance(&mut self, now: Instant, size: u16) -> u64 {
        let probes = u64::from(self.path.space.probes);
        if probes > 0
            || self.streams.has_data()
            || self.has_signals()
            || self.has_datagram(now, size)
        {
            return self.path.link.allowance(now, size).max(probes);
        }
        self.path.link.on_idle();
        0
    }

    pub(super) fn is_ack_due(&self, now: Instant) -> bool {
        self.path
            .space
            .received
            .ack_deadline()
            .is_some_and(|at| at <= now)
    }

    /// Whether the next 1-RTT packet has anything to carry besides stream data.
    pub(super) fn has_more_than_data(&self) -> bool {
        let space = &self.path.space;
        space.probes > 0
            || space.received.has_news()
            || !self.outgoing_datagrams.is_empty()
            || self.has_signals()
    }

    /// Whether anything but stream data, datagrams and ACKs awaits a 1-RTT packet.
    pub(super) fn has_signals(&self) -> bool {
        #[cfg(feature = "extension")]
        if self.has_extension_frames() {
            return true;
        }
        self.has_core_signals()
    }

    pub(super) fn has_core_signals(&self) -> bool {
        let pending = &self.pending;
        pending.ping
            || pending.handshake_done
            || pending.token.as_ref().is_some_and(|(_, due)| *due)
            || self.streams.has_control()
            || self.has_path_signals()
            || self.ack_requests.pending().is_some()
            || self.announcement.as_ref().is_some_and(|list| list.due)
            || self.psp.as_ref().is_some_and(|psp| psp.receive.due)
            || self.handshake.crypto[Space::Data as usize]
                .next_outgoing()
                .is_some()
    }

    /// Whether the first datagram fits a packet of `size`. One may wait while the MTU is in doubt.
    pub(super) fn has_datagram(&mut self, now: Instant, size: u16) -> bool {
        if self.outgoing_datagrams.is_empty() {
            return false;
        }
        let max_len = self.max_datagram_size();
        let room = self.datagram_room(&self.path, size);
        let fits = self
            .outgoing_datagrams
            .peek(now, max_len)
            .is_some_and(|data| data.len() <= room);
        self.wake_datagram_writer();
        fits
    }

    pub(super) fn fill_during_handshake(&mut self, now: Instant, builder: &mut Builder<'_>) {
        let space = builder.draft.kind.space();
        if space == Space::Data {
            let may_elicit = self.data_allowance(now, BASE_MTU) > 0;
            self.fill_data(now, builder, may_elicit, true);
            return;
        }
        let Some(packets) = self.space(space) else {
            return;
        };
        let (is_probe, has_news) = (packets.probes > 0, packets.received.has_news());
        // One packet may always be out, so that 0-RTT data in flight cannot stall the handshake.
        let may_elicit =
            is_probe || !packets.sent.awaits_ack() || self.path.link.room() >= BASE_MTU.into();
        let stream = &self.handshake.crypto[space as usize];
        let is_waiting = stream.next_outgoing().is_some();
        if is_waiting && !may_elicit {
            // Or the window would not grow, and a long flight would take a round trip for each.
            self.path.link.on_window_full(now);
        }
        let has_crypto = is_waiting && may_elicit;
        if has_news || has_crypto || is_probe {
            self.push_ack(now, builder);
        }
        if has_crypto {
            self.push_crypto(builder);
        }
        if is_probe && !builder.draft.ack_eliciting {
            builder.push(&Frame::Ping);
        }
    }

    /// A last ACK lets the peer see that its data arrived.
    pub(super) fn fill_close(
        &mut self,
        now: Instant,
        builder: &mut Builder<'_>,
        farewell: &Farewell,
    ) {
        let mut close = farewell.frame(builder.draft.kind);
        close.reason = &close.reason[..close.reason.len().min(builder.room() / 2)];
        if builder.draft.kind == PacketKind::OneRtt && builder.room() >= usize::from(BASE_MTU) / 2 {
            self.push_ack_within(now, builder, builder.room() / 4);
        }
        builder.push_passive(&Frame::Close(close));
    }

    /// Fills a 0-RTT or 1-RTT packet. Looks for more than stream data only if `has_signals`, and
    /// returns whether the next packet should.
    #[inline]
    pub(super) fn fill_data(
        &mut self,
        now: Instant,
        builder: &mut Builder<'_>,
        may_elicit: bool,
        has_signals: bool,
    ) -> bool {
        #[cfg(feature = "extension")]
        if self.extensions.is_some() {
            return self.fill_extended(now, builder, may_elicit, has_signals);
        }
        self.fill_core(now, builder, may_elicit, has_signals)
    }

    #[inline]
    pub(super) fn fill_core(
        &mut self,
        now: Instant,
        builder: &mut Builder<'_>,
        may_elicit: bool,
        has_signals: bool,
    ) -> bool {
        if has_signals {
            return self.fill_mixed(now, builder, may_elicit);
        }
        match self.multipath.as_ref().map(|multipath| multipath.turn.load) {
            None | Some(Load::Shared) => self.push_stream_data(builder),
            Some(load) => self.fill_own(builder, load),
        }
        false
    }

    fn fill_mixed(&mut self, now: Instant, builder: &mut Builder<'_>, may_elicit: bool) -> bool {
        if may_elicit && self.push_psp_keys(builder) {
            return true;
        }
        let strict = self.streams.is_strict();
        // Toward quiceh an ACK cannot ride with stream data, so it waits until it is due.
        let rides_along =
            may_elicit && self.path.space.received.has_news() && (!strict || self.has_signals());
        if builder.draft.kind == PacketKind::OneRtt && (rides_along || self.is_ack_due(now)) {
            self.push_ack(now, builder);
        }
        if !may_elicit {
            return false;
        }
        self.push_signals(now, builder);
        // quiceh drops, unacknowledged, a packet that names a stream which it has finished.
        let probes = self.path.space.probes;
        if probes == 1 || (probes > 0 && !strict) {
            self.push_probe(builder);
        }
        let streams_first = self.pending.streams_first && self.streams.has_data();
        self.pending.streams_first = !streams_first && self.push_datagrams(now, builder);
        // A large datagram that does not fit beside an ACK gets the next packet, and the window for it.
        let crowded_out = !streams_first
            && !self.pending.streams_first
            && !self.outgoing_datagrams.is_empty()
            && !builder.draft.is_empty();
        if !crowded_out {
            self.push_stream_data(builder);
        }
        if probes > 0 && !builder.draft.ack_eliciting {
            self.push_probe(builder);
        }
        probes > 1 || !self.outgoing_datagrams.is_empty() || self.has_signals()
    }

    #[inline]
    fn push_stream_data(&mut self, builder: &mut Builder<'_>) {
        let strict = self.streams.is_strict();
        self.streams.write_data(&mut StreamSink {
            builder,
            sent: &mut self.path.space.sent,
            strict,
        });
    }

    /// Adds a frame that draws an acknowledgement, at once if the peer can be asked to.
    pub(super) fn push_probe(&mut self, builder: &mut Builder<'_>) {
        let immediate =
            self.peer.min_ack_delay.is_some() && builder.draft.kind == PacketKind::OneRtt;
        builder.push(if immediate {
            &Frame::ImmediateAck
        } else {
            &Frame::Ping
        });
    }

    fn push_ack(&mut self, now: Instant, builder: &mut Builder<'_>) {
        self.push_ack_within(now, builder, builder.room());
    }

    /// Adds an ACK, of as many ranges as fit in `room`.
    fn push_ack_within(&mut self, now: Instant, builder: &mut Builder<'_>, room: usize) {
        let named = self.multipath.is_some() && builder.draft.kind == PacketKind::OneRtt;
        let path = named.then_some(self.path.id);
        if let Some(space) = self.space_mut(builder.draft.kind.space())
            && let Some(report) = push_ack_of(&mut space.received, path, now, builder, room)
        {
            space.sent.record_frame(SentFrame::Ack(report));
            self.path.standing.ack_elsewhere = named && self.path.is_open() && !self.path.works();
        }
    }

    fn push_crypto(&mut self, builder: &mut Builder<'_>) {
        let space = builder.draft.kind.space();
        while let Some(range) = self.handshake.crypto[space as usize].next_outgoing() {
            let room = builder
                .room()
                .saturating_sub(CRYPTO_FIELDS)
                .min(BASE_MTU.into());
            let (offset, len) = (range.start, room.min((range.end - range.start) as usize));
            if len == 0 {
                return;
            }
            let mut data = [0; BASE_MTU as usize];
            self.handshake.crypto[space as usize]
                .outgoing
                .transmit(offset, &mut data[..len]);
            self.push_reliable(
                builder,
                &Frame::Crypto {
                    offset,
                    data: &data[..len],
                },
                SentFrame::Crypto {
                    offset,
                    len: len as u32,
                },
            );
        }
    }

    fn push_signals(&mut self, now: Instant, builder: &mut Builder<'_>) {
        if builder.draft.kind == PacketKind::OneRtt {
            self.push_connection_signals(builder);
        }
        while self.streams.has_control()
            && builder.room() >= Control::MAX_FRAME_LEN
            && let Some((control, frame)) = self.streams.next_control(now, self.longest_rtt())
        {
            self.push_reliable(builder, &frame, SentFrame::Control(control));
        }
        if self.pending.ping && (builder.draft.ack_eliciting || builder.push(&Frame::Ping)) {
            self.pending.ping = false;
        }
    }

    fn push_connection_signals(&mut self, builder: &mut Builder<'_>) {
        if self.pending.handshake_done {
            self.pending.handshake_done =
                !self.push_reliable(builder, &Frame::HandshakeDone, SentFrame::HandshakeDone);
        }
        self.push_path_signals(builder);
        self.push_announcement(builder);
        if let Some(request) = self.ack_requests.pending()
            && self.push_reliable(
                builder,
                &Frame::AckFrequency(request),
                SentFrame::AckFrequency(request.sequence),
            )
        {
            self.ack_requests.on_sent();
        }
        if let Some((token, due @ true)) = &mut self.pending.token
            && builder.push(&Frame::NewToken(token))
        {
            *due = false;
            self.path.space.sent.record_frame(SentFrame::NewToken);
        }
        self.push_crypto(builder);
    }

    /// Returns whether any was added.
    fn push_datagrams(&mut self, now: Instant, builder: &mut Builder<'_>) -> bool {
        let mut pushed = false;
        let max_len = self.max_datagram_size();
        while self
            .outgoing_datagrams
            .peek(now, max_len)
            .is_some_and(|data| builder.push(&Frame::Datagram(data)))
        {
            self.outgoing_datagrams.pop();
            pushed = true;
        }
        self.wake_datagram_writer();
        pushed
    }

    fn wake_datagram_writer(&mut self) {
        if self.pending.datagram_writer
            && self.outgoing_datagrams.cost() <= self.config.datagram_send_buffer / 2
        {
            self.pending.datagram_writer = false;
            self.notify(Event::DatagramsUnblocked);
        }
    }

    /// Adds a frame if it fits, and records what to do if it is lost.
    fn push_reliable(
        &mut self,
        builder: &mut Builder<'_>,
        frame: &Frame<'_>,
        record: SentFrame,
    ) -> bool {
        let fits = builder.push(frame);
        if let Some(space) = self.space_mut(builder.draft.kind.space()).filter(|_| fits) {
            space.sent.record_frame(record);
        }
        fits
    }
}

/// Adds an ACK, or a PATH_ACK for `path`, of as many ranges as fit in `room`.
pub(super) fn push_ack_of(
    received: &mut ReceivedPackets,
    path: Option<PathId>,
    now: Instant,
    builder: &mut Builder<'_>,
    room: usize,
) -> Option<Report> {
    let pushed = [usize::MAX, 16, 4, 1]
        .into_iter()
        .filter_map(|ranges| Some(AckFor(path, received.ack(now, ranges)?)))
        .find(|ack| ack.encoded_len() <= room)
        .is_some_and(|ack| builder.push_passive(&ack));
    pushed.then(|| received.on_ack_sent())
}
