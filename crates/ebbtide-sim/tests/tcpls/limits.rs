//! A session at its bounds. The figures are those of `ebbtide-proto`'s `limits.rs`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ebbtide_proto::internal::tcpls::SocketId;
use ebbtide_proto::rustls::{self, server::ProducesTickets};
use ebbtide_proto::tcpls::{Notice, OptionError, TcpOption};
use ebbtide_proto::{ConnectionError, PathStatus, Side, WhenFull};
use ebbtide_sim::Identity;

use crate::net::{Fault, Net, Setup, ms, route};
use crate::options::send;
use crate::plain::{dial, lenient};
use crate::rules::message;
use crate::stock::{Rig, Stock, server_builder};
use crate::traffic::noise;

#[track_caller]
fn assert_about(time: Duration, seconds: f64) {
    assert!((time.as_secs_f64() - seconds).abs() < 0.1, "{time:?}");
}

fn until_lost(net: &mut Net) -> Duration {
    let is_loss = |notice: &Notice| matches!(notice, Notice::Lost(..));
    net.until("the loss", |net| net.count(Side::Client, is_loss) > 0)
}

#[test]
fn a_hello_in_records_of_one_byte_is_cut_off() {
    let now = Instant::now();
    let mut client = dial(now, &Setup::new());
    let hello = [2, 0, 0xff, 0xff].into_iter().chain([0; 60_000]);
    let is_open = |byte: &u8| {
        client.receive(now, SocketId::FIRST, &mut [22, 3, 3, 0, 1, *byte]);
        client.close_reason().is_none()
    };
    assert_eq!(hello.take_while(is_open).count(), (256 << 10) / 6 + 1);
}

/// Issues tickets of one size.
#[derive(Debug)]
struct Tickets(usize);

impl ProducesTickets for Tickets {
    fn enabled(&self) -> bool {
        true
    }

    fn lifetime(&self) -> u32 {
        60
    }

    fn encrypt(&self, _: &[u8]) -> Option<Vec<u8>> {
        Some(vec![7; self.0])
    }

    fn decrypt(&self, _: &[u8]) -> Option<Vec<u8>> {
        None
    }
}

#[test]
fn an_oversized_ticket_is_refused() {
    for (size, is_taken) in [(65_000, true), (65_535, false)] {
        let Identity { certificate, key } = Identity::shared();
        let config = server_builder().with_no_client_auth();
        let config = config.with_single_cert(vec![certificate.clone()], key.clone_key());
        let mut config = config.unwrap();
        config.ticketer = Arc::new(Tickets(size));
        let mut server = Stock::new(rustls::ServerConnection::new(config.into()).unwrap().into());
        let now = Instant::now();
        let mut client = dial(now, &lenient());
        (0..2).for_each(|_| _ = server.exchange(now, &mut client, SocketId::FIRST));
        assert!(!server.tls.is_handshaking());
        assert_eq!(client.close_reason().is_none(), is_taken);
    }
}

#[test]
fn a_sender_that_hears_no_acknowledgement_stops_and_later_goes_on() {
    const SENT: usize = 140_000;
    let mut net = Setup::new()
        .transport(|config| {
            config
                .datagram_send_buffer(8 << 20)
                .datagram_receive_buffer(8 << 20)
        })
        .connect(1);
    net.wires[0].deaf = Some(Side::Server);
    for _ in 0..SENT {
        let queued = net
            .server()
            .send_datagram("x".into(), WhenFull::DropOldest, None);
        queued.unwrap();
    }
    let arrivals = |net: &mut Net| {
        net.wait(ms(500));
        std::iter::from_fn(|| net.client().read_datagram()).count()
    };
    let before = arrivals(&mut net);
    // The record that fills the ledger is still completed.
    assert!((131_000..SENT - 1000).contains(&before), "{before}");
    net.wires[0].deaf = None;
    assert_eq!(before + arrivals(&mut net), SENT);
}

#[test]
fn options_go_up_to_their_sizes() {
    let mut net = Setup::new().connect(2);
    let name = |len| TcpOption::Congestion("a".repeat(len));
    let program = |len| TcpOption::Program(noise(len));
    for (largest, larger) in [(name(15), name(16)), (program(256_000), program(256_001))] {
        let answer = send(&mut net, &largest, Ok(()));
        assert!(
            matches!(answer, Err(OptionError::Declined(_))),
            "{answer:?}"
        );
        assert_eq!(send(&mut net, &larger, Ok(())), Err(OptionError::TooLarge));
    }
}

#[test]
fn no_setting_gives_a_client_more_than_32_tokens() {
    let rig = Rig::new(&Setup::new().tcpls(|config| config.join_tokens(1000)));
    assert_eq!(rig.client.tokens().len(), 32);
}

#[test]
fn a_peers_user_timeout_is_kept_within_reason() {
    for (asked, granted) in [
        (&[0][..], ms(100)),
        (&[0xff; 8], Duration::from_secs(1 << 30)),
    ] {
        let mut rig = Rig::new(&Setup::new());
        rig.client.say(&message(0, &[&[6, 0], asked].concat()));
        rig.exchange();
        let option = TcpOption::UserTimeout(granted);
        assert_eq!(
            rig.server.poll_notice(),
            Some(Notice::OptionReceived(option, Ok(())))
        );
        assert!(rig.server.poll_timeout() > Some(rig.now));
    }
}

#[test]
fn silence_loses_a_connection_sooner_if_there_is_another() {
    for (has_other, seconds) in [(false, 10.0), (true, 1.0)] {
        let mut net = Setup::new().connect(3);
        if has_other {
            net.open(1, PathStatus::Backup);
        }
        net.dark = vec![0];
        assert_about(until_lost(&mut net), seconds);
    }
}

#[test]
fn a_join_that_gets_no_answer_fails_in_four_seconds() {
    let mut net = Setup::new().connect(4);
    let now = net.now;
    net.dark = vec![1];
    net.client()
        .open_path(now, route(1), PathStatus::Backup)
        .unwrap();
    let is_failure = |notice: &Notice| matches!(notice, Notice::JoinFailed(..));
    let waited = net.until("the failure", |net| net.count(Side::Client, is_failure) > 0);
    assert_about(waited, 4.0);
}

#[test]
fn three_refused_joins_end_a_session() {
    let mut net = Setup::new().connect(5);
    net.sessions[1] = None;
    net.wires[0].fault = Some((Side::Client, 0, Fault::Reset));
    assert_eq!(net.ending(Side::Client), ConnectionError::Reset);
    assert_eq!(net.wires.len(), 1 + 3);
}

#[test]
fn a_session_outlives_its_last_connection_by_a_minute() {
    let setup = Setup::new().transport(|config| config.max_idle_timeout(None));
    let mut net = setup.connect(6);
    net.dark = vec![0];
    until_lost(&mut net);
    let lost = net.now;
    net.wait(ms(1000));
    assert!(matches!(
        net.ending(Side::Client),
        ConnectionError::TimedOut(_)
    ));
    assert_about(net.now - lost, 60.0);
}
