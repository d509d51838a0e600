//! Acts on acknowledgements, losses and probe timeouts (RFC 9002).

use std::time::{Duration, Instant};
use std::{io, mem};

use super::Connection;
#[cfg(feature = "extension")]
use super::extend::Signal;
use crate::error::TransportError;
#[cfg(feature = "extension")]
use crate::extension::Operation;
use crate::limits::BASE_MTU;
use crate::path::Path;
use crate::path::standing::CAUTIOUS_PROBES;
use crate::recovery::sent::{Acknowledged, SentFrame, Settled, Thresholds};
use crate::wire::ack::{Ack, AckRanges, EcnCounts};
use crate::wire::header::{PacketKind, Space};
use crate::{Event, PathStatus, Side, Transmit, congestion};

/// Probe timeouts of losses that amount to persistent congestion (RFC 9002 §7.6.1).
const PERSISTENT_CONGESTION: u32 = 3;
/// Probe timeouts for which a lost packet may still turn out to have arrived.
const LATE_ACK_PATIENCE: u32 = 8;
/// The packets that a probe timeout sends (RFC 9002 §6.2.4).
const PROBES: u8 = 2;
/// The most unsent data that writers queue so that a slow path can be used beside a fast one.
const SLOW_PATH_BACKLOG: u64 = 8 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Acked,
    Lost,
}

impl Connection {
    pub(super) fn on_ack(
        &mut self,
        now: Instant,
        space: Space,
        ack: &Ack<AckRanges<'_>>,
    ) -> Result<(), TransportError> {
        self.settled.keep_boundaries = self.streams.is_strict();
        let Some(packets) = self.handshake.space_or(space, &mut self.path.space) else {
            return Ok(());
        };
        let acked = packets
            .sent
            .acknowledge(ack.ranges.clone(), &mut self.settled)?;
        let ecn_before = packets.sent.ecn_counts;
        if let Some(counts) = ack.ecn.filter(|_| acked.is_newest) {
            packets.sent.ecn_counts = counts;
        }
        self.settle_frames(space, Fate::Acked);
        self.on_false_losses(now, space, &acked);
        if !acked.progress {
            return Ok(());
        }

        let delay = self.peer_ack_delay(space, ack.delay);
        let was_guessing = self.path.link.rtt.first_sample_at.is_none();
        let sent_at = acked.sample_from;
        let rtt_sample = sent_at.and_then(|sent_at| self.update_rtt(now, sent_at, delay));
        if space == Space::Data && acked.is_newest {
            self.on_ecn_counts(now, &acked, ecn_before, ack.ecn);
        }
        let mtu_before = self.path.link.mtu.confirmed();
        self.path.link.mtu.on_acked(&acked.tally);
        self.on_mtu_update(now, mtu_before);
        self.detect_losses(now, space);

        let link = &mut self.path.link;
        link.in_flight -= acked.tally.bytes;
        if let Some((number, sent_at)) = acked.tally.newest {
            link.controller.on_ack(&congestion::Acked {
                now,
                last_packet: (space == Space::Data).then_some(number),
                sent_at,
                bytes: acked.tally.bytes,
                in_flight: link.in_flight,
                window_limited: link.was_limited_since(sent_at),
                rtt_sample,
                smoothed_rtt: link.rtt.smoothed,
                min_rtt: link.rtt.min,
            });
        }
        #[cfg(feature = "extension")]
        self.report_ack(&acked.tally, rtt_sample);
        // §6.2.1: an Initial ACK does not show that the server has validated our address. But
        // the back-off so far made up for a guessed RTT, and must not multiply the measured one.
        let first_sample = was_guessing && rtt_sample.is_some();
        if space != Space::Initial || self.side == Side::Server || first_sample {
            self.path.pto_count = 0;
        }
        self.after_ack(now);
        Ok(())
    }

    fn update_rtt(&mut self, now: Instant, sent_at: Instant, delay: Duration) -> Option<Duration> {
        let sample = now.saturating_duration_since(sent_at);
        #[cfg(feature = "extension")]
        if self.extensions.is_some() {
            return self.update_rtt_extended(now, sample, delay);
        }
        Some(self.path.link.rtt.update(now, sample, delay))
    }

    fn after_ack(&mut self, now: Instant) {
        if self.multipath.is_some() {
            self.on_path_answered(now);
        }
        self.streams.set_congestion_window(self.backlog());
        if self.handshake.confirmed {
            self.review_ack_frequency();
        }
        if let Some(qlog) = &mut self.qlog {
            qlog.metrics(now, &self.path.link);
        }
        if let Some(cutoff) =
            now.checked_sub(LATE_ACK_PATIENCE * self.probe_timeout(&self.path, Space::Data))
        {
            self.path.space.sent.forget_lost(cutoff);
        }
    }

    /// What writers should queue: a window of data, or with several paths what all of them send
    /// in two of the longest round trips. With less, a scheduler sees no use for a slow path.
    fn backlog(&self) -> u64 {
        let window = self.path.link.window();
        if self.multipath.is_none() {
            return window;
        }
        let in_use = |path: &&Path| path.works() && path.standing.status() == PathStatus::Available;
        let links = self.all_paths().filter(in_use).map(|path| &path.link);
        let longest = self.longest_rtt();
        let (mut windows, mut ahead) = (0, 0.0);
        for link in links {
            windows += link.window();
            ahead += link.window() as f64 * longest.div_duration_f64(link.rtt.smoothed);
        }
        window
            .max(windows)
            .max(((2.0 * ahead) as u64).min(SLOW_PATH_BACKLOG))
    }

    /// The round trip that buffers must cover.
    pub(super) fn longest_rtt(&self) -> Duration {
        let working = self.other_paths().iter().filter(|path| path.works());
        let rtts = working.map(|path| path.link.rtt.smoothed);
        rtts.fold(self.path.link.rtt.smoothed, Duration::max)
    }

    /// One request holds for all paths, so it suits the most demanding of those that are busy.
    fn review_ack_frequency(&mut self) {
        let needs = |path: &Path| {
            let link = &path.link;
            let packets = link.window() / u64::from(link.mtu.usable());
            (packets, link.rtt.smoothed, link.reordering.packet_threshold)
        };
        let is_busy = |path: &&Path| path.works() && path.link.in_flight > BASE_MTU.into();
        let busy = self.all_paths().filter(is_busy).map(needs);
        let (packets, rtt, reordering) = busy
            .reduce(|a, b| (a.0.min(b.0), a.1.min(b.1), a.2.min(b.2)))
            .unwrap_or_else(|| needs(&self.path));
        self.ack_requests
            .review(packets, rtt, reordering, &self.peer);
    }

    /// §5.3.
    fn peer_ack_delay(&self, space: Space, encoded: u64) -> Duration {
        let delay =
            Duration::from_micros(encoded.saturating_mul(1 << self.peer.ack_delay_exponent));
        match space {
            Space::Data if self.handshake.confirmed => delay.min(self.peer_max_ack_delay()),
            Space::Data => delay,
            Space::Initial | Space::Handshake => Duration::ZERO,
        }
    }

    pub(super) fn peer_max_ack_delay(&self) -> Duration {
        Duration::from_millis(self.peer.max_ack_delay)
    }

    fn on_false_losses(&mut self, now: Instant, space: Space, acked: &Acknowledged) {
        self.stats.false_losses += acked.false_losses.len() as u64;
        let largest = self
            .space(space)
            .and_then(|space| space.sent.largest_acked)
            .unwrap_or(0);
        for lost in acked.false_losses.iter().filter(|lost| lost.counted) {
            let link = &mut self.path.link;
            let delay = now.saturating_duration_since(lost.sent_at);
            if link
                .reordering
                .on_false_loss(lost.lost_at, largest - lost.number, delay, &link.rtt)
            {
                link.controller.on_spurious_loss();
                #[cfg(feature = "extension")]
                self.report_signal(Signal::FalseLoss, lost.sent_at);
            }
        }
    }

    fn on_ecn_counts(
        &mut self,
        now: Instant,
        acked: &Acknowledged,
        before: EcnCounts,
        after: Option<EcnCounts>,
    ) {
        let link = &mut self.path.link;
        if link.ecn.on_ack(acked.tally.ecn_marked, before, after)
            && let Some((_, sent_at)) = acked.tally.newest
        {
            self.stats.congestion_marks += 1;
            link.controller.on_ecn(now, sent_at);
            #[cfg(feature = "extension")]
            self.report_signal(Signal::Mark, sent_at);
        }
    }

    pub(super) fn detect_losses(&mut self, now: Instant, space: Space) {
        let persistent_after = PERSISTENT_CONGESTION * self.probe_timeout(&self.path, Space::Data);
        let link = &mut self.path.link;
        let thresholds = Thresholds {
            packets: link.reordering.packet_threshold,
            time: link.reordering.time_threshold(&link.rtt),
            first_rtt_sample: link.rtt.first_sample_at,
        };
        let Some(packets) = self.handshake.space_or(space, &mut self.path.space) else {
            return;
        };
        let losses = packets
            .sent
            .detect_losses(now, &thresholds, &mut self.settled, |number| {
                self.stats.packets_lost += 1;
                self.path.packets_lost += 1;
                if let Some(qlog) = &mut self.qlog {
                    qlog.packet_lost(
                        now,
                        [
                            PacketKind::Initial,
                            PacketKind::Handshake,
                            PacketKind::OneRtt,
                        ][space as usize],
                        number,
                    );
                }
            });

        let lost = &losses.tally;
        link.in_flight -= lost.bytes + lost.mtu_probe.map_or(0, |(_, size)| size.into());
        // As with an MTU probe, a failed test must not end slow start at the initial window.
        let is_congestion = !link.ecn.explains_loss(lost.packets, lost.ecn_marked);
        link.ecn.on_spoiled(lost.ecn_marked);
        let persistent = losses.longest_outage > persistent_after;
        if let Some((number, sent_at)) = lost.newest.filter(|_| is_congestion) {
            tracing::trace!(packets = lost.packets, newest = number, "packets lost");
            link.reordering.on_loss(now, sent_at, lost.packets);
            link.controller.on_loss(&congestion::Lost {
                now,
                last_packet: (space == Space::Data).then_some(number),
                sent_at,
                bytes: lost.bytes,
                in_flight: link.in_flight,
                persistent,
            });
        }
        let mtu_before = link.mtu.confirmed();
        link.mtu.on_lost(now, lost);
        self.on_mtu_update(now, mtu_before);
        self.settle_frames(space, Fate::Lost);
        #[cfg(feature = "extension")]
        self.report_loss(lost, is_congestion, persistent);
    }

    pub(super) fn on_mtu_update(&mut self, now: Instant, before: u16) {
        let mtu = self.path.link.mtu.confirmed();
        if mtu != before {
            tracing::debug!(mtu, "path MTU changed");
            self.path.link.controller.on_mtu_change(mtu);
            if let Some(qlog) = &mut self.qlog {
                qlog.mtu_updated(now, mtu);
            }
            self.notify(Event::MtuChanged);
        }
    }

    /// Reports that the socket refused a transmit. The error is kept to explain a later timeout.
    pub fn on_send_error(&mut self, error: io::Error) {
        self.last_send_error = Some(error.into());
    }

    /// Reports that the socket refused `transmit` as too large for the local link (`EMSGSIZE`).
    /// The path's MTU falls at once.
    pub fn on_too_large(&mut self, now: Instant, transmit: &Transmit) {
        // A packet of the base size would only be refused again, so it waits to be lost.
        if transmit.segment_size > BASE_MTU.into() {
            self.for_paths(
                |_, path| path.is_open() && path.route.addresses == transmit.addresses,
                |this| this.withdraw(now, transmit),
            );
        }
    }

    fn withdraw(&mut self, now: Instant, transmit: &Transmit) {
        let link = &mut self.path.link;
        // The packets never left, so they are no sign of congestion.
        let sent = &mut self.path.space.sent;
        let refused = sent.withdraw(transmit.len, transmit.segment_size, &mut self.settled);
        link.in_flight -= refused.bytes;
        self.path
            .standing
            .unanswered_since
            .take_if(|_| !sent.awaits_ack());
        if refused.mtu_probe.is_some() {
            link.mtu.on_probe_withdrawn();
        }
        let before = link.mtu.confirmed();
        link.mtu
            .on_too_big(now, transmit.segment_size.try_into().unwrap_or(u16::MAX));
        self.on_mtu_update(now, before);
        self.settle_frames(Space::Data, Fate::Lost);
    }

    /// Takes every packet of a space out of flight, without any congestion response, and queues
    /// its frames again.
    pub(super) fn resend_space(&mut self, space: Space) {
        if let Some(packets) = self.handshake.space_or(space, &mut self.path.space) {
            packets.probes = 0;
            self.path.link.in_flight -= packets.sent.abandon(&mut self.settled);
            self.settle_frames(space, Fate::Lost);
        }
    }

    /// Queues all that the path in hand has in flight again, without declaring it lost.
    pub(super) fn resend_elsewhere(&mut self) {
        self.path.space.sent.requeue(&mut self.settled);
        self.settle_frames(Space::Data, Fate::Lost);
    }

    fn settle_frames(&mut self, space: Space, fate: Fate) {
        let mut frames = mem::take(&mut self.settled.frames);
        for frame in frames.drain(..) {
            match fate {
                Fate::Acked => self.on_frame_acked(space, frame),
                Fate::Lost => self.on_frame_lost(space, frame),
            }
        }
        self.settled.frames = frames;
    }

    fn on_frame_acked(&mut self, space: Space, frame: SentFrame) {
        match frame {
            SentFrame::Stream(chunk) => self.streams.on_data_acked(chunk),
            SentFrame::Control(control) => self.streams.on_control_acked(control),
            SentFrame::Crypto { offset, len } => {
                self.handshake.crypto[space as usize]
                    .outgoing
                    .on_acked(offset..offset + u64::from(len));
            }
            SentFrame::Ack(report) => {
                if let Some(space) = self.space_mut(space) {
                    space.received.on_ack_delivered(report);
                }
            }
            SentFrame::NewToken => self.pending.token = None,
            #[cfg(feature = "extension")]
            SentFrame::Extension { frame_type, tag } => {
                self.on_extension_fate(Operation::FrameAcked(frame_type), tag);
            }
            SentFrame::PspKeys(sequence) => self.psp().receive.on_acked(sequence),
            SentFrame::Path(id, signal) => {
                self.path_mut(id)
                    .into_iter()
                    .for_each(|path| path.on_signal_acked(signal));
            }
            SentFrame::HandshakeDone
            | SentFrame::MaxPathId(_)
            | SentFrame::Addresses(_)
            | SentFrame::AckFrequency(_) => {}
        }
    }

    /// RFC 9000 §13.3.
    fn on_frame_lost(&mut self, space: Space, frame: SentFrame) {
        match frame {
            SentFrame::Stream(chunk) => self.streams.on_data_lost(chunk),
            SentFrame::Control(control) => self.streams.on_control_lost(control),
            SentFrame::Crypto { offset, len } => {
                self.handshake.crypto[space as usize]
                    .outgoing
                    .on_lost(offset..offset + u64::from(len));
            }
            SentFrame::Ack(_) => {}
            SentFrame::HandshakeDone => self.pending.handshake_done = true,
            SentFrame::NewToken => self
                .pending
                .token
                .iter_mut()
                .for_each(|(_, due)| *due = true),
            SentFrame::Path(id, signal) => {
                self.path_mut(id)
                    .into_iter()
                    .for_each(|path| path.on_signal_lost(signal));
            }
            SentFrame::MaxPathId(limit) => {
                let multipath = self.multipath.iter_mut();
                multipath.for_each(|m| m.limit_due |= m.our_limit == limit);
            }
            SentFrame::Addresses(sequence) => {
                let announcement = self.announcement.iter_mut();
                announcement.for_each(|a| a.due |= a.sequence == sequence);
            }
            SentFrame::PspKeys(sequence) => self.psp().receive.on_lost(sequence),
            SentFrame::AckFrequency(sequence) => self.ack_requests.on_lost(sequence),
            #[cfg(feature = "extension")]
            SentFrame::Extension { frame_type, tag } => {
                self.on_extension_fate(Operation::FrameLost(frame_type), tag);
            }
        }
    }

    /// §6.2.1, without back-off.
    fn probe_timeout(&self, path: &Path, space: Space) -> Duration {
        #[cfg(feature = "extension")]
        if let (Space::Data, Some(timeout)) = (space, path.link.imposed.probe_timeout) {
            return timeout;
        }
        let ack_delay = if space == Space::Data {
            self.peer_max_ack_delay()
        } else {
            Duration::ZERO
        };
        path.link.rtt.probe_timeout() + ack_delay
    }

    /// When an overtaken packet next reaches the time threshold, and in which space.
    pub(super) fn loss_deadline(&self, path: &Path) -> Option<(Instant, Space)> {
        Space::ALL
            .into_iter()
            .filter_map(|space| Some((self.space_on(path, space)?.sent.loss_time?, space)))
            .min()
    }

    /// §A.8.
    pub(super) fn probe_deadline(&self, path: &Path) -> Option<Instant> {
        if path.route.send_budget() < self.min_datagram() || path.standing.ping_due {
            return None;
        }
        let after = |since: Instant, space| {
            since + self.probe_interval(path, self.probe_timeout(path, space))
        };
        let deadlines = Space::ALL
            .into_iter()
            .filter(|space| self.awaits_ack(path, *space));
        let deadlines = deadlines.filter_map(|space| {
            Some(after(
                self.space_on(path, space)?.sent.last_ack_eliciting_at?,
                space,
            ))
        });
        // §6.2.2.1: the server may be waiting for us to lift its amplification limit.
        let unblocks_server = self.side == Side::Client && !self.handshake.confirmed;
        deadlines
            .min()
            .or_else(|| unblocks_server.then(|| after(self.clock.last_event(), Space::Handshake)))
    }

    /// Whether a space has packets that a probe timeout applies to.
    pub(super) fn awaits_ack(&self, path: &Path, space: Space) -> bool {
        (space != Space::Data || self.handshake.confirmed)
            && self
                .space_on(path, space)
                .is_some_and(|space| space.sent.awaits_ack())
    }

    /// §6.2.4. Every space with packets outstanding probes, since the peer may have keys for only one.
    pub(super) fn on_probe_timeout(&mut self, now: Instant) {
        self.path.pto_count += 1;
        self.stats.probe_timeouts += 1;
        self.clock.on_probe_timeout(now);
        tracing::trace!(count = self.path.pto_count, "probe timeout");
        if self.path.pto_count == CAUTIOUS_PROBES {
            self.path.link.ecn.retest();
        }
        if self.has_alternative(&self.path) {
            self.path.standing.ping_due = true;
            return self.stall();
        }
        let mut probing = false;
        for space in Space::ALL {
            if self.awaits_ack(&self.path, space) {
                probing = true;
                let probes = PROBES;
                #[cfg(feature = "extension")]
                let probes = self.choose_probes(space, probes);
                self.prepare_probes(space, probes);
            }
        }
        let newest_level = self.handshake.levels.iter_mut().flatten().last();
        if let Some(level) = newest_level.filter(|_| !probing) {
            level.space.probes = 1;
        }
    }

    pub(super) fn prepare_probes(&mut self, space: Space, probes: u8) {
        let has_new_data = self.streams.has_data();
        let Some(packets) = self.handshake.space_or(space, &mut self.path.space) else {
            return;
        };
        packets.probes = probes;
        let mut oldest = Settled {
            frames: Vec::new(),
            keep_boundaries: true,
        };
        packets.sent.oldest_frames(probes.into(), &mut oldest);
        for frame in oldest.frames {
            // New data draws an acknowledgement as well as old, and is never wasted.
            if !(has_new_data && matches!(frame, SentFrame::Stream(_))) {
                self.on_frame_lost(space, frame);
            }
        }
    }
}
