//! Takes a datagram packet by packet, as the handshake needs: long headers, and packets that come
//! before their keys.

use super::{Batch, Connection, Packet};
use crate::crypto::keys::{Keys, share_initial_keys};
use crate::error::TransportError;
use crate::limits::{BASE_MTU, EARLY_PACKET_BYTES, EARLY_PACKETS};
use crate::quic::connection::handshake::{EarlyPacket, Role};
use crate::wire::header::{
    Invariants, LONG_FORM, LongHeader, LongPacket, PacketKind, Space, TAG_LEN,
};
use crate::wire::protected;
use crate::{PathId, Side};

impl Connection {
    /// Handles a datagram packet by packet (RFC 9000 §12.2), then any that awaited the keys it brought.
    pub(super) fn on_coalesced(
        &mut self,
        batch: &mut Batch,
        datagram: &mut [u8],
    ) -> Result<(), TransportError> {
        if self.on_stateless_reset(batch.now, datagram) {
            return Ok(());
        }
        let full_size = datagram.len() >= BASE_MTU.into();
        let mut rest = datagram;
        while !rest.is_empty() && self.lifecycle.is_open() {
            let len = self.on_next_packet(batch, rest, full_size)?;
            rest = &mut rest[len..];
        }
        while std::mem::take(&mut self.handshake.has_new_keys) {
            for EarlyPacket {
                addresses,
                ecn,
                mut data,
            } in std::mem::take(&mut self.handshake.early_packets)
            {
                if self.lifecycle.is_open() && batch.addresses == addresses {
                    self.on_next_packet(&mut Batch { ecn, ..*batch }, &mut data, true)?;
                }
            }
        }
        Ok(())
    }

    /// Handles the packet that starts `rest`, and returns how much of `rest` that used up.
    fn on_next_packet(
        &mut self,
        batch: &mut Batch,
        rest: &mut [u8],
        full_size: bool,
    ) -> Result<usize, TransportError> {
        if rest[0] & LONG_FORM == 0 {
            let (pn_offset, extended) = (self.short_pn_offset(), self.version.is_reversed());
            // Some peers fill a datagram with zeros after its last packet.
            let ours = rest
                .get(1..pn_offset)
                .is_some_and(|id| self.path.local_ids.contains(id));
            match self.keys.as_ref().filter(|_| self.handshake.complete) {
                _ if !ours => {}
                None => self.hold_early_packet(batch, rest),
                Some(keys) => {
                    if let Some(sample) = protected::sample(rest, pn_offset, extended) {
                        let mask = keys.receive.header.mask(sample);
                        let opened = self.open_short_packet(rest, &mask);
                        self.on_short_packet(batch, rest, opened)?;
                        if self.may_hold_psp_keys(rest.len()) {
                            zeroize::Zeroize::zeroize(rest);
                        }
                    }
                }
            }
            return Ok(rest.len());
        }
        let for_us = |invariants: Invariants<'_>| {
            let is_first =
                self.side == Side::Server && *invariants.destination == *self.handshake.keyed_by;
            self.path.id == PathId::INITIAL
                && (is_first || self.path.local_ids.contains(invariants.destination))
        };
        match LongPacket::read(rest).filter(|_| Invariants::read(rest).is_some_and(for_us)) {
            Some(LongPacket::Protected { header, token }) => {
                let allowed = match (header.kind, self.side) {
                    // RFC 9000 §14.1, §17.2.2
                    (PacketKind::Initial, Side::Server) => full_size,
                    (PacketKind::Initial, Side::Client) => token.is_empty(),
                    (PacketKind::ZeroRtt, side) => side == Side::Server,
                    _ => true,
                };
                if allowed
                    && self
                        .handshake
                        .remote_id
                        .is_none_or(|id| id == header.source)
                {
                    self.on_long_packet(batch, &mut rest[..header.len], &header)?;
                }
                return Ok(header.len);
            }
            Some(LongPacket::Retry {
                version,
                source,
                token,
            }) => self.on_retry(batch.now, rest, version, source, token),
            Some(LongPacket::VersionNegotiation(packet)) => {
                self.on_version_negotiation(batch.now, &packet)
            }
            Some(LongPacket::UnknownVersion) | None => {}
        }
        Ok(rest.len())
    }

    fn hold_early_packet(&mut self, batch: &Batch, packet: &[u8]) {
        let held = &mut self.handshake.early_packets;
        let bytes = held.iter().map(|early| early.data.len()).sum::<usize>();
        if held.len() < EARLY_PACKETS && bytes + packet.len() <= EARLY_PACKET_BYTES {
            held.push(EarlyPacket {
                addresses: batch.addresses,
                ecn: batch.ecn,
                data: packet.to_vec(),
            });
        }
    }

    fn on_long_packet(
        &mut self,
        batch: &mut Batch,
        packet: &mut [u8],
        header: &LongHeader,
    ) -> Result<(), TransportError> {
        let LongHeader { kind, version, .. } = *header;
        let handshake = &self.handshake;
        let level = handshake
            .levels
            .get(kind.space() as usize)
            .and_then(Option::as_ref);
        let other_version_keys;
        let keys = match (kind, level) {
            (PacketKind::Initial, Some(level)) if version != self.version => {
                // RFC 9369 §4.1: the server's switch, or the client's packets from before it.
                let expected = match &handshake.role {
                    Role::Client(client) => client.offered.contains(&version),
                    Role::Server { .. } => version == handshake.original_version,
                };
                if !expected || share_initial_keys(version, self.version) {
                    expected.then_some(&level.receive)
                } else {
                    other_version_keys = Keys::initial(version, &handshake.keyed_by, !self.side);
                    Some(&other_version_keys)
                }
            }
            (PacketKind::ZeroRtt | PacketKind::Handshake, _)
                if handshake.read_space == Space::Initial =>
            {
                self.hold_early_packet(batch, packet);
                return Ok(());
            }
            _ if version != self.version => None,
            (PacketKind::ZeroRtt, _) => handshake.early_keys.as_ref(),
            _ => level.map(|level| &level.receive),
        };
        let expected = self
            .space(kind.space())
            .map_or(0, |space| space.received.expected());
        let opened = keys.and_then(|keys| {
            keys.open(
                packet,
                header.pn_offset,
                kind.is_extended(version),
                expected,
            )
        });
        let Some((fields, number)) = opened else {
            self.stats.packets_dropped += 1;
            return Ok(());
        };

        if self.side == Side::Client && version != self.version {
            self.switch_version(version);
        }
        if self.handshake.remote_id.replace(header.source).is_none() {
            self.path.set_first_remote_id(header.source);
        }
        if self.side == Side::Server && kind == PacketKind::Handshake {
            // RFC 9000 §8.1, RFC 9001 §4.9.1
            self.path.route.validated = true;
            self.discard_level(Space::Initial);
        }
        let (header, body) = packet.split_at(fields.header_len);
        let payload = &body[..body.len() - TAG_LEN];
        self.on_packet(
            batch,
            &Packet {
                kind,
                version,
                number,
                header,
                payload,
                landed: None,
            },
        )
    }
}
