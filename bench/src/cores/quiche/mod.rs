//! quiche and its fork quiceh, which one driver serves.

use std::io::Write;
use std::time::Instant;

use anyhow::{Context, Result};
use bytes::Bytes;
use ebbtide::Side;
use tempfile::NamedTempFile;

use super::{Batch, Core, Place};
use crate::payload::Payload;
use crate::stack::Setup;

mod fork;
mod upstream;

pub use self::fork::{Quiceh, SharedBuffer};
pub use self::upstream::Quiche;

/// What quiche copies a stream's data into.
pub const READ_BUFFER: usize = 64 << 10;
/// A batch that starts with a shorter datagram than this ends there.
const MIN_STRIDE: usize = 1200;

/// A connection of either library.
pub trait Connection: Sized + 'static {
    type Config;

    fn config(setup: &Setup, side: Side) -> Result<Self::Config>;
    /// Connects or accepts, by the side of `place`.
    fn start(config: &mut Self::Config, place: Place) -> Result<Self>;
    fn receive(&mut self, datagram: &mut [u8], place: Place) -> Result<()>;
    /// Returns the length of the datagram, if there was one.
    fn transmit(&mut self, space: &mut [u8]) -> Result<Option<usize>>;
    fn run_timers(&mut self, now: Instant) -> Option<Instant>;
    fn is_established(&self) -> bool;
    /// Returns how much the stream took, without a copy.
    fn write(&mut self, stream: u64, chunk: Bytes) -> Result<usize>;
    fn read(&mut self, stream: u64, buffer: &mut [u8], payload: &mut Payload) -> Result<()>;
}

/// It routes nothing: the libraries leave that to their user, and here it costs them no time.
pub struct Driver<C: Connection> {
    config: C::Config,
    place: Place,
    udp_payload: usize,
    current: Option<C>,
    idle: Vec<C>,
    buffer: Vec<u8>,
}

impl<C: Connection> Driver<C> {
    pub fn new(setup: &Setup, place: Place) -> Result<Self> {
        Ok(Self {
            config: C::config(setup, place.side)?,
            place,
            udp_payload: setup.udp_payload.into(),
            current: None,
            idle: Vec::new(),
            buffer: vec![0; READ_BUFFER],
        })
    }

    pub fn connection(&mut self) -> Result<&mut C> {
        self.current.as_mut().context("no connection")
    }
}

impl<C: Connection> Core for Driver<C> {
    fn connect(&mut self, _: Instant) -> Result<()> {
        self.current = Some(C::start(&mut self.config, self.place)?);
        Ok(())
    }

    fn receive(&mut self, _: Instant, datagrams: &mut [u8], stride: usize) -> Result<()> {
        let connection = match &mut self.current {
            Some(connection) => connection,
            none => none.insert(C::start(&mut self.config, self.place)?),
        };
        (datagrams.chunks_mut(stride))
            .try_for_each(|datagram| connection.receive(datagram, self.place))
    }

    fn transmit(&mut self, _: Instant, batch: &mut Batch, count: usize) -> Result<bool> {
        let Some(connection) = &mut self.current else {
            return Ok(false);
        };
        let space = batch.space();
        let Some(stride) = connection.transmit(&mut space[..self.udp_payload])? else {
            return Ok(false);
        };
        let (mut len, mut last) = (stride, stride);
        while stride >= MIN_STRIDE && last == stride && len < count * stride {
            last = (connection.transmit(&mut space[len..][..stride])?).unwrap_or(0);
            len += last;
        }
        (batch.len, batch.stride) = (len, stride);
        Ok(true)
    }

    fn run_timers(&mut self, now: Instant) -> Option<Instant> {
        self.current.as_mut()?.run_timers(now)
    }

    fn is_established(&self) -> bool {
        self.current.as_ref().is_some_and(C::is_established)
    }

    fn write(&mut self, payload: &mut Payload) -> Result<()> {
        let stream = first_uni_stream(self.place.side);
        let connection = self.connection()?;
        while let Some(chunk) = payload.peek(usize::MAX) {
            let offered = chunk.len();
            let taken = connection.write(stream, chunk)?;
            payload.advance(taken);
            if taken < offered {
                break;
            }
        }
        Ok(())
    }

    fn read(&mut self, payload: &mut Payload) -> Result<()> {
        let stream = first_uni_stream(!self.place.side);
        let connection = self.current.as_mut().context("no connection")?;
        connection.read(stream, &mut self.buffer, payload)
    }

    fn set_aside(&mut self) {
        self.idle.extend(self.current.take());
    }

    fn forget(&mut self) {
        self.current = None;
    }

    fn reads_the_clock(&self) -> bool {
        true
    }
}

/// RFC 9000, section 2.1.
fn first_uni_stream(opener: Side) -> u64 {
    match opener {
        Side::Client => 2,
        Side::Server => 3,
    }
}

/// The libraries load keys and certificates from files only.
fn with_file<T>(contents: &str, load: impl FnOnce(&str) -> T) -> Result<T> {
    let mut file = NamedTempFile::new()?;
    file.write_all(contents.as_bytes())?;
    Ok(load(file.path().to_str().context("a path is not UTF-8")?))
}

/// The settings that the two libraries spell alike.
macro_rules! shared_config {
    ($library:ident, $version:ident, $setup:ident, $side:ident) => {{
        use $crate::stack::{ALPN, BIDI_STREAMS, STREAM_WINDOW};

        let mut config = $library::Config::new($library::$version)?;
        let certificate = &$setup.certificate;
        if $side == Side::Server {
            super::with_file(certificate, |path| {
                config.load_cert_chain_from_pem_file(path)
            })??;
            super::with_file(&$setup.key, |path| config.load_priv_key_from_pem_file(path))??;
        } else {
            super::with_file(certificate, |path| {
                config.load_verify_locations_from_file(path)
            })??;
            config.verify_peer(true);
        }
        config.set_application_protos(&[ALPN])?;
        config.set_max_send_udp_payload_size($setup.udp_payload.into());
        config.set_initial_max_streams_bidi(BIDI_STREAMS.into());
        config.set_initial_max_streams_uni($setup.streams.into());
        let window = u64::from(STREAM_WINDOW);
        config.set_initial_max_stream_data_uni(window);
        config.set_initial_max_stream_data_bidi_local(window);
        config.set_initial_max_stream_data_bidi_remote(window);
        config.set_max_stream_window(window);
        config.set_initial_max_data(4 * window);
        // The driver sends at once, so working out when to send would be wasted.
        config.enable_pacing(false);
        config
    }};
}
use shared_config;

/// The calls of [`Connection`] that the two libraries spell alike.
macro_rules! shared_calls {
    ($library:ident) => {
        type Config = $library::Config;

        fn start(config: &mut Self::Config, place: Place) -> Result<Self> {
            let id = fastrand::u64(..).to_be_bytes();
            let id = $library::ConnectionId::from_ref(&id);
            let (name, local, remote) = ($crate::stack::SERVER_NAME, place.local, place.remote);
            Ok(match place.side {
                Side::Client => {
                    $library::connect_with_buffer_factory(Some(name), &id, local, remote, config)?
                }
                Side::Server => {
                    $library::accept_with_buf_factory(&id, None, local, remote, config)?
                }
            })
        }

        fn receive(&mut self, datagram: &mut [u8], place: Place) -> Result<()> {
            let (from, to) = (place.remote, place.local);
            self.recv(datagram, $library::RecvInfo { from, to })?;
            Ok(())
        }

        fn transmit(&mut self, space: &mut [u8]) -> Result<Option<usize>> {
            match self.send(space) {
                Err($library::Error::Done) => Ok(None),
                sent => Ok(Some(sent?.0)),
            }
        }

        fn run_timers(&mut self, now: Instant) -> Option<Instant> {
            let deadline = self.timeout_instant()?;
            if deadline > now {
                return Some(deadline);
            }
            self.on_timeout();
            self.timeout_instant()
        }

        fn is_established(&self) -> bool {
            self.is_established()
        }
    };
}
use shared_calls;
