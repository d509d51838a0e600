//! Builds 1-RTT packets inside PSP, whose tag stands where QUIC's would.
//!
//! PSP's headers count as the packet's own, so every size is a whole datagram's, as on other routes.

use std::ops::Range;
use std::time::Instant;

use super::Connection;
use super::batch::Envelope;
use crate::path::RouteId;
use crate::quic::builder::{Builder, Draft};
use crate::quic::landing::position;
use crate::quic::psp::run;
use crate::quic::run::MIN_PACKET;
use crate::recovery::sent::Traits;
use crate::stream::StreamId;
use crate::wire::frame::{Frame, Frames};
use crate::wire::header::TAG_LEN;
use crate::wire::psp::Format;

impl Envelope for Format {
    #[inline(always)]
    fn seal_run(
        &mut self,
        connection: &mut Connection,
        (now, traits): (Instant, Traits),
        (out, size): (&mut [u8], usize),
        places: Range<usize>,
    ) -> usize {
        connection.send_psp_run(now, traits, (&mut out[..places.len() * size], size))
    }

    #[inline(always)]
    fn start<'a>(&self, connection: &Connection, packet: &'a mut [u8]) -> Option<Builder<'a>> {
        connection.start_in_psp(*self, packet)
    }

    #[inline(always)]
    fn seal(
        &mut self,
        connection: &mut Connection,
        (now, traits): (Instant, Traits),
        (packet, min_len): (&mut [u8], usize),
        draft: &Draft,
        _: usize,
    ) -> Option<(usize, u64)> {
        Some(connection.seal_in_psp(now, packet, draft, min_len, traits))
    }
}

impl Connection {
    /// Seals as many packets of `size` as the next stream fills from one slice. Returns how many.
    fn send_psp_run(
        &mut self,
        now: Instant,
        traits: Traits,
        (out, size): (&mut [u8], usize),
    ) -> usize {
        let may_run = size >= MIN_PACKET && self.qlog.is_none();
        let Some(psp) = self.psp.as_mut().filter(|_| may_run) else {
            return 0;
        };
        let (template, sealer, _) = psp.send.selected();
        let (sent, mut written) = (&mut self.path.space.sent, None);
        let (key, number) = ((template, sealer), sent.next_number());
        self.streams.write_run(size, |source| {
            let (packets, first) = *written.insert(match self.version.is_reversed() {
                true => run::write::<true>(key, number, source, (out, size)),
                false => run::write::<false>(key, number, source, (out, size)),
            });
            packets * first.len as usize
        });
        let Some((packets @ 1.., first)) = written else {
            return 0;
        };
        sent.record_run(now, size as u16, traits, first, packets);
        self.stats.packets_sent += packets as u64;
        self.on_psp_sealed(packets, packets * size);
        packets
    }

    /// Settles the key and the headers of the packets that are started next.
    pub(super) fn select_psp_key(&mut self, route: RouteId) -> Option<Format> {
        let (psp, interval) = (self.psp.as_mut()?, self.config.key_update_interval);
        psp.send.select(self.path.get(route), psp.clear, interval)
    }

    pub(super) fn start_in_psp<'a>(
        &self,
        format: Format,
        buffer: &'a mut [u8],
    ) -> Option<Builder<'a>> {
        let number = self.path.space.sent.next_number();
        Builder::in_psp(buffer, format.len(), number, self.version.is_reversed())
    }

    /// Finishes, records and seals a packet. Returns its length, and the bytes that it puts in flight.
    pub(super) fn seal_in_psp(
        &mut self,
        now: Instant,
        buffer: &mut [u8],
        draft: &Draft,
        min_len: usize,
        traits: Traits,
    ) -> (usize, u64) {
        let built = draft.finish(buffer, min_len);
        let packet = &mut buffer[..built.len];
        let in_flight = self.record(now, packet, draft, built, traits);
        let (template, sealer, _) = self.psp().send.selected();
        let format = template.format;
        let payload = &packet[format.len()..built.len - TAG_LEN];
        let place = format.clear.then(|| leading_data(payload)).flatten();
        template.write(packet, draft.number, place);
        sealer.seal(packet, format.clear_len());
        self.on_psp_sealed(1, built.len);
        (built.len, in_flight)
    }

    fn on_psp_sealed(&mut self, packets: usize, len: usize) {
        let psp = self.psp();
        *psp.send.selected().2 += packets as u64;
        psp.counters.on_sealed(packets, len);
        if let Some(keys) = &mut self.keys {
            keys.on_spared(packets as u64);
        }
    }
}

/// The stream and offset of the data that starts a reversed payload.
fn leading_data(payload: &[u8]) -> Option<(StreamId, u64)> {
    match Frames::new(payload, true).last()? {
        Ok(Frame::Stream(chunk, data)) if position(payload, data) == 0 => {
            Some((chunk.id, chunk.offset))
        }
        _ => None,
    }
}
