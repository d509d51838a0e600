//! A peer's decision, and what its cache remembers.

use std::fs;
use std::time::{Duration, SystemTime};

use ebbtide_plugin::internal::{Attestation, Blob, Package, VerifierExt};
use ebbtide_plugin::trust::{Binding, CacheError, Cause, Party, Refusal, Verifier};

use crate::support::*;

const HOUR: Duration = Duration::from_secs(3600);

fn plugin() -> Binding {
    binding("p", b"code")
}

fn verify(verifier: &Verifier, epochs: &[&Epoch]) -> Result<Vec<Attestation>, Refusal> {
    let proofs: Vec<_> = epochs.iter().map(|e| e.attest(&plugin().name)).collect();
    verifier.verify(
        &plugin(),
        &proofs,
        &Party::Peer("them".into()),
        SystemTime::now(),
    )
}

#[test]
fn just_the_sets_that_meet_the_formula_pass() {
    let keys = [key(), key(), key()];
    let (verifier, _folder) = verifier("require = 'a & (b | c)'", &keys);
    let [a, b, c] = keys.each_ref().map(|key| Epoch::new(key, 1, &[plugin()]));
    for set in [[&a, &b], [&c, &a]] {
        assert_eq!(verify(&verifier, &set).unwrap().len(), 2);
    }
    assert_has(
        verify(&verifier, &[&b, &c]).unwrap_err(),
        "proofs from b and c only",
    );
    assert_has(
        verify(&verifier, &[&a, &a]).unwrap_err(),
        "proofs from a only",
    );
    // One validator's change of mind does not count against the others.
    let withdrawn = Epoch::new(&keys[2], 2, &[]);
    assert_eq!(verify(&verifier, &[&a, &b, &withdrawn]).unwrap().len(), 2);
    assert_has(
        verify(&verifier, &[&a, &withdrawn]).unwrap_err(),
        "c's tree does not hold it",
    );
}

#[test]
fn an_earlier_epoch_counts_only_while_it_is_young_and_its_tree_is_current() {
    let keys = [key()];
    let (verifier, _folder) = verifier("require = 'a'\nmax_root_age_seconds = 7200", &keys);
    let at = |time, epoch| Epoch::at(time, &keys[0], epoch, &[plugin()]);
    let now = SystemTime::now();
    let cause = |epoch: &Epoch| *verify(&verifier, &[epoch]).unwrap_err().cause;
    assert!(matches!(
        cause(&at(now - 3 * HOUR, 1)),
        Cause::Stale { epoch: 1, .. }
    ));
    assert!(verify(&verifier, &[&at(now, 3)]).is_ok());
    assert!(verify(&verifier, &[&at(now - HOUR, 2)]).is_ok());
    assert!(matches!(
        cause(&at(now + HOUR, 4)),
        Cause::FromTheFuture { .. }
    ));

    let replaced = Epoch::new(&keys[0], 5, &[binding("p", b"fixed")]);
    verifier.cache().observe_root(&replaced.root).unwrap();
    assert!(matches!(
        cause(&at(now, 3)),
        Cause::RolledBack {
            epoch: 3,
            latest: 5,
            ..
        }
    ));
}

#[test]
fn a_validator_that_equivocates_never_counts_again() {
    let keys = [key()];
    let (verifier, _folder) = verifier("require = 'a'", &keys);
    verify(&verifier, &[&Epoch::new(&keys[0], 1, &[plugin()])]).unwrap();
    for epoch in [1, 2] {
        let other = Epoch::new(&keys[0], epoch, &[plugin(), binding("q", b"")]);
        let refusal = verify(&verifier, &[&other]).unwrap_err();
        assert_has(refusal, "two roots for epoch 1; at fault: validator a");
    }
    assert_eq!(verifier.cache().evidence().unwrap()[0].check(), Ok(()));
}

#[test]
fn a_cache_is_bounded_and_sets_damage_aside() {
    let keys = [key()];
    let (verifier, folder) = verifier("require = 'a'", &keys);
    let cache = verifier.cache();
    for epoch in 1..=40 {
        cache
            .observe_root(&Epoch::new(&keys[0], epoch, &[]).root)
            .unwrap();
    }
    let roots = cache.roots(keys[0].public()).unwrap();
    assert_eq!((roots.len(), roots[31].epoch), (32, 40));

    let store = |text: &str| {
        let proof = Epoch::new(&keys[0], 1, &[binding(text, b"code")]).attest(&name(text));
        let (name, proofs, code) = (name(text), vec![proof], Blob(b"code".into()));
        cache.store(&Package { name, proofs, code }).unwrap();
    };
    (0..20).for_each(|number| store(&format!("p{number:02}")));
    assert_eq!(
        fs::read_dir(folder.path().join("plugins")).unwrap().count(),
        16
    );

    let path = folder.path().join("plugins/p19.json");
    let json = fs::read_to_string(&path).unwrap();
    for damaged in [
        &json[..json.len() / 2],
        &json.replace("Y29kZQ", "Y29kZg"),
        "",
    ] {
        fs::write(&path, damaged).unwrap();
        assert!(matches!(
            cache.package(&name("p19")),
            Err(CacheError::Damaged(..))
        ));
        assert_eq!(cache.package(&name("p19")).unwrap(), None);
    }
    fs::write(&path, json.replace("\"version\":1", "\"version\":2")).unwrap();
    assert!(matches!(
        cache.package(&name("p19")),
        Err(CacheError::Version(_, 2))
    ));
    assert!(path.exists());
}

#[test]
fn a_validators_clock_may_be_a_little_ahead() {
    for (seconds, is_taken) in [(300, true), (301, false)] {
        let (keys, now) = ([key()], SystemTime::now());
        let (verifier, _folder) = verifier("require = 'a'", &keys);
        let epoch = Epoch::at(now + Duration::from_secs(seconds), &keys[0], 1, &[plugin()]);
        let proofs = [epoch.attest(&plugin().name)];
        let whole_seconds =
            SystemTime::UNIX_EPOCH + Duration::from_secs(epoch.root.issued - seconds);
        let outcome = verifier.verify(&plugin(), &proofs, &Party::Validators, whole_seconds);
        assert_eq!(outcome.is_ok(), is_taken);
    }
}

#[test]
fn the_largest_plugin_is_cached_and_a_far_longer_file_is_not_read() {
    let (verifier, folder) = verifier("", &[]);
    let code = Blob(vec![7; ebbtide_plugin::MAX_PLUGIN_BYTES]);
    let package = Package {
        name: name("p"),
        proofs: Vec::new(),
        code,
    };
    let (cache, path) = (verifier.cache(), folder.path().join("plugins/p.json"));
    cache.store(&package).unwrap();
    assert!(cache.package(&name("p")).unwrap() == Some(package));
    fs::write(
        &path,
        [vec![b' '; 3 << 20], fs::read(&path).unwrap()].concat(),
    )
    .unwrap();
    assert!(matches!(
        cache.package(&name("p")),
        Err(CacheError::Damaged(..))
    ));
}
