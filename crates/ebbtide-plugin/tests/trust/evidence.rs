//! Signatures, the hash chain, and what does and does not count as evidence.

use std::time::{Duration, SystemTime};

use ebbtide_plugin::internal::{
    Chain, ChainError, Denial, Document, Entry, Evidence, FormatError, Record, Release, Root,
    Signed, SigningKey, Spurious, VerifierExt,
};

use crate::support::*;

fn release(developer: &SigningKey, text: &str) -> Signed<Release> {
    developer.sign(Release {
        binding: binding(text, b"genuine"),
        serial: 1,
        source: None,
    })
}

fn log(repository: &SigningKey, developer: &SigningKey, names: &[&str]) -> Vec<Record> {
    let mut chain = Chain::new(repository.public());
    let append = |text: &&str| {
        let record = chain.seal(repository, Entry::Release(release(developer, text)));
        chain.follow(&record).unwrap();
        record
    };
    names.iter().map(append).collect()
}

#[test]
fn a_document_is_read_only_with_its_signature_format_and_version_intact() {
    let root = Epoch::new(&key(), 7, &[]).root;
    let json = String::from_utf8(root.to_json()).unwrap();
    let read = |from, to| Signed::<Root>::from_json(json.replacen(from, to, 1).as_bytes());
    assert_eq!(read("", ""), Ok(root));
    assert_has(
        read("\"epoch\":7", "\"epoch\":8").unwrap_err(),
        "wrongly signed",
    );
    assert_eq!(
        read("\"version\":1", "\"version\":2"),
        Err(FormatError::Version(2))
    );
    assert_eq!(read("\"root\"", "\"link\""), Err(FormatError::Kind("root")));
}

#[test]
fn only_two_different_roots_of_one_validator_and_epoch_are_equivocation() {
    let (validator, then) = (key(), SystemTime::now() - Duration::from_secs(9));
    let root = |key, epoch, code| Epoch::at(then, key, epoch, &[binding("p", code)]).root;
    let check = |other| Evidence::Equivocation(root(&validator, 1, b"x"), other).check();
    assert!(check(root(&validator, 1, b"y")).is_ok());
    assert!(check(root(&validator, 1, b"x")).is_err());
    assert!(check(root(&validator, 2, b"y")).is_err());
    let stranger = key();
    assert!(check(root(&stranger, 1, b"y")).is_err());
}

#[test]
fn a_chain_cannot_be_rewritten_unnoticed() {
    let (repository, developer) = (key(), key());
    let ours = log(&repository, &developer, &["a", "b", "c"]);
    let theirs = log(&repository, &developer, &["a", "x", "c"]);
    let mut chain = Chain::new(repository.public());
    ours[..2]
        .iter()
        .for_each(|record| chain.follow(record).unwrap());

    let Err(ChainError::Fork(evidence)) = chain.follow(&theirs[2]) else {
        panic!("the fork went unnoticed");
    };
    assert_eq!(
        (evidence.check(), evidence.accused()),
        (Ok(()), repository.public())
    );
    let swapped = Record {
        entry: ours[0].entry.clone(),
        ..ours[2].clone()
    };
    assert_eq!(chain.follow(&swapped), Err(ChainError::Broken(2)));
    assert_eq!(chain.follow(&ours[1]), Err(ChainError::Broken(2)));
    let strangers = log(&key(), &developer, &["a", "b", "c"]);
    assert_eq!(chain.follow(&strangers[2]), Err(ChainError::Signer(2)));

    assert!(Evidence::of_links(&ours[1].link, &theirs[1].link).is_some());
    for (a, b) in ours
        .iter()
        .flat_map(|a| ours.iter().chain(&strangers).map(move |b| (a, b)))
    {
        assert_eq!(Evidence::of_links(&a.link, &b.link), None);
    }
}

#[test]
fn only_the_owner_can_disown_a_binding_and_only_one_that_was_made() {
    let (repository, owner, stranger) = (key(), key(), key());
    let spurious = binding("p", b"spurious");
    let epoch = Epoch::new(&key(), 1, std::slice::from_ref(&spurious));
    let case = Spurious {
        attestation: epoch.attest(&spurious.name),
        denial: owner.sign(Denial(spurious.clone())),
        release: release(&owner, "p"),
        link: log(&repository, &owner, &["p"]).remove(0).link,
    };
    let holds = |change: &dyn Fn(&mut Spurious)| {
        let mut case = case.clone();
        change(&mut case);
        Evidence::Spurious(Box::new(case)).check().is_ok()
    };
    assert!(holds(&|_| {}));
    assert!(!holds(
        &|case| case.denial = owner.sign(Denial(binding("p", b"never bound")))
    ));
    assert!(!holds(
        &|case| case.denial = stranger.sign(Denial(spurious.clone()))
    ));
    for their_name in ["p", "q"] {
        assert!(!holds(&|case| {
            case.denial = stranger.sign(Denial(spurious.clone()));
            case.release = release(&stranger, their_name);
            if their_name == "q" {
                case.link = log(&repository, &stranger, &["q"]).remove(0).link;
            }
        }));
    }
}

#[test]
fn a_flood_of_denials_pushes_out_only_its_owners() {
    let (repository, honest, flooder) = (key(), key(), key());
    let (verifier, folder) = verifier("", &[]);
    let attestation = Epoch::new(&key(), 1, &[]).attest(&name("p"));
    let link = log(&repository, &honest, &["p"]).remove(0).link;
    let keep = |owner: &SigningKey, text: &str| {
        let case = Spurious {
            attestation: attestation.clone(),
            denial: owner.sign(Denial(binding(text, b"spurious"))),
            release: release(owner, text),
            link: link.clone(),
        };
        verifier
            .cache()
            .keep(&Evidence::Spurious(case.into()))
            .unwrap()
    };
    let oldest = keep(&honest, "a");
    (0..260).for_each(|number| drop(keep(&flooder, &format!("p{number}"))));
    let kept = std::fs::read_dir(folder.path().join("denials")).unwrap();
    assert!(kept.count() == 256 && oldest.exists());
}
