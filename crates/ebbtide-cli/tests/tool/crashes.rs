//! SIGKILL at 100 random points, from the handshake to the final rename: 25 for each end of `get`
//! and of `put`.

use std::fs;
use std::time::Duration;

use crate::support::relay::Relay;
use crate::support::{Home, MIB, random, wait_for};

const SIZE: usize = MIB;

#[derive(Clone, Copy, PartialEq)]
enum Victim {
    Client,
    Server,
}

/// `line` copies the file in folder `from` into folder `to`.
fn kill_repeatedly(
    seed: u64,
    victim: Victim,
    from: &str,
    to: &str,
    line: impl Fn(&Relay) -> String,
) {
    let (home, mut rng) = (Home::new(), fastrand::Rng::with_seed(seed));
    let (copy, partial) = (format!("{to}/file"), format!("{to}/.file.ebbtide-part"));
    let mut server = home.serve_uploads();
    let relay = Relay::to(&server);
    let line = format!("{} --force --token-file token", line(&relay));
    let mut resumed = 0;
    for _ in 0..25 {
        let content = random(rng.u64(..), SIZE);
        home.write(format!("{from}/file"), &content);
        let old = rng.bool().then(|| b"old".to_vec());
        home.write(&copy, "old");
        if old.is_none() {
            fs::remove_file(home.path(&copy)).unwrap();
        }

        // Most of a run's steps are at its very start and its very end.
        relay.cut_after(match rng.u8(..5) {
            0 => rng.usize(1..20_000),
            1 => SIZE + rng.usize(..20_000),
            _ => rng.usize(1..SIZE),
        });
        let mut client = home.start(&line);
        wait_for("the chosen point", || {
            (relay.is_cut() || client.has_ended()).then_some(())
        });
        std::thread::sleep(Duration::from_micros(rng.u64(..3000)));
        if victim == Victim::Server {
            drop(server);
            server = home.serve_uploads();
            relay.switch_to(&server);
        }
        drop(client);

        let held = home.size(&partial).min(SIZE - 1);
        let found = fs::read(home.path(&copy)).ok();
        assert!(
            found == old || found.as_ref() == Some(&content),
            "a wrong file has the final name"
        );
        // A server that lives on may still finish a whole upload, which the rerun then repeats.
        let may_finish = to == "www" && victim == Victim::Client && held == SIZE - 1;
        relay.mend();
        let report = home.ok(&line);
        assert!(home.read(&copy) == content);
        assert_eq!(home.names(to), ["file"]);
        let moved = report["bytes"].as_u64().unwrap() as usize;
        assert!(
            moved <= SIZE - held || may_finish,
            "moved {moved} bytes with {held} held"
        );
        resumed += usize::from(report["files"][0]["status"] == "resumed");
    }
    assert!(resumed >= 5, "only {resumed} kills fell inside a transfer");
}

fn get(relay: &Relay) -> String {
    format!("get {} -o local/file", relay.at("/file"))
}

fn put(relay: &Relay) -> String {
    format!("put local/file {}", relay.at("/file"))
}

#[test]
fn get_survives_its_own_death() {
    kill_repeatedly(1, Victim::Client, "www", "local", get);
}

#[test]
fn get_survives_the_death_of_the_server() {
    kill_repeatedly(2, Victim::Server, "www", "local", get);
}

#[test]
fn put_survives_its_own_death() {
    kill_repeatedly(3, Victim::Client, "local", "www", put);
}

#[test]
fn put_survives_the_death_of_the_server() {
    kill_repeatedly(4, Victim::Server, "local", "www", put);
}
