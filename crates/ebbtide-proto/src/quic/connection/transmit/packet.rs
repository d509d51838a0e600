//! Starts, seals and records one packet.

use std::time::Instant;

use super::Connection;
use crate::crypto::aead::Serial;
use crate::limits::MAX_BATCH_PACKETS;
use crate::path::RouteId;
use crate::quic::builder::{Builder, Built, Draft, Header};
use crate::quic::connection::handshake::Role;
use crate::recovery::sent::Traits;
use crate::wire::header::{FIXED_BIT, KEY_PHASE_BIT, PacketKind, SPIN_BIT, Space, TAG_LEN};
use crate::wire::protected;
use crate::{ConnectionId, Ecn, Side, Transmit, qlog};

/// What the packets of a batch have in common.
pub(super) struct Plan {
    pub(super) kind: PacketKind,
    pub(super) short_bits: u8,
    pub(super) destination: ConnectionId,
    pub(super) number_len: usize,
}

impl Connection {
    pub(super) fn can_seal(&self, kind: PacketKind) -> bool {
        match kind {
            PacketKind::Initial | PacketKind::Handshake => self.space(kind.space()).is_some(),
            PacketKind::ZeroRtt => self.side == Side::Client && self.handshake.early_keys.is_some(),
            PacketKind::OneRtt => self.keys.is_some(),
        }
    }

    pub(super) fn plan(&mut self, kind: PacketKind, route: RouteId) -> Plan {
        let flag = |set: bool, bit: u8| if set { bit } else { 0 };
        let noise = self.rng.u8(..);
        let greased = self.config.grease && self.peer.grease_quic_bit && self.handshake.confirmed;
        let spin = if self.spins {
            self.path.spin
        } else {
            noise & SPIN_BIT != 0
        };
        #[cfg(feature = "extension")]
        let spin = kind == PacketKind::OneRtt && self.choose_spin(spin);
        let phase = self.keys.as_ref().is_some_and(|keys| keys.phase());
        let unacked = self.space(kind.space()).map_or(0, |s| {
            s.sent.next_number() - s.sent.largest_acked.unwrap_or(0)
        });
        Plan {
            kind,
            short_bits: flag(!greased || noise & FIXED_BIT != 0, FIXED_BIT)
                | flag(spin, SPIN_BIT)
                | flag(phase, KEY_PHASE_BIT),
            destination: self.path.get(route).remote_id.id,
            number_len: protected::number_len(
                unacked + MAX_BATCH_PACKETS as u64,
                kind.is_extended(self.version),
            ),
        }
    }

    #[inline]
    pub(super) fn start_packet<'a>(
        &self,
        plan: &Plan,
        buffer: &'a mut [u8],
    ) -> Option<Builder<'a>> {
        let token = match (&self.handshake.role, plan.kind) {
            (Role::Client(client), PacketKind::Initial) => &client.token[..],
            _ => &[],
        };
        let header = Header {
            kind: plan.kind,
            version: self.version,
            short_bits: plan.short_bits,
            destination: &plan.destination,
            source: &self.handshake.local_id,
            token,
            number: self.space(plan.kind.space())?.sent.next_number(),
            number_len: plan.number_len,
        };
        Builder::new(buffer, &header)
    }

    /// Starts a packet that is no part of a batch, in the form that its route takes.
    pub(super) fn start_single<'a>(
        &mut self,
        kind: PacketKind,
        route: RouteId,
        buffer: &'a mut [u8],
    ) -> Option<Builder<'a>> {
        let addresses = self.path.get(route).addresses;
        if self.is_psp(&addresses) {
            let format = self.select_psp_key(route)?;
            return self.start_in_psp(format, buffer);
        }
        let plan = self.plan(kind, route);
        self.start_packet(&plan, buffer)
    }

    /// Finishes, records and protects one packet. Returns its length.
    pub(super) fn seal_single(
        &mut self,
        now: Instant,
        buffer: &mut [u8],
        draft: &Draft,
        min_len: usize,
        traits: Traits,
    ) -> usize {
        if draft.in_psp {
            let (len, in_flight) = self.seal_in_psp(now, buffer, draft, min_len, traits);
            self.on_sent(now, Space::Data, in_flight);
            return len;
        }
        let built = draft.finish(buffer, min_len);
        let packet = &mut buffer[..built.len];
        let in_flight = self.record(now, packet, draft, built, traits);
        self.on_sent(now, draft.kind.space(), in_flight);
        let keys = match draft.kind {
            PacketKind::OneRtt => self.keys.as_ref().map(|keys| &keys.send),
            PacketKind::ZeroRtt => self.handshake.early_keys.as_ref(),
            kind => self.handshake.levels[kind.space() as usize]
                .as_ref()
                .map(|level| &level.send),
        };
        keys.expect("a packet is started only where there are keys")
            .seal(Serial(self.path.id, draft.number), packet, built.layout);
        built.len
    }

    /// Enters a finished packet in its space. Returns the bytes that it puts in flight.
    #[inline]
    pub(super) fn record(
        &mut self,
        now: Instant,
        packet: &[u8],
        draft: &Draft,
        built: Built,
        traits: Traits,
    ) -> u64 {
        let Draft {
            kind,
            number,
            ack_eliciting,
            ..
        } = *draft;
        if let Some(qlog) = &mut self.qlog {
            let payload = &packet[built.layout.header_len..built.len - TAG_LEN];
            qlog.packet_sent(
                now,
                &qlog::Packet {
                    kind,
                    version: self.version,
                    number,
                    len: built.len,
                    payload,
                },
            );
        }
        #[cfg(feature = "extension")]
        self.show_sent(packet, (draft, built), traits);
        // RFC 9002 §2 counts padded ACKs as in flight too. We send those only in the handshake,
        // where nothing might ever acknowledge them and take them out again.
        let traits = Traits {
            ack_eliciting,
            in_flight: ack_eliciting,
            ..traits
        };
        self.stats.packets_sent += 1;
        if let Some(space) = self.space_mut(kind.space()) {
            space.sent.record(now, built.len as u16, traits);
            space.probes = space.probes.saturating_sub(ack_eliciting.into());
        }
        if traits.in_flight {
            built.len as u64
        } else {
            0
        }
    }

    pub(super) fn on_sent(&mut self, now: Instant, space: Space, in_flight: u64) {
        if in_flight > 0 {
            let last_packet =
                (space == Space::Data).then(|| self.path.space.sent.next_number() - 1);
            self.path.link.on_sent(now, last_packet, in_flight);
            self.clock.on_ack_eliciting_sent(now);
        }
    }

    pub(super) fn transmit(
        &mut self,
        route: RouteId,
        len: usize,
        segment_size: usize,
        ecn: Ecn,
    ) -> Transmit {
        self.path.bytes_sent += len as u64;
        #[cfg(feature = "extension")]
        self.report_sent(len);
        let route = self.path.get(route);
        route.bytes_sent += len as u64;
        Transmit {
            addresses: route.addresses,
            ecn,
            len,
            segment_size,
        }
    }
}
