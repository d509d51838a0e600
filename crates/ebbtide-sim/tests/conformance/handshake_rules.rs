//! The rules for transport parameters and TLS that demand a connection error. Most need a peer
//! that is bare rustls, so the code is checked at the target and on the wire. Sections are
//! RFC 9000's unless another is named.

use ebbtide_proto::{ConnectionError, Side};
use ebbtide_sim::Admission;

use crate::peer::code::*;
use crate::peer::frame::{self, Frame};
use crate::peer::{BarePeer, Kind, Parameters, Rig, VERSIONS, every_target};

const BOTH: &[Side] = &[Side::Client, Side::Server];
const CLIENT: &[Side] = &[Side::Client];
const SERVER: &[Side] = &[Side::Server];

/// Checks that each of `targets` closes with `code` when its peer does `misdeed` in the handshake.
fn draws(code: u64, targets: &[Side], misdeed: impl Fn(&mut BarePeer<'_>)) {
    for (version, target) in every_target().filter(|(_, target)| targets.contains(target)) {
        let mut rig = Rig::new(version, target);
        let mut peer = BarePeer::new(&mut rig);
        misdeed(&mut peer);
        peer.handshake();
        rig.assert_closed(code);
    }
}

fn bad_parameters(targets: &[Side], change: impl Fn(&mut Parameters)) {
    draws(TRANSPORT_PARAMETER_ERROR, targets, |peer| {
        change(&mut peer.parameters)
    });
}

fn good_parameters(targets: &[Side], change: impl Fn(&mut Parameters)) {
    for (version, target) in every_target().filter(|(_, target)| targets.contains(target)) {
        Rig::new(version, target).connect_bare(|peer| change(&mut peer.parameters));
    }
}

fn tls_message(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[kind], &(body.len() as u32).to_be_bytes()[1..], body].concat()
}

/// Overwrites the one place in `flight` that holds `old`.
fn replace(flight: &mut [u8], old: &[u8], new: &[u8]) {
    let at = flight.windows(old.len()).position(|window| window == old);
    flight[at.expect("the bytes to replace")..][..new.len()].copy_from_slice(new);
}

/// A preferred address of the client's family that has no port, so that nobody moves to it.
fn preferred_address(id: &[u8]) -> Vec<u8> {
    [&[0; 24][..], &[id.len() as u8], id, &[7; 16]].concat()
}

/// §4.6, §7.4, §18.2, and draft-ietf-quic-ack-frequency §3
#[test]
fn a_parameter_out_of_range() {
    for (id, valid, invalid) in [
        (0x03, 1200, 1199),
        (0x08, 1 << 60, (1 << 60) + 1),
        (0x09, 1 << 60, (1 << 60) + 1),
        (0x0a, 20, 21),
        (0x0b, (1 << 14) - 1, 1 << 14),
        (0x0e, 2, 1),
        (0xff04_de1b, 25_000, 25_001),
    ] {
        good_parameters(BOTH, |parameters| parameters.set_number(id, valid));
        bad_parameters(BOTH, |parameters| parameters.set_number(id, invalid));
    }
}

/// §7.4, §18, RFC 9287 §3
#[test]
fn a_malformed_parameter() {
    for (id, value) in [
        (Parameters::MAX_DATA, &[][..]),
        (Parameters::MAX_DATA, &[0x40]),
        (Parameters::MAX_DATA, &[1, 1]),
        (Parameters::RESET_TOKEN, &[7; 15]),
        (Parameters::PREFERRED_ADDRESS, &[7; 40]),
        (Parameters::INITIAL_SOURCE_ID, &[7; 21]),
        (0x0c, &[0]),
        (0x2ab2, &[0]),
    ] {
        bad_parameters(BOTH, |parameters| parameters.set(id, value));
    }
    bad_parameters(BOTH, |parameters| parameters.tail = vec![27, 2, 0]);
}

/// §7.4
#[test]
fn a_parameter_sent_twice() {
    bad_parameters(BOTH, |parameters| {
        parameters.list.push(parameters.list[0].clone())
    });
}

/// §7.4.2
#[test]
fn an_unknown_parameter_is_ignored() {
    good_parameters(BOTH, |parameters| parameters.set(31 * 7 + 27, b"anything"));
}

/// §18.2
#[test]
fn a_servers_parameter_from_a_client() {
    for (id, value) in [
        (Parameters::ORIGINAL_DESTINATION_ID, vec![0; 8]),
        (Parameters::RESET_TOKEN, vec![7; 16]),
        (
            Parameters::PREFERRED_ADDRESS,
            preferred_address(b"other ID"),
        ),
        (Parameters::RETRY_SOURCE_ID, vec![0; 8]),
    ] {
        bad_parameters(SERVER, |parameters| parameters.set(id, &value));
    }
}

/// §18.2
#[test]
fn a_preferred_address_without_connection_ids() {
    let prefer = |parameters: &mut Parameters, id: &[u8]| {
        parameters.set(Parameters::PREFERRED_ADDRESS, &preferred_address(id));
    };
    good_parameters(CLIENT, |parameters| prefer(parameters, b"other ID"));
    bad_parameters(CLIENT, |parameters| prefer(parameters, b""));
    draws(TRANSPORT_PARAMETER_ERROR, CLIENT, |peer| {
        peer.use_empty_id();
        prefer(&mut peer.parameters, b"other ID");
    });
}

/// §7.3
#[test]
fn a_connection_id_that_is_missing_or_does_not_match() {
    for (id, targets) in [
        (Parameters::INITIAL_SOURCE_ID, BOTH),
        (Parameters::ORIGINAL_DESTINATION_ID, CLIENT),
    ] {
        bad_parameters(targets, |parameters| parameters.remove(id));
        bad_parameters(targets, |parameters| parameters.set(id, b"not that"));
    }
}

/// §7.3
#[test]
fn a_retry_that_the_parameters_contradict() {
    let retry = |peer: &mut BarePeer<'_>, claimed: Option<&[u8]>| {
        let rig = &mut peer.rig;
        let packet = rig.session.retry(rig.version, b"a server", b"token");
        rig.inject(packet);
        rig.wait(1);
        assert_eq!(rig.heard.last().unwrap().token, b"token");
        if let Some(id) = claimed {
            peer.parameters.set(Parameters::RETRY_SOURCE_ID, id);
        }
    };
    for version in VERSIONS {
        Rig::new(version, Side::Client).connect_bare(|peer| retry(peer, Some(b"a server")));
    }
    for claimed in [None, Some(&b"not that"[..])] {
        draws(TRANSPORT_PARAMETER_ERROR, CLIENT, |peer| {
            retry(peer, claimed)
        });
    }
    bad_parameters(CLIENT, |parameters| {
        parameters.set(Parameters::RETRY_SOURCE_ID, b"no retry")
    });
}

/// §7.4.1
#[test]
fn lower_limits_after_accepting_0_rtt() {
    for version in VERSIONS {
        for limit in (0x04..=0x09).chain([0x0e, 0x20]) {
            let mut rig = Rig::new(version, Side::Client);
            rig.sim.client_config.resumption(true).early_data(true);
            let mut first = BarePeer::new(&mut rig);
            first.allow_early_data();
            first.handshake();
            rig.close();

            let mut second = BarePeer::new(&mut rig);
            assert!(second.rig.target().has_early_keys());
            second.parameters.set_number(limit, (1 << 20) - 1);
            second.handshake();
            rig.assert_closed(PROTOCOL_VIOLATION);
        }
    }
}

/// §8.1.2. The server keeps no state, so only the client has a connection to report on.
#[test]
fn a_retry_token_that_has_expired() {
    for version in VERSIONS {
        let rig = Rig::new(version, Side::Server);
        let mut rig = rig.with(|c| c.handshake_timeout(None).max_idle_timeout(None));
        rig.sim.server.admission = Admission::Validate;
        rig.start();
        rig.sim.up.conditions.delay = std::time::Duration::from_secs(31);
        rig.wait(32_000);
        rig.assert_told(INVALID_TOKEN);
    }
}

/// §5.2.2
#[test]
fn a_refusal() {
    for version in VERSIONS {
        let mut rig = Rig::new(version, Side::Server);
        rig.sim.server.admission = Admission::Refuse;
        rig.real(Kind::OneRtt).assert_told(CONNECTION_REFUSED);
    }
}

/// §10.2.3
#[test]
fn an_applications_close_during_the_handshake_keeps_its_reason_private() {
    for (version, target) in every_target() {
        let mut rig = Rig::new(version, target).real(Kind::Initial);
        let now = rig.sim.now;
        rig.target().close(now, 77u32.into(), b"private");
        rig.wait(100);
        rig.assert_told(APPLICATION_ERROR);
        let closes = rig.frames(frame::TRANSPORT_CLOSE);
        assert!(closes.iter().all(|close| close.strings[0].is_empty()));
    }
}

/// RFC 9001 §4.1.3
#[test]
fn more_handshake_data_at_a_level_that_tls_has_left() {
    for version in VERSIONS {
        for (target, level, kind) in [
            (Side::Server, 0, Kind::Initial),
            (Side::Client, 0, Kind::Initial),
            (Side::Client, 1, Kind::Handshake),
        ] {
            let mut rig = Rig::new(version, target);
            let mut peer = BarePeer::new(&mut rig);
            peer.think();
            peer.flights[level + 1].clear();
            let (again, end) = (peer.flights[level].clone(), peer.flights[level].len());
            peer.speak();
            rig.send_in(kind, &[Frame::crypto(0, &again)]);
            assert_eq!(rig.target().close_reason(), None);
            rig.send_in(kind, &[Frame::crypto(end as u64, b"x")]);
            rig.assert_closed(PROTOCOL_VIOLATION);
        }
    }
}

/// RFC 9001 §4.1.3
#[test]
fn handshake_data_left_over_when_the_keys_change() {
    for extra in [vec![4], tls_message(4, b"a whole message")] {
        draws(PROTOCOL_VIOLATION, BOTH, |peer| {
            peer.think();
            peer.flights[0].extend(&extra);
            peer.flights[1].clear();
        });
        draws(PROTOCOL_VIOLATION, BOTH, |peer| {
            peer.prepare_finished();
            peer.flights[1].extend(&extra);
        });
    }
}

/// RFC 9001 §4.2
#[test]
fn a_tls_version_before_1_3() {
    draws(PROTOCOL_VERSION, SERVER, |peer| {
        peer.think();
        let offer = |minor| [0, 0x2b, 0, 3, 2, 3, minor];
        replace(&mut peer.flights[0], &offer(4), &offer(3));
    });
    draws(PROTOCOL_VERSION, CLIENT, |peer| {
        let hello = [&[3, 3][..], &[7; 32], &[0, 0xc0, 0x2b, 0]].concat();
        let frame = Frame::crypto(0, &tls_message(2, &hello));
        peer.rig.send_in(Kind::Initial, &[frame]);
    });
}

/// RFC 9001 §4.8
#[test]
fn a_tls_alert_becomes_an_error_code() {
    draws(DECRYPT_ERROR, BOTH, |peer| {
        peer.prepare_finished();
        *peer.flights[1].last_mut().unwrap() ^= 1;
    });
}

/// Checks that `message` draws `code` after the handshake.
fn afterwards(code: u64, targets: &[Side], message: &[u8]) {
    draws(code, targets, |peer| {
        peer.handshake();
        assert!(!peer.rig.target().is_handshaking());
        peer.flights[2].extend(message);
    });
}

/// RFC 9001 §4.4
#[test]
fn a_certificate_request_after_the_handshake() {
    let request = tls_message(13, &[1, 7, 0, 8, 0, 13, 0, 4, 0, 2, 8, 7]);
    afterwards(PROTOCOL_VIOLATION, CLIENT, &request);
}

/// RFC 9001 §4.6.1
#[test]
fn a_ticket_that_limits_early_data() {
    let (lifetime, age_add, nonce, ticket) = ([0, 0, 1, 0], [0; 4], [0], [0, 1, 7]);
    let early_data = [0, 8, 0, 42, 0, 4, 0, 0, 0x40, 0];
    let body = [&lifetime[..], &age_add, &nonce, &ticket, &early_data].concat();
    afterwards(PROTOCOL_VIOLATION, CLIENT, &tls_message(4, &body));
}

/// RFC 9001 §6
#[test]
fn a_tls_key_update() {
    afterwards(UNEXPECTED_MESSAGE, BOTH, &tls_message(24, &[0]));
}

/// RFC 9001 §8.1
#[test]
fn no_application_protocol_in_common() {
    let [none, ours, theirs]: [&[&[u8]]; 3] = [&[], &[b"ours"], &[b"theirs"]];
    for version in VERSIONS {
        for (client, server) in [(ours, theirs), (none, theirs), (ours, none)] {
            let mut rig = Rig::new(version, Side::Server);
            rig.sim.client_config.alpn(client);
            rig.sim.server_config.alpn(server);
            rig.real(Kind::OneRtt)
                .assert_closed(NO_APPLICATION_PROTOCOL);
        }
    }
}

/// RFC 9001 §8.1
#[test]
fn a_server_that_selects_no_protocol_or_one_not_offered() {
    let other = [&[0, 16, 0, 8, 0, 6, 5][..], b"other"].concat();
    for selection in [&[][..], &other] {
        for version in VERSIONS {
            let mut rig = Rig::new(version, Side::Client);
            rig.sim.client_config.alpn(&[b"ours"]);
            let mut peer = BarePeer::new(&mut rig);
            peer.agree_on(b"ours");
            peer.think();
            let parameters = peer.parameters.to_bytes();
            let extension = [0, 0x39, 0, parameters.len() as u8];
            let extensions = [selection, &extension, &parameters].concat();
            let body = [&[0, extensions.len() as u8][..], &extensions].concat();
            peer.flights[1] = tls_message(8, &body);
            peer.speak();
            rig.assert_closed(NO_APPLICATION_PROTOCOL);
        }
    }
}

/// RFC 9001 §8.2
#[test]
fn no_transport_parameters() {
    draws(MISSING_EXTENSION, SERVER, |peer| {
        peer.think();
        let parameters = peer.parameters.to_bytes();
        let extension = [&[0, 0x39, 0, parameters.len() as u8][..], &parameters].concat();
        replace(&mut peer.flights[0], &extension, &[0x7a, 0x7a]);
    });
    draws(MISSING_EXTENSION, CLIENT, |peer| {
        peer.think();
        peer.flights[1] = tls_message(8, &[0, 0]);
    });
}

/// RFC 9001 §8.4
#[test]
fn tls_compatibility_mode() {
    draws(PROTOCOL_VIOLATION, SERVER, |peer| {
        peer.think();
        let (version_and_random, rest) = peer.flights[0][4..].split_at(34);
        let body = [version_and_random, &[32], &[7; 32], &rest[1..]].concat();
        peer.flights[0] = tls_message(1, &body);
    });
}

/// §10.3.1. A token is the peer's choice, so it must not capture the packets of others.
#[test]
fn a_reset_token_ends_only_its_own_connection() {
    for version in VERSIONS {
        let mut rig = Rig::new(version, Side::Server).bare();
        let mut new_id = Frame::new_connection_id(1, 1, b"other ID");
        new_id.strings[2] = vec![0; 16];
        rig.send(&[new_id]);

        // Some clients fill their first datagram with zeros.
        rig.sim.up.tap(|datagram| {
            if datagram.data[0] & 0x80 != 0 && datagram.data.len() >= 1200 {
                datagram.data.extend([0; 16]);
            }
            true
        });
        rig.sim.connect();
        rig.assert_open();
        rig.inject([vec![0x40; 30], vec![0; 16]].concat());
        rig.wait(1);
        assert_eq!(rig.target().close_reason(), Some(&ConnectionError::Reset));
    }
}

/// §10.3.1: the connection drains, so the resets that its other packets drew get no answer.
#[test]
fn nothing_is_sent_after_a_stateless_reset() {
    for (version, target) in every_target() {
        let mut rig = Rig::new(version, target).bare();
        let mut new_id = Frame::new_connection_id(1, 1, b"other ID");
        new_id.strings[2] = vec![7; 16];
        rig.send(&[new_id]);
        rig.wait(30);
        for link in [&mut rig.sim.up, &mut rig.sim.down] {
            link.tap(|_| panic!("the target sent something"));
        }
        for _ in 0..3 {
            rig.inject([vec![0x40; 30], vec![7; 16]].concat());
            rig.wait(1);
            assert_eq!(rig.target().close_reason(), Some(&ConnectionError::Reset));
        }
        rig.wait(5000);
        assert!(rig.target().is_drained());
    }
}
