//! Drives the sans-I/O core over blocking sockets: a client sends a greeting, and a server prints
//! it. Each has a thread and one connection.
//!
//! `cargo run -p ebbtide-proto --example std_socket`

use std::io::{self, ErrorKind, Write};
use std::net::UdpSocket;
use std::time::{Duration, Instant, SystemTime};

use ebbtide_proto::rustls::RootCertStore;
use ebbtide_proto::{
    Addresses, ClientConfig, Connection, ConnectionHandle, Datagrams, Dir, Ecn, Endpoint,
    EndpointConfig, Event, ReadError, Routed, ServerConfig, StreamId,
};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn main() -> Result {
    let identity = rcgen::generate_simple_self_signed(["localhost".into()])?;
    let certificate = identity.cert.der().clone();
    let mut roots = RootCertStore::empty();
    roots.add(certificate.clone())?;
    let config = ServerConfig::with_single_cert(vec![certificate], identity.signing_key.into())?;

    let (mut client, server) = (Host::new(None)?, Host::new(Some(config))?);
    let addresses = Addresses {
        local: client.socket.local_addr()?,
        remote: server.socket.local_addr()?,
    };
    let server = std::thread::spawn(|| server.run(print_streams));

    let config = ClientConfig::with_root_certificates(roots.into())?;
    let now = Instant::now();
    client.connection = Some(
        client
            .endpoint
            .connect(now, config, addresses, "localhost")?,
    );
    client.run(greet)?;
    server.join().map_err(|_| "the server panicked")?
}

fn greet(connection: &mut Connection, event: Event) -> Result {
    match event {
        Event::Connected => {
            let streams = connection.streams();
            let id = streams.open(Dir::Uni).ok_or("no stream is allowed")?;
            // A new stream has room for this much. A longer write goes on at `Event::Writable`.
            streams.write(id, b"hello without a runtime\n")?;
            streams.finish(id)?;
        }
        Event::Finished(_) => connection.close(Instant::now(), 0u32.into(), b"done"),
        _ => {}
    }
    Ok(())
}

fn print_streams(connection: &mut Connection, event: Event) -> Result {
    match event {
        Event::StreamOpened(dir) => {
            while let Some(id) = connection.streams().accept(dir) {
                print_stream(connection, id)?;
            }
        }
        Event::Readable(id) => print_stream(connection, id)?,
        Event::Closed(reason) => println!("server: {reason}"),
        _ => {}
    }
    Ok(())
}

/// Borrows the bytes where they were decrypted, and then frees them.
fn print_stream(connection: &mut Connection, id: StreamId) -> Result {
    let streams = connection.streams();
    loop {
        let bytes = match streams.fill(id) {
            Ok(Some(bytes)) => bytes,
            Ok(None) | Err(ReadError::Blocked | ReadError::ClosedStream) => return Ok(()),
            Err(error) => return Err(error.into()),
        };
        let len = io::stdout().write(bytes)?;
        streams.consume(id, len);
    }
}

struct Host {
    socket: UdpSocket,
    endpoint: Endpoint,
    connection: Option<(ConnectionHandle, Connection)>,
    buffer: Vec<u8>,
}

impl Host {
    fn new(server: Option<ServerConfig>) -> Result<Self> {
        let config = EndpointConfig::default();
        Ok(Self {
            socket: UdpSocket::bind("127.0.0.1:0")?,
            endpoint: Endpoint::new(config, server, Instant::now(), SystemTime::now()),
            connection: None,
            buffer: vec![0; 1 << 16],
        })
    }

    /// Runs until the connection has ended.
    fn run(mut self, on_event: fn(&mut Connection, Event) -> Result) -> Result {
        loop {
            let mut deadline = None;
            if let Some((handle, connection)) = &mut self.connection {
                let now = Instant::now();
                connection.handle_timeout(now);
                self.endpoint.maintain(now, *handle, connection);
                // Acting on an event may give something to send, and sending may give events.
                loop {
                    if let Some(event) = connection.poll_event() {
                        on_event(connection, event)?;
                    } else if let Some(out) = connection.poll_transmit(now, &mut self.buffer, 1) {
                        // A datagram that the socket refuses is as good as lost, and is recovered.
                        let datagram = &self.buffer[..out.len];
                        if let Err(error) = self.socket.send_to(datagram, out.addresses.remote) {
                            connection.on_send_error(error);
                        }
                    } else {
                        break;
                    }
                }
                if connection.is_drained() {
                    self.endpoint.remove(*handle);
                    return Ok(());
                }
                deadline = connection.poll_timeout();
            }
            self.receive(deadline)?;
        }
    }

    /// Handles one datagram, if it comes before `deadline`.
    fn receive(&mut self, deadline: Option<Instant>) -> Result {
        let wait = deadline.map(|at| at.saturating_duration_since(Instant::now()));
        self.socket
            .set_read_timeout(wait.map(|wait| wait.max(Duration::from_micros(1))))?;
        let (len, remote) = match self.socket.recv_from(&mut self.buffer) {
            Ok(received) => received,
            Err(error) => match error.kind() {
                // Windows reports an earlier datagram's ICMP error as a reset.
                ErrorKind::WouldBlock | ErrorKind::TimedOut | ErrorKind::ConnectionReset => {
                    return Ok(());
                }
                _ => return Err(error.into()),
            },
        };
        let (now, local) = (Instant::now(), self.socket.local_addr()?);
        let data = &mut self.buffer[..len];
        let mut datagrams = Datagrams::new(Addresses { local, remote }, Ecn::NotEct, data, len);
        while let Some(routed) = self.endpoint.route(now, &mut datagrams) {
            let reply = match (routed, &mut self.connection) {
                (Routed::Connection(_, run), Some((_, connection))) => {
                    connection.receive(now, run);
                    continue;
                }
                (Routed::Incoming(incoming), vacant @ None) => {
                    *vacant = Some(self.endpoint.accept(now, incoming));
                    continue;
                }
                (Routed::Incoming(incoming), Some(_)) => self.endpoint.refuse(incoming),
                (Routed::Reply(reply), _) => reply,
                _ => continue,
            };
            self.socket.send_to(&reply.data, reply.addresses.remote)?;
        }
        Ok(())
    }
}
