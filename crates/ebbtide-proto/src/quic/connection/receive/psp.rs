//! From PSP datagrams to authenticated packets.

use std::sync::Arc;

use super::{Batch, Connection, Packet};
use crate::error::TransportError;
use crate::path::RouteId;
use crate::psp::header::{HEADER_LEN, IV_AT};
use crate::psp::{Header, Opener, Reason, Spi};
use crate::quic::io::Storage;
use crate::quic::landing::{self, Landing, MAX_LEAD, position};
use crate::quic::psp::run::Run;
use crate::quic::run::MIN_PACKET;
use crate::stream::{Arrival, Outcome, RunData};
use crate::wire::frame::sole_stream_frame;
use crate::wire::header::{FIXED_BIT, LONG_FORM, PacketKind, TAG_LEN};
use crate::wire::protected::Truncated;
use crate::wire::psp::{Format, QUIC_AT};

/// Far beyond any honest packet number, and leaves room to count on from.
const MAX_NUMBER: u64 = 1 << 61;

/// The key of the packets that start alike.
struct Key {
    start: [u8; IV_AT],
    spi: Spi,
    opener: Arc<dyn Opener>,
}

impl Connection {
    /// Nothing but an authentic packet under one of this connection's SPIs has any effect.
    pub(super) fn on_psp_datagrams(
        &mut self,
        batch: &mut Batch,
        mut group: Storage<'_>,
        stride: usize,
    ) -> Result<(), TransportError> {
        let format = Format {
            id_len: self.handshake.local_id.len(),
            clear: self.psp().clear,
        };
        let (mut key, mut stray) = (None, None);
        while !group.is_empty() && self.lifecycle.is_open() {
            let len = stride.min(group.len());
            let packet = &mut group[..len];
            let opened = (stray.take()).unwrap_or_else(|| self.open_psp(packet, format, &mut key));
            match opened.and_then(|landing| Ok((self.check_inner(packet, format)?, landing))) {
                Ok((number, landing)) => {
                    let key = key.as_ref().expect("it opened the packet");
                    self.psp().receive.on_used(key.spi);
                    if let Landing::InPacket(misplaced) = landing {
                        self.streams.count_misplaced(misplaced);
                    }
                    if let Some(run) = self.start_psp_run(batch, packet, format, number, landing) {
                        let packets = (&mut group, stride);
                        stray = self.on_psp_run(batch, run, landing, packets, &*key.opener)?;
                        continue;
                    }
                    self.on_psp_packet(batch, packet, format, number, landing)?;
                }
                Err(reason) => self.reject_psp(reason)?,
            }
            if self.may_hold_psp_keys(len) {
                group[..len].fill(0);
            }
            group.advance(len);
        }
        Ok(())
    }

    #[inline]
    fn open_psp(
        &mut self,
        packet: &mut [u8],
        format: Format,
        key: &mut Option<Key>,
    ) -> Result<Landing, Reason> {
        let len = packet.len().checked_sub(format.len() + TAG_LEN);
        let len = len.ok_or(Reason::Truncated)?;
        let key = match key {
            Some(key) if packet.starts_with(&key.start) => &*key,
            _ => key.insert(self.psp_key(packet, format)?),
        };
        let clear = format.clear_len();
        if format.clear && !self.config.always_in_place {
            let (id, offset) = format.place(&packet[HEADER_LEN..]);
            let (value, bits) = (offset as u32, u32::BITS);
            if let Some(vacancy) = self.streams.vacancy(id, Truncated { value, bits }, len) {
                if !key.opener.open_into(packet, clear, vacancy.bytes) {
                    return Err(Reason::Forged);
                }
                let (payload, keep_fields) = (&mut packet[clear..][..len], self.qlog.is_some());
                return Ok(landing::sort_out(&vacancy, id, true, keep_fields, payload));
            }
        }
        let authentic = key.opener.open(packet, clear);
        authentic
            .then_some(Landing::InPacket(0))
            .ok_or(Reason::Forged)
    }

    /// The version and the crypt offset are as agreed, or the packet is not even tried.
    fn psp_key(&mut self, packet: &[u8], format: Format) -> Result<Key, Reason> {
        let (psp, header) = (self.psp(), Header::read(packet)?);
        let (version, spi) = (header.version, header.spi);
        if Some(version) != psp.config.version {
            return Err(Reason::WrongVersion(version.number()));
        }
        let expected = Header {
            iv: header.iv,
            sample: header.sample,
            ..format.header(version, spi)
        };
        if header != expected {
            return Err(Reason::Malformed);
        }
        // The key is fetched first, so that no rotation can come between it and the check.
        let opener = psp.device.opener(version, spi);
        let is_usable = psp.receive.owns(spi, psp.device.generation()) && psp.send.is_ready();
        Ok(Key {
            start: *packet.first_chunk().expect("it has a header"),
            spi,
            opener: opener.filter(|_| is_usable).ok_or(Reason::UnknownSpi)?,
        })
    }

    /// The number of an authentic packet, if it is new and for this connection.
    #[inline]
    fn check_inner(&self, packet: &[u8], format: Format) -> Result<u64, Reason> {
        let inner = format.read(&packet[HEADER_LEN..]);
        let received = &self.path.space.received;
        if !inner.fills(packet.len())
            || inner.start[0] & LONG_FORM != 0
            || inner.number > MAX_NUMBER
        {
            Err(Reason::Malformed)
        } else if inner.number < received.expected() && received.is_duplicate(inner.number) {
            Err(Reason::Replayed)
        } else if !self.path.local_ids.contains(&inner.start[1..]) {
            Err(Reason::WrongConnection)
        } else {
            Ok(inner.number)
        }
    }

    #[cold]
    fn reject_psp(&mut self, reason: Reason) -> Result<(), TransportError> {
        tracing::trace!(%reason, "PSP packet dropped");
        self.stats.packets_dropped += 1;
        self.psp().counters.count(reason);
        let keys = self.keys.as_mut().filter(|_| reason == Reason::Forged);
        keys.map_or(Ok(()), |keys| keys.on_forgery())
    }

    fn on_psp_packet(
        &mut self,
        batch: &mut Batch,
        packet: &[u8],
        format: Format,
        number: u64,
        landing: Landing,
    ) -> Result<(), TransportError> {
        self.psp().counters.on_opened(1, packet.len());
        let packet = Packet {
            kind: PacketKind::OneRtt,
            version: self.version,
            number,
            header: &packet[QUIC_AT..format.len()],
            payload: &packet[format.len()..packet.len() - TAG_LEN],
            landed: match landing {
                Landing::Landed(landed) => Some(landed),
                Landing::InPacket(_) => None,
            },
        };
        self.on_packet(batch, &packet)
    }

    /// Starts a run at a packet that calls for no more than storing its data and acknowledging it.
    #[inline]
    fn start_psp_run(
        &self,
        batch: &Batch,
        packet: &[u8],
        format: Format,
        number: u64,
        landing: Landing,
    ) -> Option<Run> {
        let ordinary = packet.len() >= MIN_PACKET
            && packet[QUIC_AT] == FIXED_BIT
            && number >= self.path.space.received.expected()
            && batch.route == Some(RouteId::Current)
            && self.qlog.is_none()
            && !self.config.always_in_place;
        let reversed = self.version.is_reversed();
        let (chunk, lead) = match landing {
            _ if !ordinary => return None,
            Landing::Landed(landed)
                if landed.alone && matches!(landed.arrival, Arrival::InPlace) =>
            {
                (landed.chunk, landed.at)
            }
            Landing::Landed(_) => return None,
            Landing::InPacket(_) => {
                let payload = &packet[format.len()..packet.len() - TAG_LEN];
                let (chunk, data) = sole_stream_frame(payload, reversed)?;
                (chunk, position(payload, data))
            }
        };
        (lead <= MAX_LEAD).then_some(Run {
            chunk,
            numbers: number..number + 1,
            lead,
            format,
            reversed,
        })
    }

    /// Follows `run` through `group`, and takes its packets off the front. Returns the outcome for
    /// the next packet, if that has been decrypted too.
    fn on_psp_run(
        &mut self,
        batch: &Batch,
        mut run: Run,
        landing: Landing,
        (group, stride): (&mut Storage<'_>, usize),
        key: &dyn Opener,
    ) -> Result<Option<Result<Landing, Reason>>, TransportError> {
        let frame_len = run.chunk.len;
        let start = run.format.len() + run.lead;
        let data = start..start + frame_len as usize;
        let (mut in_place, mut stray) = (matches!(landing, Landing::Landed(_)), None);
        if group.len() > stride {
            let (first, rest) = group.split_at_mut(stride);
            let room = self.streams.room(run.chunk.id, run.chunk.offset);
            // Only its own decryption could tell where the first belongs. The others land after it.
            let is_moved = !in_place && room.len() >= data.len() + rest.len().min(stride);
            if is_moved {
                room[..data.len()].copy_from_slice(&first[data.clone()]);
            }
            in_place |= is_moved;
            if in_place {
                stray = run.follow(key, room, first, rest.chunks_mut(stride));
            }
            self.streams
                .count_misplaced(if is_moved { frame_len.into() } else { 0 });
        }

        let mut packets = group.split_to(group.len().min(run.packets() * stride));
        self.psp().counters.on_opened(run.packets(), packets.len());
        self.on_newest(&packets[QUIC_AT..]);
        let data = match &mut packets {
            _ if in_place => RunData::InPlace,
            Storage::Borrowed(bytes) => RunData::Borrowed(&bytes[data]),
            Storage::Owned(bytes) => RunData::Owned(bytes.split_to(data.end).split_off(data.start)),
        };
        if self.streams.on_run(run.chunk, frame_len, data)? == Outcome::Taken {
            self.stats.packets_received += run.packets() as u64;
            let received = &mut self.path.space.received;
            received.insert_run(batch.now, run.numbers, true, batch.ecn);
        }
        Ok(stray)
    }
}
