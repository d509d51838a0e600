//! Offers that a client must turn down, while its download goes on.

use std::time::{Duration, SystemTime};

use ebbtide_plugin::internal::{Attestation, Root, SigningKey, Tree};
use ebbtide_plugin::shipped;
use ebbtide_plugin::trust::{Binding, Digest};
use serde_json::json;

use super::mock::{CONTENT, Mock, Offer};
use crate::support::{Home, assert_has, wait_for};

const SERVER: &str = "at fault: the server, which offered it";

/// A client that requires `a & (b | c)`, and the keys of a, b, c and a validator that it does not know.
struct Client {
    home: Home,
    keys: [SigningKey; 4],
    now: SystemTime,
}

fn code() -> &'static [u8] {
    shipped::get("scheduler").unwrap()
}

impl Client {
    fn new() -> Self {
        let (home, keys) = (
            Home::new(),
            [(); 4].map(|()| SigningKey::generate().unwrap()),
        );
        let mut policy =
            "require = 'a & (b | c)'\ncache = 'cache'\nmax_plugin_bytes = 100000\n".to_owned();
        for (key, name) in keys.iter().zip(["a", "b", "c"]) {
            policy += &format!("validators.{name}.key = '{}'\n", key.public());
        }
        home.write("policy.toml", policy);
        let now = SystemTime::now();
        Self { home, keys, now }
    }

    /// Plugin `p`, with these validators' proofs for `name`. Each epoch has a tree of its own, and
    /// all but the first are young.
    fn offer(&self, validators: &[usize], epoch: u64, name: &str) -> Offer {
        let age = Duration::from_secs(if epoch == 1 { 90_000 } else { 0 });
        let prove = |validator: &usize| {
            let names = ["p", "q", &format!("e{epoch}")].map(|name| name.parse().unwrap());
            let key = &self.keys[*validator];
            let tree = Tree::new(key.public(), names.map(|name| Binding::new(name, code())));
            let root = key.sign(Root::new(epoch, self.now - age, &tree));
            Attestation::new(&name.parse().unwrap(), &root, &tree)
        };
        Offer {
            name: "p".into(),
            hash: Digest::of(code()),
            size: code().len() as u32,
            proofs: validators.iter().map(prove).collect(),
            code: Some(code().into()),
        }
    }

    fn line(server: &Mock) -> String {
        let flags = "--insecure --force --json --plugin-policy policy.toml";
        format!("get https://{}/file {flags}", server.address)
    }

    /// Downloads without any plugin in use, and returns what the client said.
    #[track_caller]
    fn get(&self, offer: Offer) -> String {
        let server = Mock::start(offer);
        let outcome = self.home.run(&Self::line(&server));
        assert_eq!(outcome.ok()["plugins"], json!([]));
        assert_eq!(self.home.text("file"), CONTENT);
        outcome.stderr
    }

    #[track_caller]
    fn refuses(&self, offer: Offer, cause: &str) {
        let said = self.get(offer);
        assert_has(&said, cause);
        assert_has(&said, SERVER);
        assert_eq!(self.home.names("cache/plugins"), [""; 0]);
    }
}

#[test]
fn wrong_code_is_refused() {
    let client = Client::new();
    let good = client.offer(&[0, 1], 2, "p");
    let mut altered = code().to_vec();
    *altered.last_mut().unwrap() ^= 1;
    let (hash, code) = (Digest::of(&altered), Some(altered));
    client.refuses(
        Offer {
            code: code.clone(),
            ..good.clone()
        },
        "its code was altered",
    );
    client.refuses(
        Offer {
            code,
            hash,
            ..good.clone()
        },
        "its code was altered",
    );
    client.refuses(
        Offer {
            size: 100_001,
            ..good.clone()
        },
        "it is oversized: 100001 bytes",
    );
    let code = Some(crate::support::random(1, 102_000));
    client.refuses(
        Offer {
            code,
            ..good.clone()
        },
        "it is oversized",
    );
    client.refuses(
        Offer {
            code: Some(vec![0; 20 << 20]),
            ..good
        },
        "it is a decompression bomb",
    );
}

#[test]
fn wrong_proofs_are_refused() {
    let client = Client::new();
    let mut other = client.offer(&[0, 1], 2, "q");
    client.refuses(other.clone(), "validator a's proof is for another name, q");
    let mut relabelled = client.offer(&[0, 1], 3, "p").proofs;
    relabelled
        .iter_mut()
        .zip(&other.proofs)
        .for_each(|(new, old)| new.root = old.root.clone());
    other.proofs = relabelled;
    client.refuses(other, "does not lead from this name to validator a's root");
    client.refuses(
        client.offer(&[0, 1], 1, "p"),
        "validator a's epoch 1 is stale",
    );
    let unknown = format!("from an unknown validator, {}", client.keys[3].public());
    client.refuses(client.offer(&[3], 2, "p"), &unknown);
    client.refuses(
        client.offer(&[0], 3, "p"),
        "a & (b | c) is unmet: it has proofs from a only",
    );
    client.refuses(
        client.offer(&[0, 1], 2, "p"),
        "rolled back to validator a's epoch 2",
    );
}

#[test]
fn a_name_cannot_leave_the_cache_or_steer_the_terminal() {
    let client = Client::new();
    for (name, shown) in [("../../p", "../../p"), ("/p\x1b[2J", r"/p\u{1b}[2J")] {
        let offer = Offer {
            name: name.into(),
            ..client.offer(&[0, 1], 2, "p")
        };
        client.refuses(
            offer,
            &format!("refused plugin {shown}: its name is unsafe"),
        );
    }
    assert_eq!(
        client.home.names(""),
        ["cache", "file", "policy.toml", "www"]
    );
}

#[test]
fn a_damaged_cache_file_is_refused_and_replaced() {
    let client = Client::new();
    let offer = client.offer(&[0, 2], 2, "p");
    assert_has(&client.get(offer.clone()), "received plugin p");
    let whole = client.home.text("cache/plugins/p.json");
    for damaged in [&whole[..100], &whole.replace("AGFzbQ", "AGFzcQ")] {
        client.home.write("cache/plugins/p.json", damaged);
        let said = client.get(offer.clone());
        assert_has(&said, "p.json is damaged");
        assert_has(&said, "at fault: this end's cache");
        assert!(client.home.text("cache/plugins/p.json") == whole);
    }
}

#[test]
fn a_plugin_that_never_comes_does_not_hold_the_download_up() {
    let client = Client::new();
    let server = Mock::start(Offer {
        code: None,
        ..client.offer(&[0, 1], 2, "p")
    });
    let get = client.home.start(&Client::line(&server));
    wait_for("the download", || {
        (client.home.size("file") == CONTENT.len()).then_some(())
    });
    drop(server);
    let outcome = get.wait();
    assert_eq!(outcome.ok()["plugins"], json!([]));
    assert_has(&outcome.stderr, "it did not arrive in full");
}
