//! From datagrams to authenticated packets.

use std::time::Instant;

use super::Connection;
use crate::crypto::aead::Serial;
use crate::crypto::key_update::Generation;
use crate::error::{Code, TransportError};
use crate::limits::MAX_BATCH_PACKETS;
use crate::path::RouteId;
use crate::path::standing::Phase;
use crate::quic::io::Storage;
use crate::quic::landing::{self, Forged, Hint, Landed, Landing, Sealed};
use crate::wire::header::{FIXED_BIT, KEY_PHASE_BIT, LONG_FORM, PacketKind, SPIN_BIT, TAG_LEN};
use crate::wire::protected::{self, Mask};
use crate::{Addresses, ConnectionError, Datagrams, Ecn, PathId, Side, Version, qlog};

mod coalesced;
mod psp;
mod run;

/// What the datagrams of one batch share.
pub(super) struct Batch {
    pub(super) now: Instant,
    pub(super) addresses: Addresses,
    pub(super) ecn: Ecn,
    /// `None` until a packet from new addresses has been authenticated.
    pub(super) route: Option<RouteId>,
    pub(super) bytes: u64,
}

/// A 1-RTT packet that has been through the cipher.
struct Opened {
    generation: Generation,
    number: u64,
    header_len: usize,
    landing: Result<Landing, Forged>,
}

/// An authenticated packet.
pub(super) struct Packet<'a> {
    pub(super) kind: PacketKind,
    pub(super) version: Version,
    pub(super) number: u64,
    pub(super) header: &'a [u8],
    pub(super) payload: &'a [u8],
    pub(super) landed: Option<Landed>,
}

impl Connection {
    /// Takes datagrams that the endpoint routed to this connection.
    pub fn receive(&mut self, now: Instant, datagrams: Datagrams<'_>) {
        if self.multipath.is_none() {
            self.receive_on_path(now, datagrams);
        } else {
            let path = self.path_of(&datagrams);
            self.with_path(path, |this| this.receive_on_path(now, datagrams));
            self.check_quiet_paths(now);
        }
        #[cfg(feature = "extension")]
        if self.extensions.is_some() {
            self.report_received();
            self.run_deferred();
        }
        self.settle_paths(now);
    }

    /// The endpoint routes runs that share a connection ID, and so a path. Only a stateless reset
    /// has none of ours.
    fn path_of(&self, datagrams: &Datagrams<'_>) -> PathId {
        let id = datagrams.first().get(1..self.short_pn_offset());
        let by_id = id.and_then(|id| self.all_paths().find(|path| path.local_ids.contains(id)));
        let by_route = || {
            self.all_paths()
                .find(|path| path.find(&datagrams.addresses).is_some())
        };
        by_id.or_else(by_route).map_or(self.path.id, |path| path.id)
    }

    fn receive_on_path(&mut self, now: Instant, datagrams: Datagrams<'_>) {
        let Datagrams {
            addresses,
            ecn,
            mut data,
            stride,
        } = datagrams;
        let mut batch = Batch {
            now,
            addresses,
            ecn,
            route: self.path.find(&addresses),
            bytes: data.len() as u64,
        };
        match batch.route {
            Some(route) => self.path.get(route).bytes_received += batch.bytes,
            // Only a client changes address, and not during the handshake (RFC 9000 §9).
            None if self.side == Side::Client || !self.handshake.confirmed => return,
            None => {}
        }
        self.path.bytes_received += batch.bytes;
        #[cfg(feature = "extension")]
        self.begin_batch(now, batch.bytes);
        if !self.lifecycle.is_open() {
            return self.on_packet_after_close();
        }

        let received_before = self.stats.packets_received;
        while !data.is_empty() {
            let group = data.split_to(data.len().min(stride * MAX_BATCH_PACKETS));
            if let Err(error) = self.on_datagrams(&mut batch, group, stride) {
                return self.fail(now, error);
            }
        }
        if self.stats.packets_received > received_before && self.lifecycle.is_open() {
            if batch.route == Some(RouteId::Current) {
                self.path.route.reached_at = addresses.local.ip();
            }
            self.after_packets(now);
        }
    }

    fn after_packets(&mut self, now: Instant) {
        self.clock.on_received(now);
        self.path.standing.checked_at = now;
        self.last_send_error = None;
        if self.streams.holds_blocks() {
            self.clock.schedule_trim(now);
        }
        if let Some(local) = self.pending.rebind.take_if(|_| self.handshake.confirmed) {
            self.rebind(now, local);
        }
        if !self.path.alternates.is_empty() {
            self.move_if_validated(now);
        }
    }

    /// Computes the masks of all short headers at once, then handles the datagrams in order.
    fn on_datagrams(
        &mut self,
        batch: &mut Batch,
        mut group: Storage<'_>,
        stride: usize,
    ) -> Result<(), TransportError> {
        if self.is_psp(&batch.addresses) {
            return self.on_psp_datagrams(batch, group, stride);
        }
        let (pn_offset, extended) = (self.short_pn_offset(), self.version.is_reversed());
        let mut masks = [Mask::default(); MAX_BATCH_PACKETS];
        let mut masked = 0;
        if let Some(keys) = self.keys.as_ref().filter(|_| self.handshake.complete) {
            let samples = group
                .chunks(stride)
                .map_while(|datagram| protected::sample(datagram, pn_offset, extended));
            masked = masks
                .iter_mut()
                .zip(samples)
                .map(|(mask, sample)| *mask = *sample)
                .count();
            keys.receive.header.masks(&mut masks[..masked]);
        }
        if self.has_psp() {
            // Packets that are to be wiped go the way of coalesced ones.
            let is_plain = |datagram: &&[u8]| !self.may_hold_psp_keys(datagram.len());
            masked = masked.min(group.chunks(stride).take_while(is_plain).count());
        }
        let mut masks = &masks[..masked];
        while !group.is_empty() && self.lifecycle.is_open() {
            let count = if !masks.is_empty() && group[0] & LONG_FORM == 0 {
                self.on_short_packets(batch, &mut group, stride, masks)?
            } else {
                self.on_coalesced(batch, &mut group.split_to(stride.min(group.len())))?;
                1
            };
            masks = masks.get(count..).unwrap_or_default();
        }
        Ok(())
    }

    /// Takes a packet off the front of `group`, or a run of them. Returns how many.
    #[inline]
    fn on_short_packets(
        &mut self,
        batch: &mut Batch,
        group: &mut Storage<'_>,
        stride: usize,
        masks: &[Mask],
    ) -> Result<usize, TransportError> {
        let len = stride.min(group.len());
        let first = self.open_short_packet(&mut group[..len], &masks[0]);
        let (count, last) = match self.start_run(batch, &group[..len], &first) {
            Some(run) => self.on_run(batch, run, &first, (group, stride), &masks[1..])?,
            None => (0, Some(first)),
        };
        let Some(last) = last else {
            return Ok(count);
        };
        let len = stride.min(group.len());
        self.on_short_packet(batch, &group[..len], last)?;
        group.advance(len);
        Ok(count + 1)
    }

    #[inline]
    fn decrypts_in_place(&self) -> bool {
        #[cfg(feature = "extension")]
        if self.shows_received_payloads() {
            return true;
        }
        self.config.always_in_place
    }

    #[inline]
    fn short_pn_offset(&self) -> usize {
        1 + self.handshake.local_id.len()
    }

    /// There are 1-RTT keys, and `packet` is long enough to have a sample, whose mask is `mask`.
    #[inline]
    fn open_short_packet(&mut self, packet: &mut [u8], mask: &Mask) -> Opened {
        let (pn_offset, reversed) = (self.short_pn_offset(), self.version.is_reversed());
        let keys = self.keys.as_ref().expect("they gave the mask");
        let fields = protected::unprotect(packet, pn_offset, mask, reversed);
        let number = fields.number.expand(self.path.space.received.expected());
        let (generation, key) = keys.select(
            &self.path.key_marks,
            fields.first & KEY_PHASE_BIT != 0,
            number,
        );
        let (header, body) = packet.split_at_mut(fields.header_len);
        let hint = match reversed {
            _ if self.decrypts_in_place() => Hint::None,
            true => Hint::Header(fields.stream, fields.offset),
            false => self.predictor.hint(body.len()),
        };
        let sealed = Sealed {
            number: Serial(self.path.id, number),
            header,
            body,
        };
        Opened {
            generation,
            number,
            header_len: fields.header_len,
            landing: landing::open(key, sealed, hint, &mut self.streams, self.qlog.is_some()),
        }
    }

    #[inline]
    fn on_short_packet(
        &mut self,
        batch: &mut Batch,
        packet: &[u8],
        opened: Opened,
    ) -> Result<(), TransportError> {
        let landed = match opened.landing {
            Ok(Landing::Landed(landed)) => Some(landed),
            Ok(Landing::InPacket(misplaced)) => {
                self.streams.count_misplaced(misplaced);
                None
            }
            Err(Forged) => {
                self.stats.packets_dropped += 1;
                self.keys
                    .iter_mut()
                    .try_for_each(|keys| keys.on_forgery())?;
                // A failed open leaves the last 16 bytes as they came.
                self.on_stateless_reset(batch.now, packet);
                return Ok(());
            }
        };
        self.on_key_used(batch.now, opened.generation, opened.number)?;
        let (header, body) = packet.split_at(opened.header_len);
        self.on_packet(
            batch,
            &Packet {
                kind: PacketKind::OneRtt,
                version: self.version,
                number: opened.number,
                header,
                payload: &body[..body.len() - TAG_LEN],
                landed,
            },
        )
    }

    #[inline]
    fn on_key_used(
        &mut self,
        now: Instant,
        generation: Generation,
        number: u64,
    ) -> Result<(), TransportError> {
        if generation == Generation::Next {
            self.update_keys();
        }
        if let Some(keys) = &mut self.keys
            && keys.on_opened(&mut self.path.key_marks, generation, number)?
        {
            self.schedule_key_discard(now);
        }
        Ok(())
    }

    /// Notes the short header of the newest packet on the current route.
    #[inline]
    fn on_newest(&mut self, header: &[u8]) {
        // RFC 9000 §17.4: the server echoes the bit and the client inverts it.
        self.path.spin = (header[0] & SPIN_BIT != 0) == (self.side == Side::Server);
        self.path.note_local_id(&header[1..self.short_pn_offset()]);
    }

    /// RFC 9000 §10.3.1. Returns whether the datagram was one.
    fn on_stateless_reset(&mut self, now: Instant, datagram: &[u8]) -> bool {
        let is_reset = self
            .all_paths()
            .any(|path| path.remote_ids.is_stateless_reset(datagram));
        if is_reset {
            self.drain(now, ConnectionError::Reset);
        }
        is_reset
    }

    #[inline]
    fn on_packet(&mut self, batch: &mut Batch, packet: &Packet<'_>) -> Result<(), TransportError> {
        let Packet {
            kind,
            version,
            number,
            header,
            payload,
            ..
        } = *packet;
        let Some(space) = self.space(kind.space()) else {
            return Ok(());
        };
        let is_newest = number >= space.received.expected();
        let is_duplicate = !is_newest && space.received.is_duplicate(number);
        #[cfg(feature = "extension")]
        let is_duplicate = is_duplicate || self.was_recovered(kind, number);
        if is_duplicate || (header[0] & FIXED_BIT == 0 && !self.config.grease) {
            self.stats.packets_dropped += 1;
            return Ok(());
        }
        if header[0] & kind.reserved_bits() != 0 {
            return Err(Code::PROTOCOL_VIOLATION.because("reserved header bits are set"));
        }
        let route = match batch.route {
            Some(route) => route,
            None if kind == PacketKind::OneRtt && self.path.is_routed() => {
                self.on_new_addresses(batch, &header[1..self.short_pn_offset()])
            }
            None if self.path.standing.phase == Phase::Unused => {
                // RFC 10069 §3.1: any packet under an unused path ID opens that path.
                self.request_path(batch.now, batch.addresses);
                self.path.route.bytes_received = batch.bytes;
                *batch.route.insert(RouteId::Current)
            }
            None => return Ok(()),
        };
        if let Some(qlog) = &mut self.qlog {
            let len = header.len() + payload.len() + TAG_LEN;
            qlog.packet_received(
                batch.now,
                &qlog::Packet {
                    kind,
                    version,
                    number,
                    len,
                    payload,
                },
            );
        }

        let Some(contents) = self.on_frames(batch.now, route, packet)? else {
            return Ok(());
        };
        self.stats.packets_received += 1;
        if let Some(space) = self.space_mut(kind.space()) {
            space
                .received
                .insert(batch.now, number, contents.ack_eliciting, batch.ecn);
        }
        if kind == PacketKind::OneRtt && is_newest {
            match route {
                _ if !self.path.is_live() => {}
                RouteId::Current => self.on_newest(header),
                RouteId::Alternate(at) if contents.non_probing => self.on_peer_moved(batch, at),
                RouteId::Alternate(_) => {}
            }
        }
        #[cfg(feature = "extension")]
        self.after_packet(packet, contents.ack_eliciting);
        Ok(())
    }
}
