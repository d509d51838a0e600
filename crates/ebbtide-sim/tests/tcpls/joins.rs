//! Who may join a session.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use ebbtide_proto::internal::tcpls::{Action, Purpose};
use ebbtide_proto::rustls::{self, AlertDescription, Error};
use ebbtide_proto::tcpls::Notice;

use ebbtide_proto::{PathStatus, ServerConfig};
use ebbtide_sim::Identity;

use crate::net::{Setup, route};
use crate::stock::{self, Rig, Stock, TCPLS, frame, join_frame};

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

#[test]
fn a_join_that_meets_plain_tls_fails_alone() {
    let mut net = Setup::new().connect(2);
    let now = net.now;
    net.client()
        .open_path(now, route(1), PathStatus::Available)
        .unwrap();
    let Some(Action::Connect {
        socket, addresses, ..
    }) = net.client().poll_action()
    else {
        panic!("no connection was asked for");
    };
    net.client().on_connected(now, socket, addresses);
    let mut stranger = Stock::server(&[]);
    stranger.exchange(now, net.client(), socket);
    assert!(stranger.heard.is_empty());
    assert!(matches!(
        net.client().poll_notice(),
        Some(Notice::JoinFailed(..))
    ));
    assert_eq!(net.client().close_reason(), None);
}

#[test]
fn a_join_needs_the_client_certificate_of_its_session() {
    let users = [(); 2].map(|()| Identity::new(&rcgen::PKCS_ED25519, 0));
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(users.iter().map(|user| user.certificate.clone()));
    let verifier = rustls::server::WebPkiClientVerifier::builder_with_provider(
        roots.into(),
        stock::provider(),
    );
    let (server, mut setup) = (Identity::shared(), Setup::new());
    let tls = stock::server_builder().with_client_cert_verifier(verifier.build().unwrap());
    let tls = tls.with_single_cert(vec![server.certificate.clone()], server.key.clone_key());
    setup.server = ServerConfig::new(tls.unwrap().into()).unwrap();
    setup.server.alpn(&[b"test"]);
    let client = |user: &Identity| {
        let tls = stock::client_builder().with_root_certificates(server.roots());
        let mut tls = tls
            .with_client_auth_cert(vec![user.certificate.clone()], user.key.clone_key())
            .unwrap();
        tls.alpn_protocols = vec![TCPLS.into()];
        Stock::configured(&tls.into())
    };
    let mut rig = Rig::with(&setup, client(&users[0]));
    let token = rig.client.tokens()[0];
    for (user, is_admitted) in [(&users[1], false), (&users[0], true)] {
        let (mut new, mut attempt) = (client(user), stock::attempt(rig.now, &rig.endpoint));
        new.attempt(&mut attempt);
        new.say(&join_frame(
            &token,
            1,
            &rig.client.proof(&new, 0, &token, 1),
        ));
        new.attempt(&mut attempt);
        assert!(matches!(attempt.purpose(), Some(Purpose::Join(_))));
        assert_eq!(rig.server.join(rig.now, attempt).is_ok(), is_admitted);
    }
}

#[test]
fn a_join_is_not_taken_as_early_data() {
    let mut setup = Setup::new();
    setup.server.early_data(true);
    let mut tls = stock::client_builder()
        .with_root_certificates(Identity::shared().roots())
        .with_no_client_auth();
    (tls.alpn_protocols, tls.enable_early_data) = (vec![TCPLS.into()], true);
    let tls = Arc::new(tls);
    let rig = Rig::with(&setup, Stock::configured(&tls));
    let (mut new, mut attempt) = (
        Stock::configured(&tls),
        stock::attempt(rig.now, &rig.endpoint),
    );
    let rustls::Connection::Client(client) = &mut new.tls else {
        panic!("not a client");
    };
    let join = join_frame(&rig.client.tokens()[0], 1, &[0; 32]);
    client.early_data().unwrap().write_all(&join).unwrap();
    new.attempt(&mut attempt);
    assert_eq!(attempt.purpose(), None);
}
