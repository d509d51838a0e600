//! The bytes that every stack sends, and the check that they arrived.

use anyhow::{Result, ensure};
use bytes::Bytes;

/// Odd, so that data delivered to a wrong offset is not mistaken for the right data.
const PERIOD: usize = (256 << 10) - 1;

/// A stream of noise that repeats.
pub struct Payload {
    period: Bytes,
    offset: u64,
    len: u64,
}

impl Payload {
    pub fn new(len: u64) -> Self {
        let mut period = vec![0; PERIOD];
        fastrand::Rng::with_seed(1).fill(&mut period);
        Self {
            period: period.into(),
            offset: 0,
            len,
        }
    }

    /// Checks the next bytes that arrived.
    pub fn check(&mut self, mut data: &[u8]) -> Result<()> {
        while !data.is_empty() {
            let expected = &self.period[self.offset as usize % PERIOD..];
            let len = expected.len().min(data.len());
            ensure!(
                data[..len] == expected[..len],
                "wrong bytes after offset {}",
                self.offset
            );
            data = &data[len..];
            self.offset += len as u64;
        }
        Ok(())
    }

    pub fn check_end(&self) -> Result<()> {
        ensure!(
            self.offset == self.len,
            "{} of {} bytes arrived",
            self.offset,
            self.len
        );
        Ok(())
    }
}

/// The chunks to send.
impl Iterator for Payload {
    type Item = Bytes;

    fn next(&mut self) -> Option<Bytes> {
        let len = (self.len - self.offset).min(PERIOD as u64);
        self.offset += len;
        (len > 0).then(|| self.period.slice(..len as usize))
    }
}
