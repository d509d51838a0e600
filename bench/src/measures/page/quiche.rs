//! The HTTP/3 of quiche and of quiceh, driven by a plain loop with no runtime.

use std::collections::VecDeque;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use ebbtide::Side;

use super::{RESOURCE_BYTES, RESOURCES, Site, Wire, resource};
use crate::cores::pair::UDP_PAYLOAD;
use crate::cores::quiche::{Connection, Driver, Quiceh, Quiche, READ_BUFFER, SharedBuffer};
use crate::cores::{Batch, Core, MAX_BATCH_BYTES, Place};
use crate::payload::Payload;
use crate::stack::{SERVER_NAME, Setup};

/// Ebbtide's server adds a date and a length to each response, so these servers do too.
const DATE: &[u8] = b"Thu, 01 Jan 1970 00:00:00 GMT";
/// More than any handshake takes.
const HANDSHAKE_TURNS: usize = 4;

pub enum Event {
    /// For the resource with this index.
    Request(u32),
    Data,
    Finished,
}

/// The HTTP/3 layer over a connection.
pub trait Http3: Connection {
    type Layer;

    fn layer(&mut self) -> Result<Self::Layer>;
    /// Returns the stream.
    fn request(&mut self, layer: &mut Self::Layer, index: u32) -> Result<u64>;
    /// Returns whether there was room for the head.
    fn respond(&mut self, layer: &mut Self::Layer, stream: u64) -> Result<bool>;
    /// Fails on a response whose status is not 200.
    fn event(&mut self, layer: &mut Self::Layer) -> Result<Option<(u64, Event)>>;
    /// Returns how much of `rest` the stream took. It ends with the last byte.
    fn write_body(&mut self, layer: &mut Self::Layer, stream: u64, rest: Bytes) -> Result<usize>;
    fn read_body(
        &mut self,
        layer: &mut Self::Layer,
        stream: u64,
        buffer: &mut [u8],
        payload: &mut Payload,
    ) -> Result<()>;
}

pub struct Ends<C: Http3> {
    client: End<C>,
    server: End<C>,
    client_layer: C::Layer,
    server_layer: C::Layer,
    /// The stream of the page's first request, and what each request still awaits.
    first_stream: u64,
    awaited: Vec<Payload>,
    unfinished: u32,
    responses: VecDeque<Response>,
    buffer: Vec<u8>,
}

struct Response {
    stream: u64,
    has_head: bool,
    body: Payload,
}

impl<C: Http3> Ends<C> {
    pub fn new(setup: &Setup, up: &Wire, down: &Wire) -> Result<Self> {
        let mut client = End::<C>::new(setup, Side::Client, up, down)?;
        let mut server = End::<C>::new(setup, Side::Server, down, up)?;
        client.driver.connect(Instant::now())?;
        for _ in 0..HANDSHAKE_TURNS {
            for end in [&mut client, &mut server] {
                while end.receive()? {}
                end.transmit()?;
            }
        }
        Ok(Self {
            client_layer: client.driver.connection()?.layer()?,
            server_layer: server.driver.connection()?.layer()?,
            client,
            server,
            first_stream: 0,
            awaited: Vec::new(),
            unfinished: 0,
            responses: VecDeque::new(),
            buffer: vec![0; READ_BUFFER],
        })
    }

    fn read_responses(&mut self) -> Result<()> {
        let (connection, layer) = (self.client.driver.connection()?, &mut self.client_layer);
        while let Some((stream, event)) = connection.event(layer)? {
            let payload = (stream.checked_sub(self.first_stream))
                .and_then(|distance| self.awaited.get_mut(distance as usize / 4))
                .context("a response to no request")?;
            match event {
                Event::Data => connection.read_body(layer, stream, &mut self.buffer, payload)?,
                Event::Finished => {
                    payload.check_end()?;
                    self.unfinished -= 1;
                }
                Event::Request(_) => bail!("a request from the server"),
            }
        }
        Ok(())
    }
}

impl<C: Http3> Site for Ends<C> {
    fn request_page(&mut self) -> Result<()> {
        let connection = self.client.driver.connection()?;
        self.awaited.clear();
        for index in 0..RESOURCES {
            let stream = connection.request(&mut self.client_layer, index)?;
            if index == 0 {
                self.first_stream = stream;
            }
            self.awaited.push(resource(index));
        }
        self.unfinished = RESOURCES;
        self.client.transmit()
    }

    fn serve(&mut self) -> Result<()> {
        while self.server.receive()? {}
        let (connection, layer) = (self.server.driver.connection()?, &mut self.server_layer);
        while let Some((stream, event)) = connection.event(layer)? {
            if let Event::Request(index) = event {
                self.responses.push_back(Response {
                    stream,
                    has_head: false,
                    body: resource(index),
                });
            }
        }
        while let Some(response) = self.responses.front_mut() {
            response.has_head = response.has_head || connection.respond(layer, response.stream)?;
            if !response.has_head {
                break;
            }
            let rest = response.body.peek(usize::MAX).context("no body")?;
            let taken = connection.write_body(layer, response.stream, rest)?;
            response.body.advance(taken);
            if response.body.remaining() > 0 {
                break;
            }
            self.responses.pop_front();
        }
        self.server.transmit()
    }

    fn receive(&mut self) -> Result<bool> {
        // Reading after each batch keeps the data in the cache.
        while self.client.receive()? {
            self.read_responses()?;
        }
        self.client.transmit()?;
        Ok(self.unfinished == 0)
    }
}

/// A driver between two wires.
struct End<C: Connection> {
    driver: Driver<C>,
    to: Wire,
    from: Wire,
    incoming: Vec<u8>,
    outgoing: Batch,
}

impl<C: Connection> End<C> {
    fn new(setup: &Setup, side: Side, to: &Wire, from: &Wire) -> Result<Self> {
        Ok(Self {
            driver: Driver::new(setup, Place::in_memory(side))?,
            to: to.clone(),
            from: from.clone(),
            incoming: vec![0; MAX_BATCH_BYTES],
            outgoing: Batch::default(),
        })
    }

    /// Takes one batch, and returns whether there was one.
    fn receive(&mut self) -> Result<bool> {
        let Some((len, stride)) = self.from.receive(&mut self.incoming) else {
            return Ok(false);
        };
        (self.driver).receive(Instant::now(), &mut self.incoming[..len], stride)?;
        Ok(true)
    }

    fn transmit(&mut self) -> Result<()> {
        let (now, count) = (Instant::now(), MAX_BATCH_BYTES / UDP_PAYLOAD);
        self.driver.run_timers(now);
        while self.driver.transmit(now, &mut self.outgoing, count)? {
            let stride = self.outgoing.stride;
            self.to.send(self.outgoing.data(), stride);
        }
        Ok(())
    }
}

/// The calls of [`Http3`] that the two libraries spell alike.
macro_rules! shared_calls {
    ($library:ident) => {
        type Layer = $library::h3::Connection;

        fn layer(&mut self) -> Result<Self::Layer> {
            let config = $library::h3::Config::new()?;
            Ok(Self::Layer::with_transport(self, &config)?)
        }

        fn request(&mut self, layer: &mut Self::Layer, index: u32) -> Result<u64> {
            use $library::h3::HeaderRef;
            let path = format!("/{index}");
            let head = [
                HeaderRef::new(b":method", b"GET"),
                HeaderRef::new(b":scheme", b"https"),
                HeaderRef::new(b":authority", SERVER_NAME.as_bytes()),
                HeaderRef::new(b":path", path.as_bytes()),
            ];
            Ok(layer.send_request(self, &head, true)?)
        }

        fn respond(&mut self, layer: &mut Self::Layer, stream: u64) -> Result<bool> {
            use $library::h3::{Error, HeaderRef};
            let len = RESOURCE_BYTES.to_string();
            let head = [
                HeaderRef::new(b":status", b"200"),
                HeaderRef::new(b"content-length", len.as_bytes()),
                HeaderRef::new(b"date", DATE),
            ];
            match layer.send_response(self, stream, &head, false) {
                Err(Error::StreamBlocked | Error::Done) => Ok(false),
                sent => Ok(sent.map(|()| true)?),
            }
        }

        fn event(&mut self, layer: &mut Self::Layer) -> Result<Option<(u64, Event)>> {
            use $library::h3::{self, NameValue};
            loop {
                let (stream, event) = match layer.poll(self) {
                    Err(h3::Error::Done) => return Ok(None),
                    event => event?,
                };
                let event = match event {
                    h3::Event::Headers { list, .. } => {
                        let field = |name: &[u8]| list.iter().find(|field| field.name() == name);
                        if let Some(status) = field(b":status") {
                            ensure!(status.value() == b"200");
                            continue;
                        }
                        let path = field(b":path").context("no path")?.value();
                        Event::Request(str::from_utf8(&path[1..])?.parse()?)
                    }
                    h3::Event::Data => Event::Data,
                    h3::Event::Finished => Event::Finished,
                    event => bail!("unexpected {event:?}"),
                };
                return Ok(Some((stream, event)));
            }
        }
    };
}

impl Http3 for Quiche {
    shared_calls!(quiche);

    fn write_body(&mut self, layer: &mut Self::Layer, stream: u64, rest: Bytes) -> Result<usize> {
        match layer.send_body_zc(self, stream, &mut { rest }, true) {
            Err(quiche::h3::Error::Done) => Ok(0),
            taken => Ok(taken?),
        }
    }

    fn read_body(
        &mut self,
        layer: &mut Self::Layer,
        stream: u64,
        buffer: &mut [u8],
        payload: &mut Payload,
    ) -> Result<()> {
        loop {
            let len = match layer.recv_body(self, stream, buffer) {
                Err(quiche::h3::Error::Done) => return Ok(()),
                len => len?,
            };
            payload.check(&buffer[..len])?;
        }
    }
}

impl Http3 for Quiceh {
    shared_calls!(quiceh);

    fn write_body(&mut self, layer: &mut Self::Layer, stream: u64, rest: Bytes) -> Result<usize> {
        match layer.send_body_zc(self, stream, SharedBuffer(rest), true) {
            Err(quiceh::h3::Error::Done) => Ok(0),
            taken => Ok(taken?.0),
        }
    }

    fn read_body(
        &mut self,
        layer: &mut Self::Layer,
        stream: u64,
        _: &mut [u8],
        payload: &mut Payload,
    ) -> Result<()> {
        loop {
            let (data, _) = match layer.body_peek(self, stream) {
                Err(quiceh::h3::Error::Done) => return Ok(()),
                peeked => peeked?,
            };
            let len = data.len();
            payload.check(data)?;
            layer.body_consumed(self, stream, len)?;
        }
    }
}
