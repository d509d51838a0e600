//! SHA-256 of a file, off the network thread.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use aws_lc_rs::digest::{Context, SHA256};

use super::blocking;
use crate::protocol::Digest;
use crate::{limits, tuning};

/// Hashes a file from its start, in stages if it is still growing.
pub(crate) struct Hasher {
    file: Arc<File>,
    context: Context,
    offset: u64,
}

impl Hasher {
    pub(crate) fn new(file: Arc<File>) -> Self {
        Self {
            file,
            context: Context::new(&SHA256),
            offset: 0,
        }
    }

    /// Takes in the bytes before `end`.
    pub(crate) async fn advance(mut self, end: u64) -> io::Result<Self> {
        while self.offset < end {
            let stop = end.min(self.offset + tuning::DIGEST_STEP);
            self = blocking(move || self.read_until(stop).map(|()| self)).await?;
        }
        Ok(self)
    }

    /// The digest of the bytes before `end`.
    pub(crate) async fn finish(self, end: u64) -> io::Result<Digest> {
        let mut bytes = [0; 32];
        bytes.copy_from_slice(self.advance(end).await?.context.finish().as_ref());
        Ok(Digest(bytes))
    }

    fn read_until(&mut self, end: u64) -> io::Result<()> {
        let mut buffer = vec![0; limits::READ_CHUNK];
        while self.offset < end {
            let length = (end - self.offset).min(buffer.len() as u64) as usize;
            self.file
                .read_exact_at(&mut buffer[..length], self.offset)?;
            self.context.update(&buffer[..length]);
            self.offset += length as u64;
        }
        Ok(())
    }
}
