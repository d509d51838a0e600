//! Receives a run of packets, and records it at once.

use super::{Batch, Connection, Opened};
use crate::crypto::key_update::Generation;
use crate::error::TransportError;
use crate::path::RouteId;
use crate::quic::io::Storage;
use crate::quic::landing::{Landing, MAX_LEAD, position};
use crate::quic::run::MIN_PACKET;
use crate::quic::run::incoming::{Run, Stray};
use crate::stream::{Arrival, Outcome, RunData};
use crate::wire::frame::sole_stream_frame;
use crate::wire::header::{FIXED_BIT, KEY_PHASE_BIT, PacketKind, TAG_LEN};
use crate::wire::protected::Mask;

impl Connection {
    /// Starts a run at an authenticated packet, if nothing about it calls for more than storing
    /// its data and acknowledging it.
    #[inline]
    pub(super) fn start_run(&self, batch: &Batch, packet: &[u8], opened: &Opened) -> Option<Run> {
        let checked = match self.config.grease {
            true => PacketKind::OneRtt.reserved_bits(),
            false => PacketKind::OneRtt.reserved_bits() | FIXED_BIT,
        };
        let ordinary = packet.len() >= MIN_PACKET
            && packet[0] & checked == FIXED_BIT & checked
            && opened.generation == Generation::Current
            && opened.number >= self.path.space.received.expected()
            && batch.route == Some(RouteId::Current)
            && self.path.is_live()
            && self.qlog.is_none()
            && !self.decrypts_in_place();
        let (chunk, lead) = match opened.landing.as_ref().ok().filter(|_| ordinary)? {
            Landing::Landed(landed)
                if landed.alone && matches!(landed.arrival, Arrival::InPlace) =>
            {
                (landed.chunk, landed.at)
            }
            Landing::InPacket(0) => {
                let payload = &packet[opened.header_len..packet.len() - TAG_LEN];
                let (chunk, data) = sole_stream_frame(payload, self.version.is_reversed())?;
                (chunk, position(payload, data))
            }
            _ => return None,
        };
        (lead <= MAX_LEAD).then_some(Run {
            chunk,
            numbers: opened.number..opened.number + 1,
            lead,
            first_byte: packet[0],
            shared_bits: checked | KEY_PHASE_BIT,
            pn_offset: self.short_pn_offset(),
            path: self.path.id,
        })
    }

    /// Follows `run` through `group`, whose first packet is `opened`, and takes its packets off
    /// the front. `masks` are those of the later packets.
    pub(super) fn on_run(
        &mut self,
        batch: &Batch,
        mut run: Run,
        opened: &Opened,
        (group, stride): (&mut Storage<'_>, usize),
        masks: &[Mask],
    ) -> Result<(usize, Option<Opened>), TransportError> {
        let (reversed, frame_len) = (self.version.is_reversed(), run.chunk.len);
        let is_landed = matches!(opened.landing, Ok(Landing::Landed(_)));
        let start = opened.header_len + run.lead;
        let key = &self
            .keys
            .as_ref()
            .expect("it opened a packet")
            .receive
            .packet;
        let stray = match (key.sliding(), key.out_of_place().filter(|_| is_landed)) {
            _ if group.len() <= stride => None,
            (Some(key), _) if reversed => run.slide::<true>(&key, group, start, stride, masks),
            (Some(key), _) => run.slide::<false>(&key, group, start, stride, masks),
            (_, Some(key)) => {
                let room = self.streams.room(run.chunk.id, run.chunk.offset);
                let packets = group[stride..].chunks_mut(stride);
                match reversed {
                    true => run.land::<true>(&key, room, packets, masks),
                    false => run.land::<false>(&key, room, packets, masks),
                }
            }
            (None, None) => None,
        };

        self.on_key_used(batch.now, Generation::Current, run.numbers.start)?;
        self.on_key_used(batch.now, Generation::Current, run.numbers.end - 1)?;
        if !reversed {
            self.predictor.observe_run(&run);
        }
        let mut packets = group.split_to(group.len().min(run.packets() * stride));
        self.on_newest(&packets[..opened.header_len]);
        let data = start..start + run.chunk.len as usize;
        let data = match (&stray, &mut packets) {
            (
                Some(Stray {
                    landing: Ok(Landing::Landed(_)),
                    ..
                }),
                _,
            ) => RunData::BeforeMore,
            _ if is_landed => RunData::InPlace,
            (_, Storage::Borrowed(bytes)) => RunData::Borrowed(&bytes[data]),
            (_, Storage::Owned(bytes)) => {
                RunData::Owned(bytes.split_to(data.end).split_off(data.start))
            }
        };
        if self.streams.on_run(run.chunk, frame_len, data)? == Outcome::Taken {
            self.stats.packets_received += run.packets() as u64;
            let received = &mut self.path.space.received;
            received.insert_run(batch.now, run.numbers.clone(), true, batch.ecn);
        }
        let stray = stray.map(
            |Stray {
                 header_len,
                 landing,
             }| Opened {
                generation: Generation::Current,
                number: run.numbers.end,
                header_len,
                landing,
            },
        );
        Ok((run.packets(), stray))
    }
}
