//! Counts a QUIC handshake's datagrams and round trips. The ends take turns in memory, on a clock of
//! their own, since on loopback their flights would blur into each other.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant, SystemTime};

use ebbtide_proto::{
    Addresses, ClientConfig, Connection, ConnectionHandle, Datagrams, Ecn, Endpoint,
    EndpointConfig, Routed, ServerConfig,
};
use serde::Serialize;

use super::rig::SERVER_NAME;
use crate::protocol::BoxError;

const ONE_WAY: Duration = Duration::from_millis(10);
const MAX_ROUND_TRIPS: u32 = 32;

/// Until the client has completed the handshake and sent its last flight.
#[derive(Clone, Copy, Default, Serialize)]
pub(super) struct Flights {
    pub(super) client_datagrams: usize,
    pub(super) server_datagrams: usize,
    pub(super) round_trips: u32,
}

impl Flights {
    pub(super) fn count(client: &ClientConfig, server: &ServerConfig) -> Result<Self, BoxError> {
        let mut now = Instant::now();
        let mut server = End::new(now, Some(server.clone()), [2, 1]);
        let (config, mut client) = (client.clone(), End::new(now, None, [1, 2]));
        let started = (client.endpoint).connect(now, config, client.addresses, SERVER_NAME)?;
        client.connection = Some(started);
        let mut flights = Self::default();
        while flights.round_trips < MAX_ROUND_TRIPS {
            let up = client.send(now);
            flights.client_datagrams += up.len();
            if let Some((_, connection)) = &client.connection {
                if let Some(error) = connection.close_reason() {
                    return Err(error.clone().into());
                } else if !connection.is_handshaking() {
                    return Ok(flights);
                }
            }
            now += ONE_WAY;
            server.receive(now, up);
            let down = server.send(now);
            flights.server_datagrams += down.len();
            now += ONE_WAY;
            client.receive(now, down);
            flights.round_trips += 1;
        }
        Err("the handshake does not end".into())
    }
}

struct End {
    endpoint: Endpoint,
    addresses: Addresses,
    connection: Option<(ConnectionHandle, Connection)>,
}

impl End {
    fn new(now: Instant, server: Option<ServerConfig>, ports: [u16; 2]) -> Self {
        let [local, remote] = ports.map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
        Self {
            endpoint: Endpoint::new(EndpointConfig::default(), server, now, SystemTime::now()),
            addresses: Addresses { local, remote },
            connection: None,
        }
    }

    fn send(&mut self, now: Instant) -> Vec<Vec<u8>> {
        let (mut flight, mut buffer) = (Vec::new(), [0; 1500]);
        if let Some((handle, connection)) = &mut self.connection {
            self.endpoint.maintain(now, *handle, connection);
            while let Some(transmit) = connection.poll_transmit(now, &mut buffer, 1) {
                flight.push(buffer[..transmit.len].to_vec());
            }
        }
        flight
    }

    fn receive(&mut self, now: Instant, flight: Vec<Vec<u8>>) {
        for mut data in flight {
            let mut datagram = Datagrams::new(self.addresses, Ecn::NotEct, &mut data, usize::MAX);
            match (
                self.endpoint.route(now, &mut datagram),
                &mut self.connection,
            ) {
                (Some(Routed::Connection(_, run)), Some((_, end))) => end.receive(now, run),
                (Some(Routed::Incoming(incoming)), connection) => {
                    *connection = Some(self.endpoint.accept(now, incoming));
                }
                _ => {}
            }
        }
    }
}
