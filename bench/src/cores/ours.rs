//! Ebbtide, through the public API of `ebbtide-proto`.

use std::time::{Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use ebbtide_proto::{
    Addresses, ClientConfig, Connection, ConnectionHandle, Datagrams, Dir, Ecn, Endpoint,
    EndpointConfig, Event, ReadError, Routed, Side, StreamId, Version, WriteError,
};

use super::{Batch, Core, Place};
use crate::payload::Payload;
use crate::stack::{SERVER_NAME, Setup};

pub struct Ours {
    endpoint: Endpoint,
    client: ClientConfig,
    version: Version,
    addresses: Addresses,
    current: Option<(ConnectionHandle, Connection)>,
    stream: Option<StreamId>,
    idle: Vec<Connection>,
}

impl Ours {
    pub fn new(setup: &Setup, place: Place) -> Result<Self> {
        let server = (place.side == Side::Server).then(|| setup.ebbtide_server());
        Ok(Self {
            endpoint: Endpoint::new(
                EndpointConfig::default(),
                server.transpose()?,
                Instant::now(),
                SystemTime::now(),
            ),
            client: setup.ebbtide_client()?,
            version: setup.stack.version(),
            addresses: Addresses {
                local: place.local,
                remote: place.remote,
            },
            current: None,
            stream: None,
            idle: Vec::new(),
        })
    }

    fn take(&mut self, now: Instant, mut datagrams: Datagrams<'_>) -> Result<()> {
        while let Some(routed) = self.endpoint.route(now, &mut datagrams) {
            match (routed, &mut self.current) {
                (Routed::Connection(_, run), Some((_, connection))) => connection.receive(now, run),
                (Routed::Incoming(incoming), None) => {
                    self.current = Some(self.endpoint.accept(now, incoming));
                }
                (routed, _) => bail!("unexpected {routed:?}"),
            }
        }
        let Some((handle, connection)) = &mut self.current else {
            return Ok(());
        };
        self.endpoint.maintain(now, *handle, connection);
        while let Some(event) = connection.poll_event() {
            match event {
                Event::Closed(error) => return Err(error.into()),
                Event::Connected => ensure!(connection.version() == self.version),
                _ => {}
            }
        }
        Ok(())
    }
}

impl Core for Ours {
    fn connect(&mut self, now: Instant) -> Result<()> {
        let (config, addresses) = (self.client.clone(), self.addresses);
        self.current = Some(self.endpoint.connect(now, config, addresses, SERVER_NAME)?);
        Ok(())
    }

    fn receive(&mut self, now: Instant, datagrams: &mut [u8], stride: usize) -> Result<()> {
        let datagrams = Datagrams::new(self.addresses, Ecn::NotEct, datagrams, stride);
        self.take(now, datagrams)
    }

    fn receive_batch(&mut self, now: Instant, batch: &mut Batch) -> Result<()> {
        let (len, stride) = (batch.len, batch.stride);
        match &mut batch.kept {
            Some(kept) => self.take(
                now,
                kept.datagrams(self.addresses, Ecn::NotEct, len, stride),
            ),
            None => self.receive(now, batch.data(), stride),
        }
    }

    fn new_batch(&self) -> Batch {
        Batch {
            kept: Some(self.endpoint.receive_buffer()),
            ..Batch::default()
        }
    }

    fn transmit(&mut self, now: Instant, batch: &mut Batch, count: usize) -> Result<bool> {
        let Some((_, connection)) = &mut self.current else {
            return Ok(false);
        };
        let transmit = connection.poll_transmit(now, batch.space(), count);
        if let Some(transmit) = transmit {
            (batch.len, batch.stride) = (transmit.len, transmit.segment_size);
        }
        Ok(transmit.is_some())
    }

    fn run_timers(&mut self, now: Instant) -> Option<Instant> {
        let (_, connection) = self.current.as_mut()?;
        let deadline = connection.poll_timeout()?;
        if deadline > now {
            return Some(deadline);
        }
        connection.handle_timeout(now);
        connection.poll_timeout()
    }

    fn is_established(&self) -> bool {
        (self.current.as_ref()).is_some_and(|(_, connection)| !connection.is_handshaking())
    }

    fn write(&mut self, payload: &mut Payload) -> Result<()> {
        let streams = self.current.as_mut().context("no connection")?.1.streams();
        self.stream = self.stream.or_else(|| streams.open(Dir::Uni));
        let id = self.stream.context("no stream")?;
        while let Some(mut chunk) = payload.peek(usize::MAX) {
            match streams.write_chunk(id, &mut chunk) {
                Err(WriteError::Blocked) => break,
                written => payload.advance(written?),
            }
        }
        Ok(())
    }

    fn read(&mut self, payload: &mut Payload) -> Result<()> {
        let streams = self.current.as_mut().context("no connection")?.1.streams();
        self.stream = self.stream.or_else(|| streams.accept(Dir::Uni));
        while let Some(id) = self.stream {
            let data = match streams.fill(id) {
                Err(ReadError::Blocked) => break,
                data => data?.context("the stream ended")?,
            };
            payload.check(data)?;
            let len = data.len();
            streams.consume(id, len);
        }
        Ok(())
    }

    fn set_aside(&mut self) {
        self.idle
            .extend(self.current.take().map(|(_, connection)| connection));
    }

    fn forget(&mut self) {
        if let Some((handle, _)) = self.current.take() {
            self.endpoint.remove(handle);
        }
    }

    fn bytes_copied(&self) -> Option<u64> {
        Some(self.current.as_ref()?.1.stats().bytes_copied)
    }
}
