//! The record of sent packets in one space: a ring indexed by packet number, beside a ring of
//! their frames. Neither allocates once it has grown to the flight's size.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::received::Report;
use crate::PathId;
use crate::error::{Code, TransportError};
use crate::limits::{BASE_MTU, LOST_PACKETS, SENT_ACK_ONLY_PACKETS, SENT_PACKETS};
use crate::path::standing::Signal;
use crate::stream::Control;
use crate::wire::ack::EcnCounts;
use crate::wire::frame::Chunk;

/// What to do when a frame is acknowledged or lost. It holds no packet detail, so it can be
/// queued again on any path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum SentFrame {
    Stream(Chunk),
    Control(Control),
    Crypto {
        offset: u64,
        len: u32,
    },
    Ack(Report),
    HandshakeDone,
    NewToken,
    Path(PathId, Signal),
    MaxPathId(PathId),
    Addresses(u64),
    PspKeys(u64),
    AckFrequency(u64),
    #[cfg(feature = "extension")]
    Extension {
        frame_type: u64,
        tag: u64,
    },
}

/// How a packet was sent.
#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct Traits {
    pub(crate) ack_eliciting: bool,
    pub(crate) in_flight: bool,
    pub(crate) ecn_marked: bool,
    pub(crate) mtu_probe: bool,
    /// It left over another address pair, so it says nothing about the current one.
    pub(crate) other_route: bool,
}

#[derive(Debug, Clone, Copy)]
struct SentPacket {
    sent_at: Instant,
    /// The place of its first frame among all frames ever recorded, modulo 2^32.
    first_frame: u32,
    frames: u16,
    size: u16,
    traits: Traits,
    /// Acknowledged, lost, or never sent.
    settled: bool,
    /// Whether another path has had the chance to carry its data too.
    copied: bool,
}

/// A packet that was declared lost and may yet be acknowledged.
#[derive(Debug, Clone, Copy)]
pub(crate) struct LostPacket {
    pub(crate) number: u64,
    pub(crate) sent_at: Instant,
    pub(crate) lost_at: Instant,
    /// Whether the loss was reported as congestion.
    pub(crate) counted: bool,
    data: Option<Chunk>,
}

/// Totals over the packets of the current address pair that one event settled.
#[derive(Debug, Default)]
pub(crate) struct Tally {
    /// The newest packet that was in flight, and when it left.
    pub(crate) newest: Option<(u64, Instant)>,
    /// Packets and bytes that were in flight, not counting a lost MTU probe.
    pub(crate) packets: u64,
    pub(crate) bytes: u64,
    pub(crate) ecn_marked: u64,
    /// The number and size of an MTU probe.
    pub(crate) mtu_probe: Option<(u64, u16)>,
    /// How many other packets were above the base size, and the newest of those.
    pub(crate) large: u64,
    pub(crate) newest_large: u64,
}

impl Tally {
    #[inline]
    fn add(&mut self, number: u64, packet: &SentPacket, lost: bool) {
        let traits = packet.traits;
        self.ecn_marked += u64::from(traits.ecn_marked && !traits.other_route);
        if !traits.in_flight {
            return;
        }
        if traits.mtu_probe {
            self.mtu_probe = Some((number, packet.size));
            if lost {
                return;
            }
        } else if packet.size > BASE_MTU {
            self.large += 1;
            self.newest_large = self.newest_large.max(number);
        }
        self.packets += 1;
        self.bytes += u64::from(packet.size);
        if self.newest.is_none_or(|(newest, _)| number > newest) {
            self.newest = Some((number, packet.sent_at));
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Acknowledged {
    pub(crate) tally: Tally,
    /// Whether the frame acknowledged anything new.
    pub(crate) progress: bool,
    /// When the frame's largest packet left, if it gives a round-trip sample (RFC 9002 §5.1).
    pub(crate) sample_from: Option<Instant>,
    /// Whether the largest acknowledged number rose.
    pub(crate) is_newest: bool,
    pub(crate) false_losses: Vec<LostPacket>,
}

#[derive(Debug, Default)]
pub(crate) struct Losses {
    pub(crate) tally: Tally,
    /// The longest time over which every ack-eliciting packet was lost.
    pub(crate) longest_outage: Duration,
}

/// When a packet that a later one has overtaken counts as lost.
pub(crate) struct Thresholds {
    pub(crate) packets: u64,
    pub(crate) time: Duration,
    /// Outages count from here on (RFC 9002 §7.6.2).
    pub(crate) first_rtt_sample: Option<Instant>,
}

/// The frames of settled packets. Adjacent stream data is joined, so that the work per
/// acknowledgement does not grow with the packets that it covers.
#[derive(Debug, Default)]
pub(crate) struct Settled {
    pub(crate) frames: Vec<SentFrame>,
    /// Whether each STREAM frame must be reported as it was sent.
    pub(crate) keep_boundaries: bool,
}

impl Settled {
    #[inline(always)]
    fn push(&mut self, frame: SentFrame) {
        if let (Some(SentFrame::Stream(run)), SentFrame::Stream(next)) =
            (self.frames.last_mut(), frame)
            && (run.id, run.end()) == (next.id, next.offset)
            && !self.keep_boundaries
            && let Some(len) = run.len.checked_add(next.len)
        {
            run.len = len;
            run.fin |= next.fin;
        } else {
            self.frames.push(frame);
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct SentPackets {
    /// From the oldest unsettled packet on.
    packets: VecDeque<SentPacket>,
    first_number: u64,
    frames: VecDeque<SentFrame>,
    /// The place of `frames[0]` among all frames ever recorded, modulo 2^32.
    first_frame: u32,
    /// Frames recorded for the packet that is being built.
    draft_frames: u16,
    /// In rising order of number.
    lost: VecDeque<LostPacket>,
    /// Numbers that no honest peer can acknowledge.
    unsent: Range<u64>,
    ack_eliciting: u64,
    /// No packet below these is left to be queued for other paths, or to be copied to one.
    requeued_below: u64,
    copied_below: u64,
    pub(crate) largest_acked: Option<u64>,
    pub(crate) last_ack_eliciting_at: Option<Instant>,
    /// When the next overtaken packet reaches the time threshold.
    pub(crate) loss_time: Option<Instant>,
    /// The counts in the peer's newest ACK frame.
    pub(crate) ecn_counts: EcnCounts,
}

impl SentPackets {
    #[inline]
    pub(crate) fn next_number(&self) -> u64 {
        self.first_number + self.packets.len() as u64
    }

    /// Whether any ack-eliciting packet is unsettled.
    #[inline]
    pub(crate) fn awaits_ack(&self) -> bool {
        self.ack_eliciting > 0
    }

    /// Records a frame of the packet that is being built.
    #[inline]
    pub(crate) fn record_frame(&mut self, frame: SentFrame) {
        self.frames.push_back(frame);
        self.draft_frames += 1;
    }

    /// Records the packet with the next number.
    #[inline]
    pub(crate) fn record(&mut self, now: Instant, size: u16, traits: Traits) {
        let frames = std::mem::take(&mut self.draft_frames);
        let first_frame = self
            .first_frame
            .wrapping_add((self.frames.len() - usize::from(frames)) as u32);
        self.packets.push_back(SentPacket {
            sent_at: now,
            first_frame,
            frames,
            size,
            traits,
            settled: false,
            copied: false,
        });
        if traits.ack_eliciting {
            self.ack_eliciting += 1;
            self.last_ack_eliciting_at = Some(now);
        } else if self.packets.len() > SENT_ACK_ONLY_PACKETS
            && let Some(oldest) = self.packets.front_mut()
            && !oldest.traits.ack_eliciting
            && !oldest.traits.in_flight
        {
            oldest.settled = true;
            self.drop_settled();
        }
    }

    /// Records `count` packets that hold only a STREAM frame: `first`, and those that follow it.
    pub(crate) fn record_run(
        &mut self,
        now: Instant,
        size: u16,
        traits: Traits,
        first: Chunk,
        count: usize,
    ) {
        let first_frame = self.first_frame.wrapping_add(self.frames.len() as u32);
        self.frames.extend((0..count as u64).map(|index| {
            let offset = first.offset + index * u64::from(first.len);
            SentFrame::Stream(Chunk { offset, ..first })
        }));
        self.packets
            .extend((0..count as u32).map(|index| SentPacket {
                sent_at: now,
                first_frame: first_frame.wrapping_add(index),
                frames: 1,
                size,
                traits: Traits {
                    ack_eliciting: true,
                    in_flight: true,
                    ..traits
                },
                settled: false,
                copied: false,
            }));
        self.ack_eliciting += count as u64;
        self.last_ack_eliciting_at = Some(now);
    }

    /// Leaves out a number, to catch a peer that acknowledges blindly (RFC 9000 §21.4).
    pub(crate) fn skip(&mut self, now: Instant) {
        let number = self.next_number();
        self.unsent = number..number + 1;
        self.record(now, 0, Traits::default());
        if let Some(placeholder) = self.packets.back_mut() {
            placeholder.settled = true;
        }
        self.drop_settled();
    }

    /// Whether a peer that acknowledges nothing has made the record too long.
    #[inline]
    pub(crate) fn is_overfull(&self) -> bool {
        self.packets.len() > SENT_PACKETS
    }

    pub(crate) fn acknowledge(
        &mut self,
        ranges: impl Iterator<Item = Range<u64>>,
        settled: &mut Settled,
    ) -> Result<Acknowledged, TransportError> {
        let mut acked = Acknowledged::default();
        let (mut largest, mut any_eliciting) = (None, false);
        for range in ranges {
            if range.end > self.next_number()
                || range.start.max(self.unsent.start) < range.end.min(self.unsent.end)
            {
                return Err(
                    Code::PROTOCOL_VIOLATION.because("acknowledged a packet that was never sent")
                );
            }
            let largest = *largest.get_or_insert(range.end - 1);
            if !self.lost.is_empty() {
                self.revive(&range, &mut acked, settled);
            }
            let eliciting_before = self.ack_eliciting;
            let mut number = range.start.max(self.first_number);
            while number < range.end {
                let end = self.settle_acked(number..range.end, &mut acked.tally, settled);
                acked.progress |= end > number;
                if (number..end).contains(&largest) {
                    let packet = &self.packets[(largest - self.first_number) as usize];
                    acked.sample_from = (!packet.traits.other_route).then_some(packet.sent_at);
                }
                number = end + 1;
            }
            any_eliciting |= self.ack_eliciting < eliciting_before;
        }
        acked.sample_from = acked.sample_from.filter(|_| any_eliciting);
        acked.is_newest = largest > self.largest_acked;
        self.largest_acked = self.largest_acked.max(largest);
        self.drop_settled();
        Ok(acked)
    }

    /// Settles `numbers` up to the first that already is, and returns that number or the end.
    #[inline]
    fn settle_acked(
        &mut self,
        numbers: Range<u64>,
        tally: &mut Tally,
        settled: &mut Settled,
    ) -> u64 {
        let place = |number: u64| (number - self.first_number) as usize;
        let (from, to) = (place(numbers.start), place(numbers.end));
        let first_frame = self.packets[from]
            .first_frame
            .wrapping_sub(self.first_frame) as usize;
        let (mut number, mut frames) = (numbers.start, 0);
        for packet in self.packets.range_mut(from..to) {
            if std::mem::replace(&mut packet.settled, true) {
                break;
            }
            tally.add(number, packet, false);
            self.ack_eliciting -= u64::from(packet.traits.ack_eliciting);
            frames += usize::from(packet.frames);
            number += 1;
        }
        let frames = self.frames.range(first_frame..first_frame + frames);
        frames.for_each(|frame| settled.push(*frame));
        number
    }

    /// Credits late acknowledgements. quiceh never acknowledges a retransmission for a stream
    /// that it has finished, so the original's is the only one to come.
    fn revive(&mut self, range: &Range<u64>, acked: &mut Acknowledged, settled: &mut Settled) {
        let first = self.lost.partition_point(|lost| lost.number < range.start);
        let after = self.lost.partition_point(|lost| lost.number < range.end);
        for lost in self.lost.drain(first..after) {
            settled.frames.extend(lost.data.map(SentFrame::Stream));
            acked.false_losses.push(lost);
        }
    }

    /// RFC 9002 §6.1. Reports each lost packet's number to `on_lost`.
    pub(crate) fn detect_losses(
        &mut self,
        now: Instant,
        thresholds: &Thresholds,
        settled: &mut Settled,
        mut on_lost: impl FnMut(u64),
    ) -> Losses {
        let mut losses = Losses::default();
        let mut outage_start = None;
        let largest = self.largest_acked.unwrap_or(0);
        let overflow = match self.is_overfull() {
            true => self.next_number() - SENT_PACKETS as u64 / 2,
            false => 0,
        };
        self.loss_time = None;
        for number in self.first_number..largest.max(overflow) {
            let packet = self.packets[(number - self.first_number) as usize];
            if packet.settled {
                outage_start = None;
                continue;
            }
            let deadline = packet.sent_at + thresholds.time;
            if number >= overflow && largest - number < thresholds.packets && now < deadline {
                self.loss_time = Some(deadline);
                break;
            }
            self.settle(number, settled);
            losses.tally.add(number, &packet, true);
            if !packet.traits.ack_eliciting {
                continue;
            }
            let counted = packet.traits.in_flight && !packet.traits.mtu_probe;
            if counted
                && thresholds
                    .first_rtt_sample
                    .is_some_and(|first| first < packet.sent_at)
            {
                let outage = packet.sent_at - *outage_start.get_or_insert(packet.sent_at);
                losses.longest_outage = losses.longest_outage.max(outage);
            }
            let data = self.frames_of(&packet).find_map(|frame| match frame {
                SentFrame::Stream(chunk) => Some(chunk),
                _ => None,
            });
            if self.lost.len() == LOST_PACKETS {
                self.lost.pop_front();
            }
            self.lost.push_back(LostPacket {
                number,
                sent_at: packet.sent_at,
                lost_at: now,
                counted,
                data,
            });
            on_lost(number);
        }
        self.drop_settled();
        losses
    }

    /// The number below which every packet is settled.
    #[cfg(feature = "extension")]
    pub(crate) fn oldest_number(&self) -> u64 {
        self.first_number
    }

    /// The stream data of a packet that is unsettled, or lately lost.
    #[cfg(feature = "extension")]
    pub(crate) fn data_of(&self, number: u64) -> Vec<Chunk> {
        let place = number.checked_sub(self.first_number);
        let packet = place.and_then(|at| self.packets.get(at.try_into().ok()?));
        let frames = packet.into_iter().flat_map(|packet| self.frames_of(packet));
        let data = frames.filter_map(|frame| match frame {
            SentFrame::Stream(chunk) => Some(chunk),
            _ => None,
        });
        let lost = self.lost.binary_search_by_key(&number, |lost| lost.number);
        let lost = lost.ok().and_then(|at| self.lost[at].data);
        data.chain(lost).collect()
    }

    /// Stops waiting for packets that were declared lost before `cutoff`.
    pub(crate) fn forget_lost(&mut self, cutoff: Instant) {
        while self
            .lost
            .pop_front_if(|lost| lost.lost_at < cutoff)
            .is_some()
        {}
    }

    /// Copies out the frames of the oldest `count` unsettled packets that have any to resend.
    pub(crate) fn oldest_frames(&self, count: usize, out: &mut Settled) {
        let resendable = |packet| {
            self.frames_of(packet)
                .filter(|frame| !matches!(frame, SentFrame::Ack(_)))
        };
        let unsettled = self.packets.iter().filter(|packet| !packet.settled);
        let oldest = unsettled
            .filter(|packet| resendable(packet).next().is_some())
            .take(count);
        oldest
            .flat_map(resendable)
            .for_each(|frame| out.push(frame));
    }

    /// When the oldest packet left that awaits acknowledgement and that none has overtaken.
    pub(crate) fn oldest_unanswered(&self) -> Option<Instant> {
        let mut packets = self.since(self.largest_acked.unwrap_or(0));
        let awaited = |p: &&SentPacket| !p.settled && p.traits.ack_eliciting && !p.traits.mtu_probe;
        self.awaits_ack()
            .then(|| Some(packets.find(awaited)?.sent_at))?
    }

    /// Copies out the frames of every unsettled packet, once. The packets stay in flight.
    pub(crate) fn requeue(&mut self, out: &mut Settled) {
        let unsettled = self
            .since(self.requeued_below)
            .filter(|packet| !packet.settled);
        unsettled
            .flat_map(|packet| self.frames_of(packet))
            .for_each(|frame| out.push(frame));
        (self.requeued_below, self.copied_below) = (self.next_number(), self.next_number());
    }

    /// Whether [`copy_out`](Self::copy_out) may have something.
    pub(crate) fn has_uncopied(&self) -> bool {
        self.awaits_ack() && self.copied_below < self.next_number()
    }

    /// Copies out the frames of about `bytes` of the newest unsettled packets from number `first`
    /// on, but none twice.
    pub(crate) fn copy_out(&mut self, first: u64, bytes: u64, out: &mut Settled) {
        let is_due = |p: &SentPacket| !p.settled && !p.copied && p.traits.ack_eliciting;
        let lowest = first
            .max(self.copied_below)
            .saturating_sub(self.first_number) as usize;
        let (mut start, mut taken) = (self.packets.len(), 0);
        while start > lowest && taken < bytes {
            start -= 1;
            let packet = &self.packets[start];
            taken += if is_due(packet) {
                packet.size.into()
            } else {
                0
            };
        }
        for at in start..self.packets.len() {
            if is_due(&self.packets[at]) {
                self.packets[at].copied = true;
                self.frames_of(&self.packets[at])
                    .for_each(|frame| out.push(frame));
            }
        }
        if start == lowest && first <= self.copied_below {
            self.copied_below = self.next_number();
        }
    }

    fn since(&self, first: u64) -> impl Iterator<Item = &SentPacket> {
        self.packets
            .range(first.saturating_sub(self.first_number) as usize..)
    }

    /// Gives up on every packet, none of which the peer can have read. Returns the bytes that
    /// were in flight.
    pub(crate) fn abandon(&mut self, settled: &mut Settled) -> u64 {
        self.unsent = 0..self.next_number();
        let packets = self.unsent.clone().skip(self.first_number as usize);
        let packets = packets.filter_map(|number| self.settle(number, settled));
        let bytes = packets
            .filter(|p| p.traits.in_flight)
            .map(|p| u64::from(p.size))
            .sum();
        self.drop_settled();
        self.loss_time = None;
        bytes
    }

    /// Marks the packets from number `first` on as belonging to an address pair that is no longer
    /// in use. Returns the bytes that this takes out of flight.
    pub(crate) fn leave_route(&mut self, first: u64) -> u64 {
        let mut bytes = 0;
        let earlier = first.saturating_sub(self.first_number) as usize;
        for packet in self.packets.range_mut(earlier..) {
            if std::mem::take(&mut packet.traits.in_flight) && !packet.settled {
                bytes += u64::from(packet.size);
            }
            packet.traits.other_route = true;
        }
        for lost in &mut self.lost {
            lost.counted &= lost.number < first;
        }
        bytes
    }

    /// Settles the newest run of `len` bytes in packets of `size`, which the socket refused.
    pub(crate) fn withdraw(&mut self, len: usize, size: usize, settled: &mut Settled) -> Tally {
        let mut tally = Tally::default();
        let is_full = |p: &SentPacket| !p.settled && usize::from(p.size) == size;
        let Some(last_full) = self.packets.iter().rposition(is_full) else {
            return tally;
        };
        let first = (last_full + 1).saturating_sub(len / size);
        let run = self.packets.range(first..).take(len.div_ceil(size));
        if run.map(|p| usize::from(p.size)).sum::<usize>() != len {
            return tally;
        }
        for number in (self.first_number + first as u64..).take(len.div_ceil(size)) {
            if let Some(packet) = self.settle(number, settled) {
                tally.add(number, &packet, false);
            }
        }
        self.drop_settled();
        tally
    }

    #[inline]
    fn frames_of(&self, packet: &SentPacket) -> impl Iterator<Item = SentFrame> + use<'_> {
        let first = packet.first_frame.wrapping_sub(self.first_frame) as usize;
        (first..first + usize::from(packet.frames)).map(|at| self.frames[at])
    }

    #[inline]
    fn settle(&mut self, number: u64, settled: &mut Settled) -> Option<SentPacket> {
        let slot = &mut self.packets[(number - self.first_number) as usize];
        if std::mem::replace(&mut slot.settled, true) {
            return None;
        }
        let packet = *slot;
        self.ack_eliciting -= u64::from(packet.traits.ack_eliciting);
        self.frames_of(&packet)
            .for_each(|frame| settled.push(frame));
        Some(packet)
    }

    fn drop_settled(&mut self) {
        let (mut packets, mut frames) = (0, 0);
        for packet in self.packets.iter().take_while(|packet| packet.settled) {
            packets += 1;
            frames += usize::from(packet.frames);
        }
        self.packets.drain(..packets);
        self.frames.drain(..frames);
        self.first_number += packets as u64;
        self.first_frame = self.first_frame.wrapping_add(frames as u32);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn acknowledgements_that_are_never_acknowledged_are_forgotten() {
        let (mut sent, now) = (SentPackets::default(), Instant::now());
        for _ in 0..5000 {
            sent.record(now, 40, Traits::default());
        }
        assert_eq!(
            (sent.packets.len(), sent.next_number()),
            (SENT_ACK_ONLY_PACKETS, 5000)
        );
    }
}
