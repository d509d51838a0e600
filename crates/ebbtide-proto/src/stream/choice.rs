//! What an extension may know of streams, and its say in their order.

use super::send::Fin;
use super::{StreamId, Streams};

/// The streams that are looked at, so that a burst's cost does not grow with their number.
const SAMPLE: usize = 32;

impl Streams {
    /// The streams that take turns to send, the next one first, and their unsent bytes. There are
    /// none unless there is a choice.
    pub(crate) fn contenders(&self) -> impl Iterator<Item = (StreamId, u64)> {
        let sender = &self.sender;
        let has_choice = sender.fresh.has_rivals();
        let top = sender.fresh.top_priority().filter(|_| has_choice);
        sender.fresh.iter().take(SAMPLE).map_while(move |id| {
            let stream = sender.streams.get(&id)?;
            (Some(stream.priority) == top).then(|| (id, stream.buffer.unsent()))
        })
    }

    /// Gives the turn to the contender at `index`.
    pub(crate) fn skip_turns(&mut self, index: usize) {
        (0..index).for_each(|_| self.sender.fresh.rotate());
    }

    /// Whether a stream has sent its end, and waits for some of it to be acknowledged.
    pub(crate) fn is_ending(&self) -> bool {
        let mut streams = self.sender.streams.values().take(SAMPLE);
        streams.any(|stream| matches!(stream.fin, Fin::Sent | Fin::Acked))
    }
}
