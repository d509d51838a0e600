//! The bytes that every stack sends, and the check that they arrived.

use std::sync::LazyLock;

use anyhow::{Result, ensure};
use bytes::Bytes;

/// Odd, so that data delivered to a wrong offset is not mistaken for the right data.
const PERIOD: usize = (256 << 10) - 1;

static NOISE: LazyLock<Bytes> = LazyLock::new(|| {
    let mut noise = vec![0; PERIOD];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    noise.into()
});

/// A stream of noise that repeats.
pub struct Payload {
    offset: u64,
    end: u64,
}

impl Payload {
    pub fn new(len: u64) -> Self {
        Self::for_stream(0, len)
    }

    /// Streams differ, so that data delivered to the wrong one is noticed.
    pub fn for_stream(index: u32, len: u64) -> Self {
        Self {
            offset: index.into(),
            end: len.saturating_add(index.into()),
        }
    }

    pub fn remaining(&self) -> u64 {
        self.end - self.offset
    }

    /// Up to `max` of the next bytes, unless all have been sent.
    pub fn peek(&self, max: usize) -> Option<Bytes> {
        let start = self.offset as usize % PERIOD;
        let len = self.remaining().min(max.min(PERIOD - start) as u64) as usize;
        (len > 0).then(|| NOISE.slice(start..start + len))
    }

    #[cfg(feature = "rivals")]
    pub fn lengthen(&mut self, len: u64) {
        self.end += len;
    }

    pub fn advance(&mut self, len: usize) {
        self.offset += len as u64;
    }

    pub fn take_chunk(&mut self, max: usize) -> Option<Bytes> {
        self.peek(max).inspect(|chunk| self.advance(chunk.len()))
    }

    /// Checks the next bytes that arrived.
    pub fn check(&mut self, mut data: &[u8]) -> Result<()> {
        ensure!(
            data.len() as u64 <= self.remaining(),
            "more bytes arrived than were sent"
        );
        while !data.is_empty() {
            let expected = &NOISE[self.offset as usize % PERIOD..];
            let len = expected.len().min(data.len());
            ensure!(
                data[..len] == expected[..len],
                "wrong bytes after offset {}",
                self.offset
            );
            data = &data[len..];
            self.advance(len);
        }
        Ok(())
    }

    pub fn check_end(&self) -> Result<()> {
        let missing = self.remaining();
        ensure!(missing == 0, "the last {missing} bytes never arrived");
        Ok(())
    }
}

/// The chunks to send.
impl Iterator for Payload {
    type Item = Bytes;

    fn next(&mut self) -> Option<Bytes> {
        self.take_chunk(usize::MAX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_whole_stream_passes_the_check() {
        let len = PERIOD as u64 + 100;
        let sent: Vec<u8> = Payload::new(len).flatten().collect();
        let check = |stream, data: &[u8]| {
            let mut payload = Payload::for_stream(stream, len);
            payload.check(data).and_then(|()| payload.check_end())
        };
        check(0, &sent).unwrap();
        check(1, &sent).unwrap_err();
        check(0, &sent[..sent.len() - 1]).unwrap_err();
        check(0, &[&sent[..], &NOISE[100..101]].concat()).unwrap_err();
        let mut damaged = sent;
        damaged[PERIOD + 99] ^= 1;
        check(0, &damaged).unwrap_err();
    }
}
