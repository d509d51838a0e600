//! Signed statements and the paths to their roots.

use std::fmt::Debug;
use std::sync::LazyLock;
use std::time::SystemTime;

use ebbtide_fuzz::Input;

use crate::internal::{
    Attestation, Blob, Chain, Document, Entry, Evidence, Package, Proof, Record, Root, Signed,
    SigningKey, Tree,
};
use crate::trust::encoding::{from_binary, to_binary};
use crate::trust::{Binding, Name};

/// Fixed, so that a corpus stays good from run to run.
static KEY: LazyLock<SigningKey> = LazyLock::new(|| {
    let pkcs8 = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
    SigningKey::from_pkcs8(&[&pkcs8[..], &[7; 32]].concat()).unwrap()
});

fn name(n: u8) -> Name {
    format!("p{n}").parse().unwrap()
}

pub(crate) fn binding(n: u8) -> Binding {
    Binding::new(name(n), &[n; 3000])
}

fn root(epoch: u64, tree: &Tree) -> Signed<Root> {
    KEY.sign(Root::new(epoch, SystemTime::UNIX_EPOCH, tree))
}

pub(crate) fn policy() -> String {
    format!("require = 'a'\nvalidators.a.key = '{}'", KEY.public())
}

pub(crate) fn package() -> Package {
    let tree = Tree::new(KEY.public(), (0..3).map(binding));
    Package {
        name: name(0),
        proofs: vec![Attestation::new(&name(0), &root(1, &tree), &tree)],
        code: Blob(vec![0; 3000]),
    }
}

/// Whatever is read, as JSON or as it goes in a frame, reads back the same.
pub(crate) fn document(bytes: &[u8]) {
    fn read<T: Document + PartialEq + Debug>(json: &[u8]) -> Option<T> {
        let document = T::from_json(json).ok()?;
        assert_eq!(T::from_json(&document.to_json()).as_ref(), Ok(&document));
        Some(document)
    }
    if let Some(attestation) = read::<Attestation>(bytes).or_else(|| from_binary(bytes)) {
        assert_eq!(
            from_binary(&attestation.to_bytes()).as_ref(),
            Some(&attestation)
        );
        if let Ok(Some(code)) = attestation.check() {
            assert!((0..3).map(binding).any(|known| known.code == code));
        }
    }
    if let Some(evidence) = read::<Evidence>(bytes) {
        _ = (evidence.check(), evidence.offence(), evidence.to_string());
    }
    if let Some(record) = read::<Record>(bytes) {
        _ = Chain::new(KEY.public()).follow(&record);
    }
    read::<Package>(bytes);
}

/// However a path is altered, it shows nothing but what the tree holds.
pub(crate) fn path(input: &mut Input<'_>) -> Option<()> {
    let (held, asked) = (input.bytes(), input.byte());
    let tree = Tree::new(
        KEY.public(),
        held.iter().map(|n| Binding::new(name(*n), &[*n])),
    );
    let truth = held
        .contains(&asked)
        .then(|| Binding::new(name(asked), &[asked]).code);
    let check = |proof: Proof| proof.check(KEY.public(), &tree.head(), &name(asked));
    assert_eq!(check(tree.prove(&name(asked))), Ok(truth));

    let mut altered = to_binary(&tree.prove(&name(input.byte())));
    input.damage(&mut altered);
    assert_eq!(check(from_binary(&altered)?).ok()?, truth);
    Some(())
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let mut package = package();
    package.code.0.truncate(9);
    let (proof, empty) = (&package.proofs[0], Tree::new(KEY.public(), []));
    let evidence = Evidence::Equivocation(proof.root.clone(), root(1, &empty));
    let record = Chain::new(KEY.public()).seal(&KEY, Entry::Root(proof.root.clone()));
    let json = [
        proof.to_json(),
        package.to_json(),
        evidence.to_json(),
        record.to_json(),
    ];
    let documents = json.into_iter().chain([proof.to_bytes()]);
    let mut seeds = Vec::from_iter(documents.map(|document| [vec![4], document].concat()));
    seeds.push(vec![5, 6, 1, 2, 3, 4, 5, 6, 2, 3, 0, 1, 0, 1, 1]);
    seeds
}
