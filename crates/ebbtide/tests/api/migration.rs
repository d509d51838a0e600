//! Connections that change address.

use std::net::UdpSocket;

use ebbtide::MigrateError;

use crate::faulty::{Fate, Faulty};
use crate::support::*;

#[test]
fn a_transfer_carries_on_through_rebinds() {
    run(async {
        for version in VERSIONS {
            let setup = Setup::new().version(version);
            let client = setup.client_at(V4);
            let pair = Pair::between(&client, &setup.server_at(V4)).await;
            pair.exchange(10).await;
            for at in [V4, DUAL, V4] {
                tokio::join!(pair.exchange(2 * MIB), async {
                    tick().await;
                    client.rebind(bind(at)).unwrap();
                });
                pair.exchange(10).await;
                assert_eq!(pair.server.remote_address(), port_at("127.0.0.1", &client));
            }
        }
    });
}

#[test]
fn a_rebind_during_the_handshake_does_not_break_it() {
    run(async {
        for accepted_first in [false, true] {
            let setup = Setup::new();
            let (client, server) = (setup.client_at(V4), setup.server_at(V4));
            let connecting = client.connect(server.local_addr().unwrap(), "localhost");
            let accepting = server.accept().await.unwrap().accept().unwrap();
            let mut connecting = connecting.unwrap();
            let early = match accepted_first {
                true => Some((&mut connecting).await.unwrap()),
                false => None,
            };
            client.rebind(bind(V4)).unwrap();
            let client = match early {
                Some(connection) => connection,
                None => connecting.await.unwrap(),
            };
            let server = accepting.await.unwrap();
            Pair { client, server }.exchange(KIB).await;
        }
    });
}

#[test]
fn a_rebind_leaves_behind_the_peers_that_it_cannot_reach() {
    run(async {
        let setup = Setup::new();
        let client = setup.client_at(V4);
        let pair = Pair::between(&client, &setup.server_at(V4)).await;
        client.rebind(bind(V6)).unwrap();
        pair.exchange(KIB).await;
        // This closes the socket that the connection stayed on.
        client.rebind(bind(V4)).unwrap();
        pair.exchange(KIB).await;
        assert_eq!(pair.server.remote_address(), client.local_addr().unwrap());
    });
}

#[test]
fn one_connection_migrates_under_load_and_its_sibling_stays() {
    run(async {
        for version in VERSIONS {
            let setup = Setup::new().version(version);
            let (client, server) = (setup.client_at(V4), setup.server_at(V4));
            let sibling = Pair::between(&client, &server).await;
            let pair = Pair::between(&client, &server).await;
            // More moves than the peer has connection IDs to spare.
            for _ in 0..8 {
                let socket = bind(V4);
                let address = socket.local_addr().unwrap();
                let (moved, ()) = tokio::join!(pair.client.migrate(socket), pair.exchange(MIB));
                moved.unwrap();
                pair.exchange(10).await;
                // The old path may overlap the new one for a while.
                until(|| pair.server.remote_address() == address).await;
            }
            sibling.exchange(10).await;
            assert_eq!(
                sibling.server.remote_address(),
                client.local_addr().unwrap()
            );
        }
    });
}

#[test]
fn migrations_at_the_same_time_take_turns() {
    run(async {
        let pair = Setup::new().pair().await;
        let moves = [(); 3].map(|()| {
            let client = pair.client.clone();
            tokio::spawn(async move { client.migrate(bind(V4)).await })
        });
        for one in moves {
            one.await.unwrap().unwrap();
        }
        pair.exchange(KIB).await;
        assert_eq!(pair.client.stats().migrations, 3);
    });
}

#[test]
fn a_migration_that_gets_no_answer_leaves_the_connection_where_it_was() {
    run(async {
        let setup = Setup::new().transport(|c| c.initial_rtt(std::time::Duration::from_millis(5)));
        let (client, socket) = (setup.client_at(V4), Faulty::new());
        let pair = Pair::between(&client, &setup.endpoint_on(&socket)).await;
        let home = client.local_addr().unwrap();
        socket.set_rule(move |outgoing| match outgoing.destination == home {
            true => Fate::Sent,
            false => Fate::Lost,
        });
        for at in [V4, V6] {
            let outcome = pair.client.migrate(bind(at)).await;
            assert!(
                matches!(outcome, Err(MigrateError::Unreachable)),
                "{outcome:?}"
            );
            pair.exchange(KIB).await;
            assert_eq!(pair.server.remote_address(), home);
        }

        // Nor does one wait for ever if a rebind overtakes it.
        let connection = pair.client.clone();
        let overtaken = parked(async move { connection.migrate(bind(V4)).await }).await;
        client.rebind(bind(V4)).unwrap();
        assert!(matches!(
            overtaken.await.unwrap(),
            Err(MigrateError::Unreachable)
        ));
    });
}

#[test]
fn a_forbidden_migration_fails_and_frees_its_socket() {
    run(async {
        let mut setup = Setup::new();
        setup.server.migration(false);
        let pair = setup.pair().await;
        for end in [&pair.client, &pair.server] {
            let socket = bind(V4);
            let address = socket.local_addr().unwrap();
            assert!(matches!(
                end.migrate(socket).await,
                Err(MigrateError::NotAllowed)
            ));
            until(|| UdpSocket::bind(address).is_ok()).await;
        }
    });
}

#[test]
fn a_migrated_connections_socket_closes_with_it() {
    run(async {
        let setup = Setup::new();
        let client = setup.client_at(V4);
        let pair = Pair::between(&client, &setup.server_at(V4)).await;
        let socket = bind(V4);
        let address = socket.local_addr().unwrap();
        pair.client.migrate(socket).await.unwrap();
        assert!(UdpSocket::bind(address).is_err());
        pair.client.close(code(0), b"");
        until(|| UdpSocket::bind(address).is_ok()).await;
    });
}

#[test]
fn clients_move_to_a_preferred_address_on_an_added_socket() {
    run(async {
        for version in VERSIONS {
            let (mut setup, socket) = (Setup::new().version(version), bind(V4));
            setup.server.preferred_address(socket.local_addr().unwrap());
            let server = setup.server_at(V4);
            let preferred = server.add_socket(socket).unwrap();
            let pair = Pair::between(&setup.client_at(V4), &server).await;
            until(|| pair.client.remote_address() == preferred).await;
            until(|| pair.server.stats().paths[0].local == preferred).await;
            pair.exchange(MIB).await;
        }
    });
}

#[test]
fn an_added_socket_brings_its_family_to_either_role() {
    run(async {
        let setup = Setup::new();
        let (client, server) = (setup.client_at(V4), setup.server_at(V4));
        let from = client.add_socket(bind(V6)).unwrap();
        let to = server.add_socket(bind(V6)).unwrap();
        let pair = Pair::via(&client, &server, to).await;
        assert_eq!(pair.server.remote_address(), from);
        pair.exchange(KIB).await;
        Pair::between(&client, &server).await.exchange(KIB).await;
    });
}
