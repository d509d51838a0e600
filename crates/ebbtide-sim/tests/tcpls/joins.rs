//! Who may join a session.

use std::time::Duration;

use ebbtide_proto::PathStatus;
use ebbtide_proto::rustls::{AlertDescription, Error};
use ebbtide_proto::tcpls::{Action, Notice, Purpose};

use crate::net::{Setup, route};
use crate::stock::{Rig, Stock, TCPLS, frame, join_frame};

/// Presents a token on a new connection, with the proof that `prove` makes for that.
fn join(
    rig: &mut Rig,
    alpn: &[u8],
    token: &[u8; 32],
    prove: impl FnOnce(&Stock, &Stock) -> Vec<u8>,
) -> bool {
    let (mut new, mut attempt) = Stock::knock(rig.now, &rig.endpoint, &[alpn]);
    let path = rig.server.paths().len() as u16;
    new.say(&join_frame(token, path, &prove(&rig.client, &new)));
    new.attempt(&mut attempt);
    assert!(matches!(attempt.purpose(), Some(Purpose::Join(_))));
    match rig.server.join(rig.now, attempt) {
        Ok(socket) => {
            new.exchange(rig.now, &mut rig.server, socket);
            let joined = [rig.client.proof(&new, 1, token, path), frame(&[0x24])].concat();
            assert!(new.heard.windows(joined.len()).any(|heard| heard == joined));
        }
        Err(refusal) => {
            new.hear(&refusal);
            assert_eq!(
                new.error,
                Some(Error::AlertReceived(AlertDescription::AccessDenied))
            );
        }
    }
    rig.server.paths().len() > path.into()
}

fn join_honestly(rig: &mut Rig, token: &[u8; 32]) -> bool {
    let path = rig.server.paths().len() as u16;
    join(rig, TCPLS, token, |first, new| {
        first.proof(new, 0, token, path)
    })
}

#[test]
fn a_token_works_once() {
    let mut rig = Rig::new(&Setup::new());
    let tokens = rig.client.tokens();
    assert_eq!(tokens.len(), 8);
    assert!(join_honestly(&mut rig, &tokens[3]));
    assert!(!join_honestly(&mut rig, &tokens[3]));
    assert!(join_honestly(&mut rig, &tokens[0]));
    rig.assert_works();
}

#[test]
fn an_expired_token_is_refused() {
    let mut rig =
        Rig::new(&Setup::new().tcpls(|config| config.token_lifetime(Duration::from_secs(4))));
    let old = rig.client.tokens();
    rig.now += Duration::from_secs(4);
    assert!(!join_honestly(&mut rig, &old[0]));
    rig.server.handle_timeout(rig.now);
    rig.assert_works();
    let new = rig.client.tokens()[old.len()];
    assert!(join_honestly(&mut rig, &new));
}

#[test]
fn a_token_of_another_session_is_refused() {
    let [mut ours, theirs] = [(); 2].map(|()| Rig::new(&Setup::new()));
    let (own, foreign) = (ours.client.tokens()[0], theirs.client.tokens()[0]);
    assert!(!join_honestly(&mut ours, &foreign));
    assert!(!join(&mut ours, TCPLS, &foreign, |_, new| theirs
        .client
        .proof(new, 0, &foreign, 1)));
    assert!(!join(&mut ours, TCPLS, &own, |_, new| theirs
        .client
        .proof(new, 0, &own, 1)));
    ours.assert_works();
}

#[test]
fn a_proof_is_of_no_use_on_another_connection_in_another_role_or_for_another_protocol() {
    let mut setup = Setup::new();
    setup.server.alpn(&[b"test", b"other"]);
    let mut rig = Rig::new(&setup);
    let token = rig.client.tokens()[0];
    // As a proxy that terminates TLS would pass it on.
    let (elsewhere, _) = Stock::knock(rig.now, &rig.endpoint, &[TCPLS]);
    assert!(!join(&mut rig, TCPLS, &token, |first, _| first
        .proof(&elsewhere, 0, &token, 1)));
    assert!(!join(&mut rig, TCPLS, &token, |first, new| first
        .proof(new, 1, &token, 1)));
    assert!(!join(&mut rig, b"tcpls1/other", &token, |first, new| first
        .proof(new, 0, &token, 1)));
    assert!(
        join_honestly(&mut rig, &token),
        "a failed attempt spent the token"
    );
    rig.assert_works();
}

#[test]
fn a_client_sends_nothing_to_a_server_that_cannot_prove_itself() {
    let mut net = Setup::new().connect(1);
    let now = net.now;
    let id = net
        .client()
        .open_path(now, route(1), PathStatus::Available)
        .unwrap();
    let Some(Action::Connect {
        socket, addresses, ..
    }) = net.client().poll_action()
    else {
        panic!("no connection was asked for");
    };
    net.client().on_connected(now, socket, addresses);
    // It has the right certificate, but not the session.
    let mut impostor = Stock::server(&[TCPLS]);
    impostor.exchange(now, net.client(), socket);
    impostor.say(&frame(&[0x22, 3, 0, 0]));
    impostor.say(&[vec![7; 32], frame(&[0x24])].concat());
    impostor.exchange(now, net.client(), socket);
    assert_eq!(
        impostor.heard.len(),
        join_frame(&[0; 32], 1, &[0; 32]).len()
    );
    assert!(
        matches!(net.client().poll_notice(), Some(Notice::JoinFailed(failed, _)) if failed == id)
    );
    assert_eq!(net.client().paths().len(), 1);
    assert_eq!(net.client().close_reason(), None);
}
