//! Fills a batch of 1-RTT packets: the path of nearly every byte.

use std::ops::Range;
use std::time::Instant;

use super::Connection;
use super::packet::Plan;
use crate::crypto::aead::Serial;
use crate::limits::MAX_BATCH_PACKETS;
use crate::path::RouteId;
use crate::path::ecn::EcnState;
use crate::path::standing::CAUTIOUS_PROBES;
use crate::quic::builder::{Builder, Draft};
use crate::quic::connection::scheduling::Load;
use crate::recovery::sent::Traits;
use crate::wire::header::{PacketKind, Space};
use crate::wire::protected::{self, Mask};
use crate::{Ecn, Transmit};

/// Padding this small costs less than ending a batch early.
const MAX_BATCH_PADDING: usize = 32;

/// What the path allows a batch.
#[derive(Clone, Copy)]
struct Quota {
    packets: usize,
    size: usize,
    /// If not, the batch is one bare acknowledgement.
    may_elicit: bool,
    /// How many packets may be marked for ECN.
    marks: u64,
    /// Whether the data is whatever waits, rather than this path's own.
    is_shared: bool,
}

/// How the packets of a batch are protected: by QUIC itself, or by PSP.
pub(super) trait Envelope {
    /// Seals packets of `size` into `out`, for as long as one slice of a stream fills them. They may
    /// take these `places` in the batch. Returns how many there are.
    fn seal_run(
        &mut self,
        connection: &mut Connection,
        sending: (Instant, Traits),
        out: (&mut [u8], usize),
        places: Range<usize>,
    ) -> usize;

    fn start<'a>(&self, connection: &Connection, packet: &'a mut [u8]) -> Option<Builder<'a>>;

    /// Pads the packet at `place` in the batch to the given length, then records and seals it.
    /// Returns its length, and the bytes that it puts in flight.
    fn seal(
        &mut self,
        connection: &mut Connection,
        sending: (Instant, Traits),
        packet: (&mut [u8], usize),
        draft: &Draft,
        place: usize,
    ) -> Option<(usize, u64)>;

    /// Does what is left to do once all `packets` are sealed.
    fn finish(&mut self, _: &Connection, _out: (&mut [u8], usize), _packets: usize) {}
}

impl Connection {
    pub(in crate::quic::connection) fn send_batch(
        &mut self,
        now: Instant,
        buffer: &mut [u8],
        max_segments: usize,
    ) -> Option<Transmit> {
        let quota = self.quota(now, buffer.len(), max_segments)?;
        if self.is_psp(&self.path.route.addresses) {
            let mut format = self.select_psp_key(RouteId::Current)?;
            return self.fill_batch(now, buffer, quota, &mut format);
        }
        let mut envelope = ShortHeaders {
            plan: self.plan(PacketKind::OneRtt, RouteId::Current),
            lens: [0; MAX_BATCH_PACKETS],
            masks: [Mask::default(); MAX_BATCH_PACKETS],
        };
        self.fill_batch(now, buffer, quota, &mut envelope)
    }

    #[inline]
    fn quota(&mut self, now: Instant, room: usize, max_segments: usize) -> Option<Quota> {
        let cautious = self.path.pto_count >= CAUTIOUS_PROBES;
        let budget = self.path.route.send_budget().min(room as u64);
        if budget < self.min_short_datagram() {
            self.path.link.release_at = None;
            return None;
        }
        let size = usize::from(self.path.packet_size()).min(budget as usize);
        let turn = self.multipath.as_ref().map(|multipath| multipath.turn);
        let allowed = match turn {
            Some(turn) => turn.bytes.div_ceil(size as u64),
            None => self.data_allowance(now, size as u16),
        };
        if allowed == 0 && !self.is_ack_due(now) {
            return None;
        }
        // Outside a test, nothing would show that the path had begun to drop bare ACKs for their mark.
        let unwatched = allowed == 0 && self.path.link.ecn == EcnState::Capable;
        let marks = if cautious || unwatched {
            0
        } else {
            self.path.link.ecn.marks_left()
        };
        let count = allowed
            .min(if marks > 0 { marks } else { allowed })
            .min(budget / size as u64);
        Some(Quota {
            packets: (count as usize)
                .min(max_segments)
                .clamp(1, MAX_BATCH_PACKETS),
            size,
            may_elicit: allowed > 0,
            marks,
            is_shared: turn.is_none_or(|turn| turn.load == Load::Shared),
        })
    }

    #[inline]
    fn fill_batch(
        &mut self,
        now: Instant,
        buffer: &mut [u8],
        quota: Quota,
        envelope: &mut impl Envelope,
    ) -> Option<Transmit> {
        let (count, mut size, marks) = (quota.packets, quota.size, quota.marks);
        let (mut packets, mut len, mut in_flight) = (0, 0, 0);
        let traits = Traits {
            ecn_marked: marks > 0,
            ..Traits::default()
        };
        let sending = (now, traits);
        let mut has_signals = quota.is_shared && (!quota.may_elicit || self.has_more_than_data());
        while packets < count {
            let out = (&mut buffer[len..], size);
            if quota.is_shared
                && !has_signals
                && let run @ 1.. = envelope.seal_run(self, sending, out, packets..count)
            {
                packets += run;
                len += run * size;
                in_flight += (run * size) as u64;
                continue;
            }
            let packet = &mut buffer[len..][..size];
            let Some(mut builder) = envelope.start(self, packet) else {
                break;
            };
            let had_datagrams = has_signals && !self.outgoing_datagrams.is_empty();
            // An extension's frames may need all the room that the path has.
            #[cfg(feature = "extension")]
            let had_datagrams = had_datagrams && self.extensions.is_none();
            has_signals = self.fill_data(now, &mut builder, quota.may_elicit, has_signals);
            let draft = builder.draft;
            if draft.is_empty() {
                break;
            }
            // Datagrams cannot be cut to fit, and tend to be of one size. So the batch takes that.
            if had_datagrams && packets == 0 && draft.ack_eliciting && draft.len() > size / 2 {
                size = draft.len();
            }
            let nearly_full = draft.len() + MAX_BATCH_PADDING >= size && draft.ack_eliciting;
            let is_last = had_datagrams && (packets + 1 == count || !has_signals);
            let min_len = if nearly_full && !is_last { size } else { 0 };
            let (sealed, counted) =
                envelope.seal(self, sending, (packet, min_len), &draft, packets)?;
            packets += 1;
            len += sealed;
            in_flight += counted;
            if sealed < size {
                break;
            }
        }
        envelope.finish(self, (buffer, size), packets);

        self.on_sent(now, Space::Data, in_flight);
        let ecn = if marks > 0 { Ecn::Ect0 } else { Ecn::NotEct };
        self.path.link.ecn.on_sent(marks.min(packets as u64));
        (len > 0).then(|| self.transmit(RouteId::Current, len, size.min(len), ecn))
    }
}

/// QUIC's own protection. That of the headers waits, so that one cipher call gives every mask.
struct ShortHeaders {
    plan: Plan,
    lens: [u8; MAX_BATCH_PACKETS],
    /// Samples, until the batch is finished.
    masks: [Mask; MAX_BATCH_PACKETS],
}

impl Envelope for ShortHeaders {
    #[inline(always)]
    fn seal_run(
        &mut self,
        connection: &mut Connection,
        (now, traits): (Instant, Traits),
        out: (&mut [u8], usize),
        places: Range<usize>,
    ) -> usize {
        let (first, samples) = (places.start, &mut self.masks[places]);
        let Some(run) = connection.send_run(now, &self.plan, traits, out, samples) else {
            return 0;
        };
        self.lens[first..][..run.packets].fill(run.header_len as u8);
        run.packets
    }

    #[inline(always)]
    fn start<'a>(&self, connection: &Connection, packet: &'a mut [u8]) -> Option<Builder<'a>> {
        connection.start_packet(&self.plan, packet)
    }

    #[inline(always)]
    fn seal(
        &mut self,
        connection: &mut Connection,
        (now, traits): (Instant, Traits),
        (packet, min_len): (&mut [u8], usize),
        draft: &Draft,
        place: usize,
    ) -> Option<(usize, u64)> {
        let built = draft.finish(packet, min_len);
        let packet = &mut packet[..built.len];
        let in_flight = connection.record(now, packet, draft, built, traits);
        let key = &connection.keys.as_ref()?.send.packet;
        let serial = Serial(connection.path.id, draft.number);
        key.seal(serial, packet, built.layout.header_len);
        self.lens[place] = built.layout.header_len as u8;
        self.masks[place] = *built.layout.sample(packet);
        Some((built.len, in_flight))
    }

    #[inline(always)]
    fn finish(&mut self, connection: &Connection, (out, size): (&mut [u8], usize), packets: usize) {
        let Some(keys) = &connection.keys else {
            return;
        };
        keys.send.header.masks(&mut self.masks[..packets]);
        let pn_offset = 1 + self.plan.destination.len();
        for at in 0..packets {
            let fields_len = usize::from(self.lens[at]) - pn_offset;
            let packet = &mut out[at * size..];
            protected::toggle_protection(packet, pn_offset, fields_len, &self.masks[at]);
        }
    }
}
