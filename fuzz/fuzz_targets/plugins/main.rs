//! What the plugin host reads before it compiles anything: modules, manifests, the exchange's
//! messages, proofs and policies.
//!
//! Its files are included here, since linking to it would mean building the WebAssembly compiler.

#![no_main]
#![allow(dead_code, unused_imports)]

#[path = "../../../crates/ebbtide-plugin/src/error.rs"]
mod error;
mod exchange;
#[path = "../../../crates/ebbtide-plugin/src/internal.rs"]
mod internal;
#[path = "../../../crates/ebbtide-plugin/src/limits.rs"]
mod limits;
#[path = "../../../crates/ebbtide-plugin/src/manifest.rs"]
mod manifest;
#[path = "../../../crates/ebbtide-plugin/src/module.rs"]
mod module;
mod program;
mod proofs;
#[path = "../../../crates/ebbtide-plugin/src/trust/mod.rs"]
mod trust;

use ebbtide_fuzz::{Input, MIB, plant, within};

use self::error::{LoadError, SettingError};
use self::internal::Termination;
use self::limits::MAX_PLUGIN_BYTES;
use self::manifest::{Manifest, Permission};
use self::program::Program;
use self::trust::{Formula, TrustPolicy};

/// Stands in for a compiled plugin, which `internal` names.
pub struct Plugin;

impl Plugin {
    fn agreed_definition(&self) -> ebbtide_proto::extension::Definition {
        unreachable!("nothing is compiled here")
    }
}

const SHIPPED: [&[u8]; 3] = [
    include_bytes!("../../../crates/ebbtide-plugin/modules/datagram.wasm"),
    include_bytes!("../../../crates/ebbtide-plugin/modules/monitor.wasm"),
    include_bytes!("../../../crates/ebbtide-plugin/modules/scheduler.wasm"),
];

libfuzzer_sys::fuzz_target!(init: plant(seeds), |data: &[u8]| within(64 * MIB, || {
    let input = &mut Input(data);
    match input.below(10) {
        0 => _ = internal::examine(input.rest()),
        1 => _ = manifest(input.rest()),
        2 => _ = policy(input.rest()),
        3 => exchange::run(input),
        4 => proofs::document(input.rest()),
        5 => _ = proofs::path(input),
        _ => termination(input),
    }
}));

/// All that an accepted manifest can show to a user is one plain line.
fn manifest(text: &[u8]) -> Option<()> {
    let manifest = Manifest::of(&Program::default().module(text)).ok()?;
    let settings = String::from_iter(manifest.settings.iter().map(ToString::to_string));
    let shown = [
        manifest.name,
        manifest.version,
        manifest.description,
        settings,
    ]
    .concat();
    assert!(!shown.contains(char::is_control));
    Some(())
}

/// A formula reads back the same, and takes a proof to meet.
fn policy(text: &[u8]) -> Option<()> {
    let text = str::from_utf8(text).ok()?;
    let policy = text.parse::<TrustPolicy>().ok();
    let required = policy.and_then(|policy| policy.formula().cloned());
    let formula: Formula = required.or_else(|| text.parse().ok())?;
    assert_eq!(formula.to_string().parse().as_ref(), Ok(&formula));
    assert!(formula.is_met(|_| true) && !formula.is_met(|_| false));
    Some(())
}

/// A function that is proved to terminate never comes back to a state that it has been in.
fn termination(input: &mut Input<'_>) {
    let arguments = [(); 3].map(|()| program::constant(input));
    let program = Program::new(input);
    let proofs = internal::prove_termination(&program.module(b"")).expect("a valid module");
    if proofs["f"] == Termination::Proved {
        assert!(
            !program.repeats_itself(arguments),
            "{program:?} with {arguments:?}"
        );
    }
}

fn seeds() -> Vec<Vec<u8>> {
    let manifest = "\x01abi = 1\nname = 'a'\nwire = 'a/1'\nreads = ['rtt']\n\
        permissions = ['read-payloads']\ncalls = ['b.c']\n\
        hooks = [{ operation = 'write_frame', parameter = 99, anchor = 'replace', export = 'f' }]\n\
        settings = [{ name = 'b', choices = ['c'] }, { name = 'd', min = 1, max = 9, default = 2 }]";
    let policy = format!(
        "\x02accept = ['b']\nepoch_seconds = 9\n{}",
        proofs::policy()
    );
    let mut seeds = vec![manifest.into(), policy.into(), b"\x02a & (b | c.d)".into()];
    for module in SHIPPED {
        let text = module::manifest_text(module).expect("a manifest");
        seeds.extend([[&[0], module].concat(), [&[1], text.as_bytes()].concat()]);
    }
    let mut rng = fastrand::Rng::with_seed(1);
    for len in (8..48).step_by(2) {
        seeds.push(
            [6].into_iter()
                .chain((0..len).map(|_| rng.u8(..)))
                .collect(),
        );
    }
    [seeds, exchange::seeds(), proofs::seeds()].concat()
}
