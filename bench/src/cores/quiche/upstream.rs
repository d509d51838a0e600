//! quiche, with its zero-copy send API.

use std::time::Instant;

use anyhow::Result;
use bytes::Bytes;
use ebbtide::Side;
use quiche::{BufFactory, Config, Error};

use super::{Connection, Place};
use crate::payload::Payload;
use crate::stack::Setup;

pub type Quiche = quiche::Connection<SharedBuffers>;

#[derive(Clone, Debug, Default)]
pub struct SharedBuffers;

impl BufFactory for SharedBuffers {
    type Buf = Bytes;
    type DgramBuf = Vec<u8>;

    fn buf_from_slice(data: &[u8]) -> Bytes {
        Bytes::copy_from_slice(data)
    }

    fn dgram_buf_from_slice(data: &[u8]) -> Vec<u8> {
        data.into()
    }
}

impl Connection for Quiche {
    super::shared_calls!(quiche);

    fn config(setup: &Setup, side: Side) -> Result<Config> {
        let mut config = super::shared_config!(quiche, PROTOCOL_VERSION, setup, side);
        config.set_curves_list("X25519")?;
        Ok(config)
    }

    fn write(&mut self, stream: u64, chunk: Bytes) -> Result<usize> {
        match self.stream_send_zc(stream, chunk, false) {
            Err(Error::Done) => Ok(0),
            written => Ok(written?.0),
        }
    }

    fn read(&mut self, stream: u64, buffer: &mut [u8], payload: &mut Payload) -> Result<()> {
        while self.stream_readable(stream) {
            let (len, _) = self.stream_recv(stream, buffer)?;
            payload.check(&buffer[..len])?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use boring::ssl::SslRef;

    use super::super::Driver;
    use super::*;
    use crate::cores::{Batch, Core};
    use crate::stack::Stack;

    /// BoringSSL has no setting for the suite, and chooses by the processor.
    #[test]
    fn quiche_agrees_on_the_same_cipher_as_the_others() {
        let setup = Setup::new(Stack::Quiche, 1350).unwrap();
        let mut ends = [Side::Client, Side::Server]
            .map(|side| Driver::<Quiche>::new(&setup, Place::in_memory(side)).unwrap());
        let (now, mut batch) = (Instant::now(), Batch::default());
        ends[0].connect(now).unwrap();
        for from in [0, 1, 0, 1] {
            while ends[from].transmit(now, &mut batch, 1).unwrap() {
                let stride = batch.stride;
                ends[1 - from].receive(now, batch.data(), stride).unwrap();
            }
        }
        let tls: &mut SslRef = ends[1].connection().unwrap().as_mut();
        let suite = tls.current_cipher().unwrap().standard_name();
        assert_eq!(suite, Some("TLS_AES_128_GCM_SHA256"));
    }
}
