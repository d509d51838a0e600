//! The operations that only tell of what has happened. All but the payloads are told in bulk.

use std::mem;
use std::time::Instant;

use super::Connection;
use crate::ConnectionError;
use crate::extension::Operation;
use crate::quic::builder::{Built, Draft};
use crate::quic::connection::receive::Packet;
use crate::recovery::sent::Traits;
use crate::wire::cursor::Reader;
use crate::wire::header::{PacketKind, TAG_LEN};

impl Connection {
    #[inline]
    pub(in super::super) fn report_sent(&mut self, bytes: usize) {
        if let Some(extensions) = &mut self.extensions {
            extensions.was_busy = true;
            let packets = advance(&mut extensions.reported.sent, self.stats.packets_sent);
            let arguments = [self.path.id.into(), packets, bytes as u64];
            self.announce(&Operation::PacketsSent, &arguments, &[]);
        }
    }

    #[inline]
    pub(in super::super) fn begin_batch(&mut self, now: Instant, bytes: u64) {
        if let Some(extensions) = &mut self.extensions {
            extensions.now = now;
            extensions.reported.batch = Some((self.path.id, bytes));
        }
    }

    /// Tells of as much of the batch as has been handled.
    #[inline]
    pub(in super::super) fn report_received(&mut self) {
        let Some(extensions) = &mut self.extensions else {
            return;
        };
        let reported = &mut extensions.reported;
        let Some((path, bytes)) = &mut reported.batch else {
            return;
        };
        let packets = advance(&mut reported.received, self.stats.packets_received);
        let arguments = [(*path).into(), packets, mem::take(bytes)];
        if arguments[1..] != [0, 0] {
            self.announce(&Operation::PacketsReceived, &arguments, &[]);
        }
    }

    pub(super) fn report_lost(&mut self, bytes: u64) {
        let lost = self.stats.packets_lost;
        let packets = advance(&mut self.table().reported.lost, lost);
        if packets > 0 {
            let arguments = [self.path.id.into(), packets, bytes];
            self.announce(&Operation::PacketsLost, &arguments, &[]);
        }
    }

    pub(in super::super) fn report_established(&mut self) {
        self.report_received();
        self.announce(&Operation::Established, &[], &[]);
    }

    /// Returns whether that has left a frame to send.
    pub(super) fn report_idle(&mut self) -> bool {
        if !self.hooked(&Operation::Idle)
            || self.streams.has_data()
            || !self.outgoing_datagrams.is_empty()
            || !mem::take(&mut self.table().was_busy)
        {
            return false;
        }
        self.announce(&Operation::Idle, &[self.streams.is_ending().into()], &[]);
        self.table().share.is_waiting()
    }

    /// The connection has just closed. Its instances go now, not when it is dropped.
    pub(in super::super) fn report_closed(&mut self, now: Instant) {
        if self.extensions.is_none() {
            return;
        }
        self.set_extension_time(now);
        self.report_received();
        let cause = match self.close_reason() {
            Some(ConnectionError::LocallyClosed | ConnectionError::ApplicationClosed(_)) => 0,
            Some(ConnectionError::TimedOut(_)) => 1,
            _ => 2,
        };
        self.announce(&Operation::Closed, &[cause], &[]);
        let extensions = self.table();
        (0..extensions.slots.len()).for_each(|slot| extensions.retire(slot));
    }

    /// Whether packets must be built one by one.
    #[inline]
    pub(in super::super) fn shapes_packets(&self) -> bool {
        let extensions = self.extensions.as_ref();
        extensions.is_some_and(|all| all.shows_payloads || all.spare_room > 0)
    }

    /// Whether each packet's plaintext must be in one place.
    #[inline]
    pub(in super::super) fn shows_received_payloads(&self) -> bool {
        self.hooked(&Operation::PayloadReceived)
    }

    #[inline]
    pub(in super::super) fn show_sent(
        &mut self,
        packet: &[u8],
        (draft, built): (&Draft, Built),
        traits: Traits,
    ) {
        let Some(extensions) = self.extensions.as_ref().filter(|all| all.shows_payloads) else {
            return;
        };
        if draft.kind == PacketKind::OneRtt && draft.ack_eliciting && !traits.mtu_probe {
            let payload = &packet[built.layout.header_len..built.len - TAG_LEN];
            let frames = without_padding(payload, self.version.is_reversed());
            let left_room = payload.len() - frames.len() >= extensions.spare_room;
            let arguments = [self.path.id.into(), draft.number, left_room.into()];
            self.announce(&Operation::PayloadSent, &arguments, frames);
        }
    }

    #[inline]
    pub(in super::super) fn after_packet(&mut self, packet: &Packet<'_>, ack_eliciting: bool) {
        if self.shows_received_payloads()
            && packet.kind == PacketKind::OneRtt
            && packet.landed.is_none()
            && ack_eliciting
        {
            let frames = without_padding(packet.payload, self.version.is_reversed());
            let arguments = [self.path.id.into(), packet.number];
            self.announce(&Operation::PayloadReceived, &arguments, frames);
        }
        self.run_deferred();
    }
}

/// Returns by how much.
fn advance(reported: &mut u64, counter: u64) -> u64 {
    counter - mem::replace(reported, counter)
}

/// Drops the PADDING frames that would be read first.
fn without_padding(payload: &[u8], reversed: bool) -> &[u8] {
    match reversed {
        true => &payload[..payload.len() - Reader::<true>(payload).zeros()],
        false => &payload[Reader::<false>(payload).zeros()..],
    }
}
