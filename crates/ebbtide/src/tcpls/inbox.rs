//! What a socket has read, until it has been decrypted.
//!
//! Nothing in it is ever moved. A record that crosses the end of the usual room is finished in room
//! kept beyond that, and reading then starts over at the front.

use ebbtide_proto::internal::tcpls::{MAX_RECORD, record_len};

const HEADER: usize = 5;
const SMALLEST: usize = 4 << 10;
/// More would push the records out of the cache before they are opened.
const LARGEST: usize = 256 << 10;

#[derive(Debug, Default)]
pub(super) struct Inbox {
    bytes: Box<[u8]>,
    start: usize,
    end: usize,
    /// Whether a read has reached the end of the usual room.
    overflowed: bool,
}

impl Inbox {
    pub(super) fn holding(read: &[u8]) -> Self {
        Self {
            bytes: [read, &[0; MAX_RECORD]].concat().into(),
            end: read.len(),
            ..Self::default()
        }
    }

    fn usual_room(&self) -> usize {
        self.bytes.len().saturating_sub(MAX_RECORD)
    }

    /// Where to read to. There is some unless [`has_record`](Self::has_record).
    pub(super) fn space(&mut self) -> &mut [u8] {
        if self.start == self.end {
            (self.start, self.end) = (0, 0);
            let growth = if std::mem::take(&mut self.overflowed) {
                8
            } else {
                1
            };
            let room = (growth * self.usual_room()).clamp(SMALLEST, LARGEST);
            if room != self.usual_room() {
                self.bytes = vec![0; room + MAX_RECORD].into();
            }
        }
        let limit = match self.end < self.usual_room() {
            true => self.usual_room(),
            false => self.start + self.wanted(),
        };
        &mut self.bytes[self.end..limit.max(self.end)]
    }

    pub(super) fn fill(&mut self, len: usize) {
        self.end += len;
        self.overflowed |= self.end >= self.usual_room();
    }

    pub(super) fn unread(&mut self) -> &mut [u8] {
        &mut self.bytes[self.start..self.end]
    }

    pub(super) fn consume(&mut self, len: usize) {
        self.start += len;
    }

    pub(super) fn has_record(&self) -> bool {
        self.end - self.start >= self.wanted()
    }

    /// The length of the first record, as far as that is known and allowed.
    fn wanted(&self) -> usize {
        record_len(&self.bytes[self.start..self.end]).map_or(HEADER, |len| len.min(MAX_RECORD))
    }

    /// Frees the memory, unless it holds something.
    pub(super) fn release(&mut self) {
        if self.start == self.end {
            *self = Self::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_come_out_whole_however_they_are_read() {
        let mut rng = fastrand::Rng::with_seed(1);
        let record = |fill: u8| {
            let len = [rng.u16(..30), rng.u16(..=(MAX_RECORD - HEADER) as u16)][rng.usize(..2)];
            [&[23, 3, 3][..], &len.to_be_bytes(), &vec![fill; len.into()]].concat()
        };
        let records: Vec<_> = (0..=255).cycle().take(2000).map(record).collect();
        let stream = records.concat();
        let (mut inbox, mut rest, mut expected) =
            (Inbox::holding(&stream[..3]), &stream[3..], records.iter());
        while !rest.is_empty() {
            let space = inbox.space();
            let len = [rng.usize(1..6), rng.usize(1..400_000)][rng.usize(..2)]
                .min(space.len())
                .min(rest.len());
            assert!(len > 0);
            space[..len].copy_from_slice(rest.split_off(..len).unwrap());
            inbox.fill(len);
            while inbox.has_record() {
                let record = expected.next().unwrap();
                assert!(inbox.unread().starts_with(record));
                inbox.consume(record.len());
            }
            if rng.u8(..50) == 0 {
                inbox.release();
            }
        }
        assert_eq!(expected.len(), 0);
    }
}
