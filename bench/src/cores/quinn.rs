//! quinn-proto, driven as quinn drives it, but with no channel between endpoint and connection.

use std::net::SocketAddr;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use bytes::BytesMut;
use ebbtide::Side;
use quinn_proto::{
    ClientConfig, Connection, ConnectionHandle, DatagramEvent, Dir, Endpoint, EndpointEvent, Event,
    ReadError, StreamId, WriteError,
};

use super::{Batch, Core, Place};
use crate::payload::Payload;
use crate::stack::{SERVER_NAME, Setup};

pub struct Quinn {
    endpoint: Endpoint,
    client: ClientConfig,
    remote: SocketAddr,
    current: Option<(ConnectionHandle, Connection)>,
    stream: Option<StreamId>,
    idle: Vec<Connection>,
}

impl Quinn {
    pub fn new(setup: &Setup, place: Place) -> Result<Self> {
        let server = (place.side == Side::Server).then(|| setup.quinn_server());
        let server = server.transpose()?.map(Into::into);
        Ok(Self {
            endpoint: Endpoint::new(Default::default(), server, true, None),
            client: setup.quinn_client()?,
            remote: place.remote,
            current: None,
            stream: None,
            idle: Vec::new(),
        })
    }
}

impl Core for Quinn {
    fn connect(&mut self, now: Instant) -> Result<()> {
        let (config, remote) = (self.client.clone(), self.remote);
        self.current = Some(self.endpoint.connect(now, config, remote, SERVER_NAME)?);
        Ok(())
    }

    fn receive(&mut self, now: Instant, datagrams: &mut [u8], stride: usize) -> Result<()> {
        // Its chunks keep their datagrams alive, so quinn too copies each batch out like this.
        let (mut datagrams, reply) = (BytesMut::from(&*datagrams), &mut Vec::new());
        while !datagrams.is_empty() {
            let datagram = datagrams.split_to(stride.min(datagrams.len()));
            let event = (self.endpoint).handle(now, self.remote, None, None, datagram, reply);
            match (event, &mut self.current) {
                (Some(DatagramEvent::ConnectionEvent(_, event)), Some((_, connection))) => {
                    connection.handle_event(event);
                }
                (Some(DatagramEvent::NewConnection(incoming)), None) => {
                    let accepted = self.endpoint.accept(incoming, now, reply, None);
                    self.current = Some(accepted.map_err(|error| error.cause)?);
                }
                _ => bail!("quinn took no datagram"),
            }
        }
        let (handle, connection) = self.current.as_mut().context("no connection")?;
        while let Some(event) = connection.poll_endpoint_events() {
            if let Some(answer) = self.endpoint.handle_event(*handle, event) {
                connection.handle_event(answer);
            }
        }
        while let Some(event) = connection.poll() {
            if let Event::ConnectionLost { reason } = event {
                return Err(reason.into());
            }
        }
        Ok(())
    }

    fn transmit(&mut self, now: Instant, batch: &mut Batch, count: usize) -> Result<bool> {
        let Some((_, connection)) = &mut self.current else {
            return Ok(false);
        };
        batch.buffer.clear();
        let Some(transmit) = connection.poll_transmit(now, count, &mut batch.buffer) else {
            return Ok(false);
        };
        batch.len = transmit.size;
        batch.stride = transmit.segment_size.unwrap_or(transmit.size);
        Ok(true)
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
        let (_, connection) = self.current.as_mut().context("no connection")?;
        self.stream = self.stream.or_else(|| connection.streams().open(Dir::Uni));
        let mut stream = connection.send_stream(self.stream.context("no stream")?);
        while let Some(chunk) = payload.peek(usize::MAX) {
            match stream.write_chunks(&mut [chunk]) {
                Err(WriteError::Blocked) => break,
                written => payload.advance(written?.bytes),
            }
        }
        Ok(())
    }

    fn read(&mut self, payload: &mut Payload) -> Result<()> {
        let (_, connection) = self.current.as_mut().context("no connection")?;
        self.stream = (self.stream).or_else(|| connection.streams().accept(Dir::Uni));
        let Some(id) = self.stream else {
            return Ok(());
        };
        let mut stream = connection.recv_stream(id);
        let mut chunks = stream.read(true)?;
        loop {
            match chunks.next(usize::MAX) {
                Err(ReadError::Blocked) => break,
                chunk => payload.check(&chunk?.context("the stream ended")?.bytes)?,
            }
        }
        let _transmit_follows_anyway = chunks.finalize();
        Ok(())
    }

    fn set_aside(&mut self) {
        self.idle
            .extend(self.current.take().map(|(_, connection)| connection));
    }

    fn forget(&mut self) {
        if let Some((handle, _)) = self.current.take() {
            self.endpoint.handle_event(handle, EndpointEvent::drained());
        }
    }
}
