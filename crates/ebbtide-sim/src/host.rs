//! An endpoint and its connections, driven as a real event loop would.

use std::collections::BTreeMap;
use std::time::{Instant, SystemTime};

use ebbtide_proto::{
    Addresses, Connection, ConnectionHandle, Datagrams, Ecn, Endpoint, EndpointConfig, Event,
    Incoming, ReceiveBuffer, Reply, Routed, ServerConfig,
};

use crate::{Datagram, Link};

/// What a host does with connection attempts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Admission {
    /// Accepts them.
    Accept,
    /// Sends a Retry to those whose address is unproven.
    Validate,
    /// Refuses them.
    Refuse,
    /// Leaves them in [`Host::undecided`].
    Hold,
}

/// An endpoint and its connections.
#[derive(Debug)]
pub struct Host {
    /// The endpoint.
    pub endpoint: Endpoint,
    /// Its connections, which stay here even after they have drained.
    pub connections: BTreeMap<ConnectionHandle, Connection>,
    /// Their events, apart from those that come with every few packets of a transfer.
    pub events: Vec<(ConnectionHandle, Event)>,
    /// Whether `events` takes `Readable` and `Writable` too.
    pub record_all_events: bool,
    /// What to do with connection attempts.
    pub admission: Admission,
    /// The attempts that [`Admission::Hold`] has left.
    pub undecided: Vec<Incoming>,
    /// The largest datagram that the host's own link takes; sending a larger one fails at once.
    pub local_mtu: usize,
    /// What datagrams are read into. Without it, the connections only borrow them.
    pub receive_buffer: Option<ReceiveBuffer>,
    buffer: Vec<u8>,
}

impl Host {
    /// A host with no connections.
    pub fn new(config: EndpointConfig, server: Option<ServerConfig>, now: Instant) -> Self {
        let endpoint = Endpoint::new(config, server, now, SystemTime::now());
        Self {
            receive_buffer: Some(endpoint.receive_buffer()),
            endpoint,
            connections: BTreeMap::new(),
            events: Vec::new(),
            record_all_events: false,
            admission: Admission::Accept,
            undecided: Vec::new(),
            local_mtu: usize::MAX,
            buffer: vec![0; 1 << 16],
        }
    }

    /// Whether a connection has had this event.
    pub fn saw(&self, handle: ConnectionHandle, event: &Event) -> bool {
        self.events
            .iter()
            .any(|seen| seen.0 == handle && seen.1 == *event)
    }

    pub(crate) fn receive(
        &mut self,
        now: Instant,
        mut batch: Datagram,
        stride: usize,
        out: &mut Link,
    ) {
        let addresses = Addresses {
            local: batch.to,
            remote: batch.from,
        };
        let mut buffer = self.receive_buffer.take();
        let mut datagrams = match &mut buffer {
            Some(buffer) => {
                buffer.space()[..batch.data.len()].copy_from_slice(&batch.data);
                buffer.datagrams(addresses, batch.ecn, batch.data.len(), stride)
            }
            None => Datagrams::new(addresses, batch.ecn, &mut batch.data, stride),
        };
        while let Some(routed) = self.endpoint.route(now, &mut datagrams) {
            let reply = match routed {
                Routed::Connection(handle, run) => {
                    self.connections
                        .get_mut(&handle)
                        .expect("a known connection")
                        .receive(now, run);
                    None
                }
                Routed::Incoming(incoming) => self.admit(now, incoming),
                Routed::Reply(reply) => Some(reply),
                _ => None,
            };
            if let Some(Reply {
                addresses, data, ..
            }) = reply
            {
                out.send(
                    now,
                    Datagram {
                        from: addresses.local,
                        to: addresses.remote,
                        ecn: Ecn::NotEct,
                        data,
                    },
                );
            }
        }
        drop(datagrams);
        self.receive_buffer = buffer;
    }

    fn admit(&mut self, now: Instant, incoming: Incoming) -> Option<Reply> {
        match self.admission {
            Admission::Refuse => return Some(self.endpoint.refuse(incoming)),
            Admission::Validate if !incoming.remote_address_validated() => {
                return self.endpoint.retry(now, incoming).ok();
            }
            Admission::Hold => self.undecided.push(incoming),
            Admission::Accept | Admission::Validate => self
                .connections
                .extend([self.endpoint.accept(now, incoming)]),
        }
        None
    }

    /// Runs timers and sends all there is. Returns the next deadline.
    pub(crate) fn drive(&mut self, now: Instant, out: &mut Link) -> Option<Instant> {
        for (&handle, connection) in &mut self.connections {
            if connection.poll_timeout().is_some_and(|at| at <= now) {
                connection.handle_timeout(now);
            }
            self.endpoint.maintain(now, handle, connection);
            while let Some(transmit) = connection.poll_transmit(now, &mut self.buffer, 64) {
                if transmit.segment_size > self.local_mtu {
                    connection.on_too_large(now, &transmit);
                    continue;
                }
                let Addresses {
                    local: from,
                    remote: to,
                } = transmit.addresses;
                for data in self.buffer[..transmit.len].chunks(transmit.segment_size) {
                    out.send(
                        now,
                        Datagram {
                            from,
                            to,
                            ecn: transmit.ecn,
                            data: data.to_vec(),
                        },
                    );
                }
            }
            while let Some(event) = connection.poll_event() {
                if self.record_all_events
                    || !matches!(event, Event::Readable(_) | Event::Writable(_))
                {
                    self.events.push((handle, event));
                }
            }
            if connection.is_drained() {
                self.endpoint.remove(handle);
            }
        }
        self.connections
            .values()
            .filter_map(Connection::poll_timeout)
            .min()
    }
}
