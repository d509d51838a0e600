//! What a carrier needs in order to spread streams over several paths.

use super::send::{Fin, unless_reset};
use super::window::ROUND_TRIPS;
use super::{DataSink, Offer, Streams};
use crate::wire::frame::Chunk;

/// The streams that are looked at to estimate how much waits.
const SAMPLE: usize = 32;
/// The same for lost ranges.
const LOST_SAMPLE: usize = 1024;

impl Streams {
    /// Widens the receive windows: the others go on delivering, and doubling their pace in slow
    /// start, while one path repairs a loss from behind a full queue.
    pub(crate) fn expect_several_paths(&mut self) {
        self.receiver.window.round_trips = 3 * ROUND_TRIPS;
    }

    /// About how many bytes [`write_data`](Self::write_data) has ready.
    pub(crate) fn waiting(&self) -> u64 {
        let sender = &self.sender;
        let stream = |id| sender.streams.get(&id);
        let sample = sender.fresh.iter().take(SAMPLE).filter_map(stream);
        let ready = sample.map(|stream| stream.buffer.unsent().min(stream.credit()));
        let samples = (sender.fresh.len() / SAMPLE).max(1);
        let fresh =
            (ready.sum::<u64>() * samples as u64).min(sender.limit.saturating_sub(sender.sent));
        let urgent = sender.urgent.iter().copied().filter_map(stream);
        let lost = urgent.take(SAMPLE).flat_map(|stream| stream.buffer.lost());
        let lost: u64 = lost
            .take(LOST_SAMPLE)
            .map(|range| range.end - range.start)
            .sum();
        (fresh + lost).max(self.has_data().into())
    }

    /// Writes again what is unacknowledged of `chunk`, which was sent before, and leaves the rest
    /// in it. Returns whether it is done with. Pinned streams are not copied.
    pub(crate) fn write_copy(&mut self, chunk: &mut Chunk, sink: &mut impl DataSink) -> bool {
        let stream = unless_reset(&mut self.sender.streams, chunk.id);
        let Some(stream) = stream.filter(|stream| stream.pin.is_none()) else {
            return true;
        };
        let end = chunk.end();
        chunk.fin &= stream.fin == Fin::Sent;
        while let Some(range) =
            (stream.buffer.first_unacked(chunk.offset..end)).or(chunk.fin.then_some(end..end))
        {
            let offer = Offer {
                id: chunk.id,
                offset: range.start,
                len: range.end - range.start,
                copied_anyway: true,
            };
            let Some(room) = sink.room(&offer) else {
                return false;
            };
            let len = offer.len.min(room as u64);
            let piece = Chunk {
                id: chunk.id,
                offset: offer.offset,
                len: len as u32,
                fin: chunk.fin && offer.offset + len == end,
            };
            sink.put_from(piece, &mut stream.buffer);
            self.sender.resent += len;
            (chunk.offset, chunk.len) = (piece.end(), (end - piece.end()) as u32);
            chunk.fin &= !piece.fin;
        }
        true
    }
}
