//! quiceh in VReverso, with its zero-copy APIs in both directions.

use std::sync::Once;
use std::time::Instant;

use anyhow::Result;
use bytes::Bytes;
use ebbtide::Side;
use quiceh::{BufFactory, BufSplit, Config, Error};

use super::{Connection, Place};
use crate::payload::Payload;
use crate::stack::Setup;

/// The default pool of 1 GiB hands out its oldest buffer first, which has long left the cache.
const POOL_BYTES: usize = 512 << 10;
/// The default.
const CHUNK_BYTES: usize = 64 << 10;

pub type Quiceh = quiceh::Connection<SharedBuffers>;

#[derive(Clone, Debug, Default)]
pub struct SharedBuffers;

#[derive(Clone, Debug)]
pub struct SharedBuffer(pub Bytes);

impl BufFactory for SharedBuffers {
    type Buf = SharedBuffer;

    fn buf_from_slice(data: &[u8]) -> SharedBuffer {
        SharedBuffer(Bytes::copy_from_slice(data))
    }
}

impl AsRef<[u8]> for SharedBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl BufSplit for SharedBuffer {
    fn split_at(&mut self, at: usize) -> Self {
        Self(self.0.split_off(at))
    }
}

impl Connection for Quiceh {
    super::shared_calls!(quiceh);

    fn config(setup: &Setup, side: Side) -> Result<Config> {
        static POOL: Once = Once::new();
        POOL.call_once(|| quiceh::bufpool::init(POOL_BYTES, CHUNK_BYTES));
        // `enable_hidden_copy_for_zc_sender` measured no faster.
        Ok(super::shared_config!(
            quiceh,
            PROTOCOL_VERSION_VREVERSO,
            setup,
            side
        ))
    }

    fn write(&mut self, stream: u64, chunk: Bytes) -> Result<usize> {
        match self.stream_send_zc(stream, SharedBuffer(chunk), None, false) {
            Err(Error::Done) => Ok(0),
            written => Ok(written?.0),
        }
    }

    fn read(&mut self, stream: u64, _: &mut [u8], payload: &mut Payload) -> Result<()> {
        loop {
            let (data, len, _) = match self.stream_peek(stream) {
                // The second means that nothing has opened the stream yet.
                Err(Error::Done | Error::InvalidStreamState(_)) | Ok((_, 0, _)) => return Ok(()),
                peeked => peeked?,
            };
            payload.check(data)?;
            self.stream_consumed(stream, len)?;
        }
    }
}
