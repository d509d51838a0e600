//! What a server does with a client that breaks the rules, or stretches them.

use ebbtide_proto::internal::tcpls::{Action, SocketId};
use ebbtide_proto::tcpls::Notice;
use ebbtide_proto::{ConnectionError, CryptoBackend, TransportErrorCode as Code};

use crate::net::Setup;
use crate::stock::{Rig, frame};

pub(crate) fn message(sequence: u16, body: &[u8]) -> Vec<u8> {
    [body, &frame(&[0x25, sequence, body.len() as u16])].concat()
}

fn verdict(rig: &Rig) -> Option<Code> {
    match rig.server.close_reason()? {
        ConnectionError::TransportError(error) => Some(error.code()),
        other => panic!("{other}"),
    }
}

#[test]
fn each_broken_rule_ends_the_session_with_its_code() {
    for (record, code) in [
        (frame(&[0x20, 5000, 0]), Code::PROTOCOL_VIOLATION),
        (frame(&[0x20, 1]), Code::FRAME_ENCODING_ERROR),
        (frame(&[0x2f]), Code::FRAME_ENCODING_ERROR),
        (frame(&[0x22, 1, 0, 0]), Code::PROTOCOL_VIOLATION),
        (frame(&[0x1e]), Code::PROTOCOL_VIOLATION),
        (frame(&[0x08, 4000]), Code::STREAM_LIMIT_ERROR),
        (message(0, &[99]), Code::FRAME_ENCODING_ERROR),
        (message(0, &[2, 0]), Code::PROTOCOL_VIOLATION),
        (message(5000, &[5, 1]), Code::PROTOCOL_VIOLATION),
    ] {
        let mut rig = Rig::new(&Setup::new());
        rig.client.say(&record);
        rig.exchange();
        assert_eq!(verdict(&rig), Some(code), "{record:x?}");
        assert!(rig.client.has_heard_end);
    }
}

#[test]
fn a_peer_cannot_pile_up_answers_or_code() {
    for (body, count) in [(vec![6, 0, 63], 2000), (vec![8; 1000], 300)] {
        let mut rig = Rig::new(&Setup::new());
        (0..count).for_each(|sequence| rig.client.say(&message(sequence, &body)));
        rig.exchange();
        assert_eq!(verdict(&rig), Some(Code::PROTOCOL_VIOLATION));
        assert!(std::iter::from_fn(|| rig.server.poll_notice()).count() <= 64);
    }
}

#[test]
fn a_peer_that_acknowledges_nothing_gets_few_reports() {
    let mut rig = Rig::new(&Setup::new());
    for _ in 0..200 {
        rig.client.say(&frame(&[0x26]));
        rig.exchange();
    }
    // A report holds its sender's address, which nothing else does.
    let reports = rig
        .client
        .heard
        .windows(4)
        .filter(|bytes| *bytes == [10, 0, 0, 2]);
    assert_eq!(reports.count(), 64);
}

#[test]
fn too_many_gaps_cost_the_connection_but_not_the_session() {
    let mut rig = Rig::new(&Setup::new());
    (1..1000).for_each(|gap| {
        rig.client
            .say(&[vec![1], frame(&[0x0c, 0, 2 * gap])].concat())
    });
    assert!(rig.exchange().contains(&Action::Abort(SocketId::FIRST)));
    assert!(matches!(rig.server.poll_notice(), Some(Notice::Lost(..))));
    assert_eq!(verdict(&rig), None);
}

#[test]
fn a_false_hint_costs_a_copy_and_changes_no_byte() {
    let mut rig =
        Rig::new(&Setup::new().transport(|config| config.crypto_backend(CryptoBackend::AwsLc)));
    let data = |id, offset, byte| [vec![byte; 600], frame(&[0x0c, id, offset])].concat();
    let hint = |id, offset| frame(&[0x21, id, offset]);
    for record in [
        data(0, 0, 1),
        data(4, 0, 2),
        hint(0, 600),
        data(4, 600, 3),
        hint(0, 300),
        data(0, 600, 4),
    ] {
        rig.client.say(&record);
    }
    rig.exchange();
    for bytes in [[1, 4], [2, 3]] {
        let streams = rig.server.streams();
        let id = streams.accept(ebbtide_proto::Dir::Bi).unwrap();
        assert_eq!(
            streams.read_contiguous(id, 1200).unwrap(),
            bytes.map(|byte| [byte; 600]).concat()
        );
    }
    // Each record was copied, and the two that landed in the wrong stream were moved back first.
    assert_eq!(rig.server.stats().bytes_copied, (4 + 2) * 600);
}

#[test]
fn no_record_of_noise_causes_a_panic() {
    let (mut rng, setup) = (fastrand::Rng::with_seed(1), Setup::new());
    let (mut rig, mut ended) = (Rig::new(&setup), 0);
    for sequence in (0..20).cycle().take(600) {
        let small: Vec<u8> = (0..rng.usize(1..12)).map(|_| rng.u8(..13)).collect();
        let fields: Vec<u16> = small.iter().map(|field| (*field).into()).collect();
        rig.client.say(&match rng.u8(..3) {
            0 => message(sequence % 2, &small),
            _ => [frame(&fields), frame(&[rng.u16(..0x32)])].concat(),
        });
        rig.exchange();
        if rig.server.close_reason().is_some() {
            (rig, ended) = (Rig::new(&setup), ended + 1);
        }
    }
    assert!((100..600).contains(&ended), "{ended}");
}

#[test]
fn stock_rustls_follows_our_key_updates_and_we_follow_its() {
    let mut rig = Rig::new(&Setup::new());
    rig.server.force_key_update();
    rig.exchange();
    rig.client.tls.refresh_traffic_keys().unwrap();
    rig.assert_works();
    assert!(rig.server.stats().key_updates >= 3 && rig.client.error.is_none());
}
