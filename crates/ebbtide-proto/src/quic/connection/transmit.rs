//! Decides which datagrams to send, and seals them.

use std::time::Instant;

use super::Connection;
use super::close::Farewell;
use super::handshake::Role;
use super::scheduling::{Load, Outlet};
use crate::crypto::aead::Serial;
use crate::crypto::random;
use crate::limits::{BASE_MTU, MAX_BATCH_BYTES, MAX_BATCH_PACKETS};
use crate::path::Path;
use crate::path::RouteId;
use crate::path::ecn::EcnState;
use crate::path::standing::CAUTIOUS_PROBES;
use crate::quic::builder::{Builder, Built, Draft, Header};
use crate::recovery::sent::Traits;
use crate::wire::frame::Frame;
use crate::wire::header::{FIXED_BIT, KEY_PHASE_BIT, PacketKind, SPIN_BIT, Space, TAG_LEN};
use crate::wire::protected::{self, Mask};
use crate::{ConnectionId, Ecn, Side, Transmit, qlog};

mod psp;
mod run;

/// Padding this small costs less than ending a batch early.
const MAX_BATCH_PADDING: usize = 32;
/// The least room for which another packet joins a datagram.
const MIN_COALESCED_PACKET: usize = 128;
/// The longest run of packet numbers between two that are left out.
const MAX_SKIP_INTERVAL: u64 = 1 << 16;

/// What the packets of a batch have in common.
struct Plan {
    kind: PacketKind,
    short_bits: u8,
    destination: ConnectionId,
    number_len: usize,
}

impl Connection {
    /// Fills `buffer` with up to `max_segments` datagrams of one size, as GSO sends them. Call it
    /// until it returns `None`.
    ///
    /// The buffer must hold at least 1200 bytes, and is best 64 KiB: the path's MTU never grows
    /// beyond it.
    pub fn poll_transmit(
        &mut self,
        now: Instant,
        buffer: &mut [u8],
        max_segments: usize,
    ) -> Option<Transmit> {
        #[cfg(feature = "extension")]
        if self.extensions.is_some() {
            return self.poll_extended(now, buffer, max_segments);
        }
        self.next_transmit(now, buffer, max_segments)
    }

    pub(super) fn next_transmit(
        &mut self,
        now: Instant,
        buffer: &mut [u8],
        max_segments: usize,
    ) -> Option<Transmit> {
        let len = buffer.len().min(MAX_BATCH_BYTES);
        let buffer = Some(&mut buffer[..len]).filter(|_| len >= BASE_MTU.into())?;
        self.path.link.mtu.limit_to(len as u64);
        if self.lifecycle.is_open() {
            self.prepare_to_send(now);
        }
        if !self.lifecycle.is_open() {
            let transmit = if self.multipath.is_some() {
                self.send_farewells(now, buffer)?
            } else {
                let farewell = self.lifecycle.take_farewell()?;
                self.send_coalesced(now, buffer, Some(&farewell))?
            };
            self.qlog.iter_mut().for_each(|qlog| qlog.flush());
            return Some(transmit);
        }
        if self.is_scheduling() {
            return self.send_on_paths(&mut Outlet {
                now,
                buffer,
                max_segments,
            });
        }
        if !self.path.is_open() {
            return None;
        }
        if let Some(transmit) = self.send_path_frames(now, buffer) {
            return Some(transmit);
        }
        if !self.handshake.confirmed {
            return self
                .send_coalesced(now, buffer, None)
                .or_else(|| self.send_padding(now, buffer));
        }
        self.send_mtu_probe(now, buffer)
            .or_else(|| self.send_batch(now, buffer, max_segments))
    }

    fn prepare_to_send(&mut self, now: Instant) {
        self.close_if_delivered(now);
        self.prepare_path(now);
        let (Some(keys), true) = (&self.keys, self.handshake.confirmed) else {
            return;
        };
        let interval = self.config.key_update_interval;
        if !self.pending.key_update && !keys.is_worn(self.stats.packets_sent, interval) {
            return;
        }
        let is_acknowledged = |path: &Path| {
            path.key_marks
                .is_acknowledged(path.space.sent.largest_acked)
        };
        if !self.all_paths().any(is_acknowledged) {
            let is_asking = |path: &Path| {
                path.is_open()
                    && path.space.sent.awaits_ack()
                    && (path.works() || !self.has_alternative(path))
            };
            let asked = self.all_paths().any(is_asking);
            self.pending.ping |= !asked;
        } else if !keys.is_fresh() {
            self.update_keys();
            self.pending.ping |= std::mem::take(&mut self.pending.key_update);
        }
        if let Some(Err(error)) = self
            .keys
            .as_ref()
            .map(|keys| keys.check_usage(self.stats.packets_sent))
        {
            self.fail(now, error);
        }
    }

    /// Bounds the record of the path in hand, and leaves out a packet number now and then.
    pub(super) fn prepare_path(&mut self, now: Instant) {
        for space in Space::ALL {
            if self
                .space(space)
                .is_some_and(|space| space.sent.is_overfull())
            {
                self.detect_losses(now, space);
            }
        }
        let sent = &mut self.path.space.sent;
        if self.handshake.confirmed && sent.next_number() >= self.path.next_skip {
            sent.skip(now);
            self.path.next_skip = sent.next_number()
                + 64
                + self.rng.u64(..=sent.next_number().min(MAX_SKIP_INTERVAL));
        }
    }

    /// All paths share the keys (RFC 10069 §2.5).
    #[cold]
    pub(super) fn update_keys(&mut self) {
        if let Some(keys) = &mut self.keys {
            keys.update(self.stats.packets_sent);
        }
        for path in self.all_paths_mut() {
            path.key_marks.on_update(path.space.sent.next_number());
        }
    }

    /// The least that the amplification limit must allow before a packet is worth starting.
    pub(super) fn min_datagram(&self) -> u64 {
        if self.handshake.confirmed {
            self.min_short_datagram()
        } else {
            BASE_MTU.into()
        }
    }

    /// Sends one datagram with a packet of each level that has something to say.
    pub(super) fn send_coalesced(
        &mut self,
        now: Instant,
        buffer: &mut [u8],
        farewell: Option<&Farewell>,
    ) -> Option<Transmit> {
        let budget = self.path.route.send_budget();
        if farewell.is_none() && budget < self.min_datagram() {
            self.path.link.release_at = None;
            return None;
        }
        let datagram = &mut buffer[..budget.min(BASE_MTU.into()) as usize];
        let data_kind = if self.keys.is_some() {
            PacketKind::OneRtt
        } else {
            PacketKind::ZeroRtt
        };
        // The last packet stays open, since it takes any padding that the datagram needs.
        let mut open: Option<(usize, Draft)> = None;
        let mut min_len = 0usize;
        for kind in [PacketKind::Initial, PacketKind::Handshake, data_kind] {
            let start = open.map_or(0, |(start, draft)| start + draft.len());
            if !self.can_seal(kind) || (start > 0 && datagram.len() - start < MIN_COALESCED_PACKET)
            {
                continue;
            }
            let Some(mut builder) =
                self.start_single(kind, RouteId::Current, &mut datagram[start..])
            else {
                continue;
            };
            match farewell {
                Some(farewell) => self.fill_close(now, &mut builder, farewell),
                None => self.fill_during_handshake(now, &mut builder),
            }
            let draft = builder.compact();
            if draft.is_empty() {
                continue;
            }
            // RFC 9000 §14.1
            if kind == PacketKind::Initial && (self.side == Side::Client || draft.ack_eliciting) {
                min_len = BASE_MTU.into();
            }
            if let Some((start, previous)) = open.replace((start, draft)) {
                self.seal_single(now, &mut datagram[start..], &previous, 0, Traits::default());
            }
        }
        let (start, last) = open?;
        let len = start
            + self.seal_single(
                now,
                &mut datagram[start..],
                &last,
                min_len.saturating_sub(start),
                Traits::default(),
            );
        let sent_handshake = self
            .space(Space::Handshake)
            .is_some_and(|space| space.sent.next_number() > 0);
        if self.side == Side::Client && sent_handshake {
            // RFC 9001 §4.9.1
            self.discard_level(Space::Initial);
        }
        Some(self.transmit(RouteId::Current, len, len, Ecn::NotEct))
    }

    /// Sends an Initial packet that only raises the server's amplification limit. It asks for no
    /// acknowledgement, which would use some of that up.
    fn send_padding(&mut self, now: Instant, buffer: &mut [u8]) -> Option<Transmit> {
        if !self.owes_padding() {
            return None;
        }
        let size = usize::from(BASE_MTU);
        let plan = self.plan(PacketKind::Initial, RouteId::Current);
        let draft = self.start_packet(&plan, &mut buffer[..size])?.draft;
        self.seal_single(now, buffer, &draft, size, Traits::default());
        Some(self.transmit(RouteId::Current, size, size, Ecn::NotEct))
    }

    /// Sends PATH_CHALLENGE and PATH_RESPONSE frames, which belong to one route and do not wait
    /// for the congestion window of another (RFC 9000 §8.2).
    pub(super) fn send_path_frames(&mut self, now: Instant, buffer: &mut [u8]) -> Option<Transmit> {
        let mut routes = self.path.routes().filter(|_| self.handshake.complete);
        let (id, route) = routes.find(|(_, route)| {
            route.has_frames() && route.send_budget() >= self.min_short_datagram()
        })?;
        let size = route.send_budget().min(BASE_MTU.into()) as usize;
        drop(routes);
        let mut builder = self.start_single(PacketKind::OneRtt, id, &mut buffer[..size])?;
        let route = self.path.get(id);
        if route.challenge_due() {
            let data = random();
            builder.push(&Frame::PathChallenge(data));
            route.on_challenge_sent(now, data, size == usize::from(BASE_MTU));
        }
        while route
            .responses
            .pop_front_if(|data| builder.push(&Frame::PathResponse(*data)))
            .is_some()
        {}

        // A challenge has its own timer and a response is never resent, so no probe timeout waits.
        let mut draft = builder.draft;
        draft.ack_eliciting = false;
        let min_len = if size == usize::from(BASE_MTU) {
            size
        } else {
            0
        };
        let len = self.seal_single(
            now,
            buffer,
            &draft,
            min_len,
            Traits {
                other_route: true,
                ..Traits::default()
            },
        );
        Some(self.transmit(id, len, len, Ecn::NotEct))
    }

    /// RFC 9000 §14.4.
    pub(super) fn send_mtu_probe(&mut self, now: Instant, buffer: &mut [u8]) -> Option<Transmit> {
        let size = self.path.mtu_probe_size(now);
        let size = usize::from(size.filter(|_| !self.pending.handshake_done)?);
        let mut builder = self.start_single(
            PacketKind::OneRtt,
            RouteId::Current,
            buffer.get_mut(..size)?,
        )?;
        self.push_probe(&mut builder);
        let draft = builder.draft;
        self.path.link.mtu.on_probe_sent();
        self.seal_single(
            now,
            buffer,
            &draft,
            size,
            Traits {
                mtu_probe: true,
                ..Traits::default()
            },
        );
        Some(self.transmit(RouteId::Current, size, size, Ecn::NotEct))
    }

    /// Sends one 1-RTT packet of what `fill` adds, whatever the congestion window.
    pub(super) fn send_lone_packet(
        &mut self,
        now: Instant,
        buffer: &mut [u8],
        fill: impl FnOnce(&mut Self, &mut Builder<'_>),
    ) -> Option<Transmit> {
        let size = self.path.route.send_budget().min(BASE_MTU.into()) as usize;
        let mut builder =
            self.start_single(PacketKind::OneRtt, RouteId::Current, &mut buffer[..size])?;
        fill(self, &mut builder);
        let draft = Some(builder.draft).filter(|draft| !draft.is_empty())?;
        let len = self.seal_single(now, buffer, &draft, 0, Traits::default());
        Some(self.transmit(RouteId::Current, len, len, Ecn::NotEct))
    }

    /// Sends a batch of 1-RTT packets: the path of nearly every byte.
    pub(super) fn send_batch(
        &mut self,
        now: Instant,
        buffer: &mut [u8],
        max_segments: usize,
    ) -> Option<Transmit> {
        let cautious = self.path.pto_count >= CAUTIOUS_PROBES;
        let budget = self.path.route.send_budget().min(buffer.len() as u64);
        if budget < self.min_short_datagram() {
            self.path.link.release_at = None;
            return None;
        }
        let mut size = usize::from(self.path.packet_size()).min(budget as usize);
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
        let count = (count as usize)
            .min(max_segments)
            .clamp(1, MAX_BATCH_PACKETS);
        if self.is_psp(&self.path.route.addresses) {
            let out = (&mut buffer[..count * size], size);
            return self.send_psp_batch(now, out, allowed > 0, marks);
        }

        let plan = self.plan(PacketKind::OneRtt, RouteId::Current);
        let mut header_lens = [0u8; MAX_BATCH_PACKETS];
        let mut masks = [Mask::default(); MAX_BATCH_PACKETS];
        let (mut packets, mut len, mut in_flight) = (0, 0, 0);
        let traits = Traits {
            ecn_marked: marks > 0,
            ..Traits::default()
        };
        let is_shared = turn.is_none_or(|turn| turn.load == Load::Shared);
        let mut has_signals = is_shared && (allowed == 0 || self.has_more_than_data());
        while packets < count {
            let out = (&mut buffer[len..], size);
            if is_shared
                && !has_signals
                && let Some(run) =
                    self.send_run(now, &plan, traits, out, &mut masks[packets..count])
            {
                header_lens[packets..][..run.packets].fill(run.header_len as u8);
                packets += run.packets;
                len += run.packets * size;
                in_flight += (run.packets * size) as u64;
                continue;
            }
            let packet = &mut buffer[len..][..size];
            let Some(mut builder) = self.start_packet(&plan, packet) else {
                break;
            };
            let had_datagrams = has_signals && !self.outgoing_datagrams.is_empty();
            // An extension's frames may need all the room that the path has.
            #[cfg(feature = "extension")]
            let had_datagrams = had_datagrams && self.extensions.is_none();
            has_signals = self.fill_data(now, &mut builder, allowed > 0, has_signals);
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
            let built = draft.finish(packet, if nearly_full && !is_last { size } else { 0 });
            let packet = &mut packet[..built.len];
            in_flight += self.record(now, packet, &draft, built, traits);
            self.keys.as_ref()?.send.packet.seal(
                Serial(self.path.id, draft.number),
                packet,
                built.layout.header_len,
            );
            header_lens[packets] = built.layout.header_len as u8;
            masks[packets] = *built.layout.sample(packet);
            packets += 1;
            len += built.len;
            if built.len < size {
                break;
            }
        }
        self.keys.as_ref()?.send.header.masks(&mut masks[..packets]);
        let pn_offset = 1 + plan.destination.len();
        for at in 0..packets {
            let fields_len = usize::from(header_lens[at]) - pn_offset;
            protected::toggle_protection(
                &mut buffer[at * size..],
                pn_offset,
                fields_len,
                &masks[at],
            );
        }

        self.on_sent(now, Space::Data, in_flight);
        let ecn = if marks > 0 { Ecn::Ect0 } else { Ecn::NotEct };
        self.path.link.ecn.on_sent(marks.min(packets as u64));
        (len > 0).then(|| self.transmit(RouteId::Current, len, size.min(len), ecn))
    }

    fn can_seal(&self, kind: PacketKind) -> bool {
        match kind {
            PacketKind::Initial | PacketKind::Handshake => self.space(kind.space()).is_some(),
            PacketKind::ZeroRtt => self.side == Side::Client && self.handshake.early_keys.is_some(),
            PacketKind::OneRtt => self.keys.is_some(),
        }
    }

    fn plan(&mut self, kind: PacketKind, route: RouteId) -> Plan {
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
    fn start_packet<'a>(&self, plan: &Plan, buffer: &'a mut [u8]) -> Option<Builder<'a>> {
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
    fn start_single<'a>(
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
    fn seal_single(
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
    fn record(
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

    fn on_sent(&mut self, now: Instant, space: Space, in_flight: u64) {
        if in_flight > 0 {
            let last_packet =
                (space == Space::Data).then(|| self.path.space.sent.next_number() - 1);
            self.path.link.on_sent(now, last_packet, in_flight);
            self.clock.on_ack_eliciting_sent(now);
        }
    }

    fn transmit(&mut self, route: RouteId, len: usize, segment_size: usize, ecn: Ecn) -> Transmit {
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
