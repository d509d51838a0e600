//! What the `ebbtide` command parses: VPN packets and capsules, header fields, URLs and files.
//!
//! A binary has nothing to link to, so its files are included here, under the names by which they
//! know each other.

#![no_main]
#![allow(dead_code, unexpected_cfgs)]

extern crate self as ebbtide_plugin;

#[path = "../../../crates/ebbtide-cli/src/client/url.rs"]
mod client;
#[path = "../../../crates/ebbtide-cli/src/serve/conditions.rs"]
mod conditions;
#[path = "../../../crates/ebbtide-cli/src/error.rs"]
mod error;
mod fields;
mod files;
#[path = "../../../crates/ebbtide-plugin/src/trust/encoding.rs"]
mod internal;
#[path = "../../../crates/ebbtide-cli/src/limits.rs"]
mod limits;
#[path = "../../../crates/ebbtide-cli/src/tunnel/order.rs"]
mod order;
#[path = "../../../crates/ebbtide-cli/src/tls/pem.rs"]
mod pem;
#[path = "../../../crates/ebbtide-cli/src/protocol.rs"]
mod protocol;
#[path = "../../../crates/ebbtide-cli/src/tunnel/target.rs"]
mod target;
#[path = "../../../crates/ebbtide-cli/src/token.rs"]
mod token;
mod trust;
mod vpn;

// Stand-ins for what those files use of the rest of the tool.
mod console {
    pub(crate) fn note(_: impl std::fmt::Display) {}

    pub(crate) fn result(_: &str, _: &serde_json::Value) -> crate::error::Result<()> {
        Ok(())
    }
}

mod tunnel {
    use std::sync::{Mutex, MutexGuard};

    pub(crate) enum Dropped {
        ForeignSource,
        Undeliverable,
        TooBig,
    }

    pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
        mutex.lock().unwrap()
    }
}

use std::path::Path;

use ebbtide_fuzz::{Input, MIB, plant, within};
use ebbtide_sim::Identity;

use self::files::text;

libfuzzer_sys::fuzz_target!(init: plant(seeds), |data: &[u8]| within(4 * MIB, || {
    let input = &mut Input(data);
    match input.below(9) {
        0 => _ = vpn::packet(input),
        1 => _ = vpn::capsule(input),
        2 => vpn::reorder(input),
        3 => _ = fields::field(input),
        4 => _ = fields::url(input),
        5 => _ = fields::target(input),
        6 => _ = fields::listing(input),
        7 => _ = credentials(input.rest()),
        _ => _ = trust::source(input),
    }
}));

/// A file's tokens survive a header field, and its certificates the PEM that is written of them.
fn credentials(content: &[u8]) -> Option<()> {
    for token in token::parse(&text::decode(content)).unwrap_or_default() {
        let field = protocol::value(format_args!("Bearer {token}"));
        let presented = token::from_authorization(field.to_str().expect("it is ASCII"));
        assert_eq!(presented, Some(token.into()));
    }
    let path = Path::new("file");
    let bundle = pem::Bundle::parse(path, content).ok()?;
    _ = (bundle.keys(), bundle.has_key());
    let found = bundle.certificates().ok()?;
    let text = String::from_iter(found.iter().map(|der| pem::encode("CERTIFICATE", der)));
    let again = pem::Bundle::parse(path, text.as_bytes()).and_then(|again| again.certificates());
    assert_eq!(again.expect("we wrote it"), found);
    Some(())
}

fn seeds() -> Vec<Vec<u8>> {
    let Identity { certificate, key } = Identity::shared();
    let text =
        pem::encode("CERTIFICATE", certificate) + &pem::encode("PRIVATE KEY", key.secret_der());
    let files = [
        certificate.to_vec(),
        text::Encoding::Utf16Le.encode(&text),
        text.into(),
        b"# comment\r\ntoken # note\n".into(),
    ];
    let files = files.map(|file| [vec![7], file].concat());
    [vpn::seeds(), fields::seeds(), trust::seeds(), files.into()].concat()
}
