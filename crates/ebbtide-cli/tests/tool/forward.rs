//! `forward` and `serve --allow`, with targets on loopback.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use serde_json::Value;
use socket2::{Domain, SockRef, Socket, Type};

use crate::support::proxy::Proxy;
use crate::support::relay::Relay;
use crate::support::{Home, MIB, Process, Server, assert_has, random, wait_for};

/// A server that allows one target, and a client that forwards TCP and UDP to it.
struct Forward {
    client: Process,
    server: Server,
    home: Home,
    ready: Value,
}

impl Forward {
    fn to(target: impl std::fmt::Display) -> Self {
        Self::by(target, |server| server.at(""))
    }

    fn by(target: impl std::fmt::Display, way: impl FnOnce(&Server) -> String) -> Self {
        Self::with(target, "", way)
    }

    fn with(
        target: impl std::fmt::Display,
        server_flags: &str,
        way: impl FnOnce(&Server) -> String,
    ) -> Self {
        let home = Home::new();
        home.ok("token token");
        let server = allowing(&home, format_args!("{target} {server_flags}"));
        let way = way(&server);
        let mut client = home.start(&format!(
            "forward {way} --token-file token -L 0:{target} -U 0:{target} --json"
        ));
        let ready = client.await_json();
        Self {
            client,
            server,
            home,
            ready,
        }
    }

    fn port(&self, index: usize) -> SocketAddr {
        self.ready["listen"][index]
            .as_str()
            .unwrap()
            .parse()
            .unwrap()
    }

    fn connect(&self) -> TcpStream {
        patient(TcpStream::connect(self.port(0)).unwrap())
    }

    fn udp(&self) -> UdpSocket {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.connect(self.port(1)).unwrap();
        socket
            .set_read_timeout(Some(Duration::from_millis(200)))
            .unwrap();
        socket
    }
}

fn allowing(home: &Home, target: impl std::fmt::Display) -> Server {
    home.server(&mut home.command(&format!("serve --token-file token --allow {target}")))
}

/// The deadline only keeps a hang from lasting for ever.
fn patient(stream: TcpStream) -> TcpStream {
    stream
        .set_read_timeout(Some(Duration::from_secs(180)))
        .unwrap();
    stream
}

fn listener() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    SockRef::from(&listener).listen(2048).unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

fn accept(listener: &TcpListener) -> TcpStream {
    patient(listener.accept().unwrap().0)
}

fn read_all(mut stream: &TcpStream) -> Result<Vec<u8>, ErrorKind> {
    let mut all = Vec::new();
    stream
        .read_to_end(&mut all)
        .map(|_| all)
        .map_err(|error| error.kind())
}

fn passes(mut from: &TcpStream, mut to: &TcpStream, data: &[u8]) {
    let mut arrived = vec![0; data.len()];
    from.write_all(data).unwrap();
    to.read_exact(&mut arrived).unwrap();
    assert_eq!(arrived, data);
}

fn reset(stream: TcpStream) {
    SockRef::from(&stream)
        .set_linger(Some(Duration::ZERO))
        .unwrap();
}

fn udp_echo() -> SocketAddr {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    let address = socket.local_addr().unwrap();
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok((length, from)) = socket.recv_from(&mut buffer) {
            _ = socket.send_to(&buffer[..length], from);
        }
    });
    address
}

/// Repeats the datagram, which a busy machine may drop.
fn echoes(socket: &UdpSocket, data: &[u8]) {
    let mut buffer = vec![0; 1 << 16];
    wait_for("an echo", || {
        socket.send(data).unwrap();
        std::iter::from_fn(|| {
            socket
                .recv(&mut buffer)
                .ok()
                .map(|length| buffer[..length] == *data)
        })
        .find(|is_same| *is_same)
    });
}

#[test]
fn an_http_download_arrives_whole_over_each_transport() {
    let (web, content) = (Home::new(), random(1, 3 * MIB));
    web.write("www/file", &content);
    let site = web.serve("");
    for transport in ["reverso", "v1", "tcpls"] {
        let target = format!("localhost:{}", site.address.port());
        let forward = Forward::by(target, |server| {
            format!("{} --transport {transport}", server.at(""))
        });
        assert_eq!(forward.ready["transport"], transport);
        assert!(forward.port(0).ip().is_loopback());
        let body = crate::support::wire::Client::new(&web, &site)
            .through(forward.port(0))
            .get("/file", &[])
            .body;
        assert!(body == content);
    }
}

#[test]
fn the_target_may_speak_first() {
    let (target, address) = listener();
    let forward = Forward::to(address);
    let (near, far) = (forward.connect(), accept(&target));
    passes(&far, &near, b"220 ready\r\n");
    passes(&near, &far, b"QUIT\r\n");
}

#[test]
fn a_half_close_is_passed_on_and_the_answer_still_comes_whole() {
    let (target, address) = listener();
    let forward = Forward::to(address);
    let (question, answer) = (random(1, 2 * MIB), random(2, 2 * MIB));
    for is_upload in [true, false] {
        let (near, far) = (forward.connect(), accept(&target));
        let (mut asker, mut answerer) = if is_upload { (near, far) } else { (far, near) };
        thread::scope(|scope| {
            scope.spawn(|| {
                assert!(read_all(&answerer).unwrap() == question);
                answerer.write_all(&answer).unwrap();
                drop(answerer);
            });
            asker.write_all(&question).unwrap();
            asker.shutdown(Shutdown::Write).unwrap();
            assert!(read_all(&asker).unwrap() == answer);
        });
    }
}

#[test]
fn a_reset_is_passed_on_as_a_reset() {
    let (target, address) = listener();
    let forward = Forward::to(address);
    for (by_target, after_half_close) in
        [(true, false), (false, false), (true, true), (false, true)]
    {
        let (near, far) = (forward.connect(), accept(&target));
        let (leaver, other) = if by_target { (far, near) } else { (near, far) };
        passes(&leaver, &other, b"part");
        if after_half_close {
            leaver.shutdown(Shutdown::Write).unwrap();
            assert_eq!(read_all(&other), Ok(Vec::new()));
            reset(leaver);
            wait_for("the reset", || other.take_error().unwrap());
        } else {
            reset(leaver);
            assert_eq!(read_all(&other), Err(ErrorKind::ConnectionReset));
        }
    }

    // Nor does the forwarder's death pass for the end of the data.
    let (near, far) = (forward.connect(), accept(&target));
    passes(&far, &near, b"part");
    forward.client.signal(Signal::KILL);
    assert_eq!(read_all(&near), Err(ErrorKind::ConnectionReset));
}

#[test]
fn a_thousand_connections_work_at_once_beside_a_stalled_one() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum,
            maximum,
        },
    )
    .unwrap();
    let (target, address) = listener();
    let forward = Forward::to(address);

    let (unread, mut flooding) = (forward.connect(), accept(&target));
    flooding
        .set_write_timeout(Some(Duration::from_millis(500)))
        .unwrap();
    let (block, mut flooded) = (random(1, MIB), 0);
    while let Ok(written) = flooding.write(&block[flooded % MIB..]) {
        flooded += written;
        assert!(flooded < 200 * MIB, "nothing holds the sender back");
    }

    let near: Vec<_> = (0..1000).map(|_| forward.connect()).collect();
    for (number, mut stream) in near.iter().enumerate() {
        stream.write_all(&random(number as u64, 3000)).unwrap();
        stream.shutdown(Shutdown::Write).unwrap();
    }
    let far: Vec<_> = near.iter().map(|_| accept(&target)).collect();
    for mut stream in far {
        stream.write_all(&read_all(&stream).unwrap()).unwrap();
    }
    for (number, stream) in near.iter().enumerate() {
        assert!(read_all(stream).unwrap() == random(number as u64, 3000));
    }

    drop(flooding);
    let held_back = read_all(&unread).unwrap();
    assert!(
        held_back.len() == flooded && held_back.chunks(MIB).all(|part| block.starts_with(part))
    );
}

#[test]
fn udp_of_any_size_is_echoed_to_its_own_sender() {
    for transport in ["v1 --max-udp-payload 1200", "tcpls"] {
        let forward = Forward::by(udp_echo(), |server| {
            format!("{} --transport {transport}", server.at(""))
        });
        let (one, two) = (forward.udp(), forward.udp());
        for size in [0, 1, 1100, 1472, 9000, 60_000, 65_507] {
            echoes(&one, &random(1, size));
            echoes(&two, &random(2, size));
        }
    }
}

#[test]
fn it_reconnects_to_a_restarted_server() {
    let (target, address) = listener();
    let mut relay = None;
    let forward = Forward::by(address, |server| relay.insert(Relay::to(server)).at(""));
    let (near, far) = (forward.connect(), accept(&target));
    passes(&near, &far, b"before");

    let successor = allowing(&forward.home, address);
    forward.server.process.signal(Signal::TERM);
    forward.client.await_message("reconnecting");
    // What is under way outlasts the goodbye.
    passes(&far, &near, b"during");
    relay.as_ref().unwrap().switch_to(&successor);
    passes(&forward.connect(), &accept(&target), b"after");
}

#[test]
fn udp_that_stops_getting_through_gives_way_to_tcpls_and_the_old_streams_return_with_it() {
    let (target, address) = listener();
    let (sender, ways) = mpsc::channel();
    let forward = Forward::by(address, |server| {
        // The relay's port must be free for TCP too. Until it listens, that refuses connections.
        let (relay, tcp) = wait_for("a port", || {
            let (relay, tcp) = (
                Relay::to(server),
                Socket::new(Domain::IPV4, Type::STREAM, None).unwrap(),
            );
            tcp.bind(&relay.address.into()).ok().map(|()| (relay, tcp))
        });
        let way = format!("{} --pin {}", relay.address, server.pin);
        sender.send((relay, tcp)).unwrap();
        way
    });
    assert_eq!(forward.ready["transport"], "reverso");
    let (relay, tcp) = ways.recv().unwrap();
    let (near, far) = (forward.connect(), accept(&target));
    passes(&near, &far, b"over QUIC");

    relay.cut_after(0);
    tcp.listen(16).unwrap();
    Proxy::default().serve(tcp.into(), forward.server.address);
    let waiting = forward.connect();
    forward.client.await_message("carrying on over TCPLS");
    passes(&waiting, &accept(&target), b"over TCPLS");
    forward.client.signal(Signal::USR1);
    forward.client.await_message("over tcpls: path 0");
    forward.client.await_message("limits sending to");

    relay.mend();
    passes(&near, &far, b"over QUIC again");
}

#[test]
fn a_revoked_token_ends_its_tunnels() {
    let (target, address) = listener();
    let forward = Forward::to(address);
    let (near, far) = (forward.connect(), accept(&target));
    passes(&near, &far, b"admitted");
    forward.home.write("token", "another");
    assert_eq!(read_all(&near), Err(ErrorKind::ConnectionReset));
    assert_eq!(
        read_all(&forward.connect()),
        Err(ErrorKind::ConnectionReset)
    );
    forward
        .client
        .await_message("needs a valid token; give --token-file");
}

#[test]
fn a_target_that_refuses_gets_one_line_and_a_reset() {
    // Bound, so that no other test can take the port, but not listening.
    let closed = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    closed
        .bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into())
        .unwrap();
    let address = closed.local_addr().unwrap().as_socket().unwrap();
    let forward = Forward::to(address);
    assert_eq!(
        read_all(&forward.connect()),
        Err(ErrorKind::ConnectionReset)
    );
    let said = forward.client.stderr();
    let warnings: Vec<_> = said
        .lines()
        .filter(|line| line.starts_with("warning"))
        .collect();
    assert_eq!(warnings.len(), 1, "{said}");
    assert_has(warnings[0], &format!("{address} refused the connection"));

    closed.listen(1).unwrap();
    passes(&forward.connect(), &accept(&closed.into()), b"it is back");
}

#[test]
fn a_udp_target_that_refuses_is_named() {
    // A connected socket hears only its peer, so the system refuses everyone else.
    let deaf = UdpSocket::bind("127.0.0.1:0").unwrap();
    let address = deaf.local_addr().unwrap();
    deaf.connect(address).unwrap();
    let forward = Forward::to(address);
    let socket = forward.udp();
    wait_for("the warning", || {
        socket.send(b"anyone?").unwrap();
        forward
            .client
            .stderr()
            .contains(&format!("{address} refused"))
            .then_some(())
    });
}

#[test]
fn each_mistake_gets_one_clear_line() {
    let (home, (target, address)) = (Home::new(), listener());
    home.ok("token token");
    home.ok("token wrong");
    let server = allowing(&home, address);
    let (at, port) = (server.at(""), address.port());
    let forward = |flags: &str| format!("forward {at} --token-file token {flags}");
    let taken = UdpSocket::bind("127.0.0.1:0").unwrap();
    let taken = taken.local_addr().unwrap();
    for (kind, line, remedy) in [
        (
            "unauthorized",
            format!("forward {at} --token-file wrong -L 0:{address}"),
            "--token-file",
        ),
        (
            "unauthorized",
            format!("forward {at} -U 0:{address}"),
            "--token-file",
        ),
        (
            "unauthorized",
            forward(&format!("-L 0:localhost:{port}")),
            "--allow localhost:",
        ),
        (
            "unauthorized",
            forward(&format!("-U 0:{taken}")),
            "does not allow",
        ),
        (
            "listen",
            forward(&format!("-L {port}:{address}")),
            "stop what uses that port",
        ),
        (
            "listen",
            forward(&format!("-U {taken}:{address}")),
            "stop what uses that port",
        ),
        ("usage", forward(""), "--tcp"),
        ("usage", forward("-L 80"), "[ADDR:]PORT:HOST:PORT"),
        ("usage", format!("serve --allow {address}"), "--token-file"),
        (
            "usage",
            format!("serve --allow {address} --public"),
            "--token-file",
        ),
        (
            "usage",
            "serve --token-file token --allow localhost".into(),
            "a host and a port",
        ),
        (
            "usage",
            "vpn --serve --subnet 10.7.0.0/24".into(),
            "--token-file",
        ),
        ("usage", "vpn --serve --token-file token".into(), "--subnet"),
        (
            "usage",
            "vpn --serve --token-file token --subnet 10.7.0.0/31".into(),
            "no room",
        ),
    ] {
        assert_has(&home.fails(kind, &line), remedy);
    }
    target.set_nonblocking(true).unwrap();
    assert!(target.accept().is_err(), "the target was contacted");
}

#[test]
fn a_server_checks_each_tunnel_and_not_only_the_clients_first_question() {
    let ((target, address), (other, other_address)) = (listener(), listener());
    let mut relay = None;
    let forward = Forward::by(address, |server| relay.insert(Relay::to(server)).at(""));
    let stricter = allowing(&forward.home, other_address);
    forward.server.process.signal(Signal::TERM);
    forward.client.await_message("reconnecting");
    relay.as_ref().unwrap().switch_to(&stricter);
    assert_eq!(
        read_all(&forward.connect()),
        Err(ErrorKind::ConnectionReset)
    );
    forward
        .client
        .await_message(&format!("does not allow the target {address}"));
    for listener in [target, other] {
        listener.set_nonblocking(true).unwrap();
        assert!(listener.accept().is_err());
    }
}

#[cfg(feature = "plugins")]
#[test]
fn udp_is_forwarded_with_the_fec_plugin() {
    let flags = "--plugin fec:protect=all --max-udp-payload 1452";
    let forward = Forward::with(udp_echo(), flags, |server| {
        format!("{} {flags}", server.at(""))
    });
    assert_eq!(forward.ready["plugins"], serde_json::json!(["fec"]));
    let socket = forward.udp();
    for size in (0..1500).step_by(20) {
        echoes(&socket, &random(1, size));
    }
}
