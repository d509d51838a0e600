//! Decides which datagrams to send, and builds those that leave alone.

use std::time::Instant;

use super::Connection;
use super::close::Farewell;
use super::scheduling::Outlet;
use crate::crypto::random;
use crate::limits::{BASE_MTU, MAX_BATCH_BYTES};
use crate::path::Path;
use crate::path::RouteId;
use crate::quic::builder::{Builder, Draft};
use crate::recovery::sent::Traits;
use crate::wire::frame::Frame;
use crate::wire::header::{PacketKind, Space};
use crate::{Ecn, Side, Transmit};

mod batch;
mod packet;
mod psp;
mod run;

/// The least room for which another packet joins a datagram.
const MIN_COALESCED_PACKET: usize = 128;
/// The longest run of packet numbers between two that are left out.
const MAX_SKIP_INTERVAL: u64 = 1 << 16;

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
        let Some(keys) = &self.keys else {
            return;
        };
        let interval = self.config.key_update_interval;
        if !self.pending.key_update && !keys.is_worn(self.stats.packets_sent, interval) {
            return;
        }
        // A server that never confirms the handshake allows no update, but the limit still holds.
        if self.handshake.confirmed {
            self.seek_key_update();
        }
        let usage = (self.keys.as_ref()).map(|keys| keys.check_usage(self.stats.packets_sent));
        if let Some(Err(error)) = usage {
            self.fail(now, error);
        }
    }

    /// Updates the keys, or else asks for the acknowledgement that allows it (RFC 9001 §6.1).
    fn seek_key_update(&mut self) {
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
        } else if self.keys.as_ref().is_some_and(|keys| !keys.is_fresh()) {
            self.update_keys();
            self.pending.ping |= std::mem::take(&mut self.pending.key_update);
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
}
