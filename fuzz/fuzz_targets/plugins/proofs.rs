//! Signed statements and the paths to their roots.

use std::fmt::Debug;
use std::sync::LazyLock;
use std::time::SystemTime;

use ebbtide_fuzz::Input;

use crate::internal::{
    Attestation, Blob, Chain, Denial, Document, Entry, Evidence, Package, Proof, Record, Release,
    Root, Signed, SigningKey, Spurious, Statement, Tree,
};
use crate::trust::encoding::{from_binary, to_binary};
use crate::trust::{Binding, Name};

/// Fixed, so that a corpus stays good from run to run.
static KEY: LazyLock<SigningKey> = LazyLock::new(|| key(7));
static SAID: LazyLock<Said> = LazyLock::new(Said::new);

/// All that `KEY` ever signs.
struct Said {
    /// Two of the first epoch, and one of the second.
    roots: [Signed<Root>; 3],
    /// Two that each start a log, and one that continues the first.
    records: [Record; 3],
    spurious: Spurious,
}

impl Said {
    fn new() -> Self {
        let (full, empty) = (tree(), Tree::new(KEY.public(), []));
        let roots = [root(1, &full), root(1, &empty), root(2, &empty)];
        let release = KEY.sign(Release {
            binding: Binding::new(name(0), b"other code"),
            serial: 1,
            source: None,
        });
        let mut chain = Chain::new(KEY.public());
        let first = chain.seal(&KEY, Entry::Root(roots[0].clone()));
        let rival = chain.seal(&KEY, Entry::Release(release.clone()));
        chain.follow(&first).unwrap();
        let second = chain.seal(&KEY, Entry::Root(roots[2].clone()));
        let spurious = Spurious {
            attestation: Attestation::new(&name(0), &roots[0], &full),
            denial: KEY.sign(Denial(binding(0))),
            release,
            link: rival.link.clone(),
        };
        Self {
            roots,
            records: [first, rival, second],
            spurious,
        }
    }
}

fn key(seed: u8) -> SigningKey {
    let pkcs8 = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
    SigningKey::from_pkcs8(&[&pkcs8[..], &[seed; 32]].concat()).unwrap()
}

fn name(n: u8) -> Name {
    format!("p{n}").parse().unwrap()
}

/// It does not compress, so it takes several chunks.
pub(crate) fn code(n: u8) -> Vec<u8> {
    let mut code = vec![0; 3000];
    fastrand::Rng::with_seed(n.into()).fill(&mut code);
    code
}

fn binding(n: u8) -> Binding {
    Binding::new(name(n), &code(n))
}

fn tree() -> Tree {
    Tree::new(KEY.public(), (0..3).map(binding))
}

fn root(epoch: u64, tree: &Tree) -> Signed<Root> {
    KEY.sign(Root::new(epoch, SystemTime::UNIX_EPOCH, tree))
}

pub(crate) fn policy() -> String {
    format!("require = 'a'\nvalidators.a.key = '{}'", KEY.public())
}

pub(crate) fn package() -> Package {
    Package {
        name: name(0),
        proofs: vec![SAID.spurious.attestation.clone()],
        code: Blob(code(0)),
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
        let is_accepted = evidence.check().is_ok();
        // Anyone can sign under a key of small order, and so accuse that.
        if evidence.accused() == KEY.public() {
            assert_eq!(is_accepted, is_true(&evidence), "{evidence:?}");
        }
        _ = (evidence.offence(), evidence.to_string());
    }
    if let Some(record) = read::<Record>(bytes) {
        follow(&record);
    }
    read::<Package>(bytes);
}

/// Whether it shows one of the offences that `KEY` has committed.
fn is_true(evidence: &Evidence) -> bool {
    match evidence {
        Evidence::Equivocation(a, b) => {
            matches!(places(SAID.roots.each_ref(), [a, b]), [Some(0), Some(1)])
        }
        Evidence::Fork(a, b) => {
            let links = SAID.records.each_ref().map(|record| &record.link);
            let places = places(links, [a, b]);
            matches!(places, [Some(0), Some(1)] | [Some(1), Some(2)])
        }
        Evidence::Spurious(case) => {
            // Any path will do that leads to the root.
            let mut case = Spurious::clone(case);
            let has_path = case.attestation.check().is_ok();
            case.attestation.proof = SAID.spurious.attestation.proof.clone();
            has_path && case == SAID.spurious
        }
    }
}

/// Where two statements are among those that were `said`, in ascending order.
fn places<T: Statement + PartialEq>(
    said: [&Signed<T>; 3],
    pair: [&Signed<T>; 2],
) -> [Option<usize>; 2] {
    let mut places = pair.map(|statement| {
        let place = said.iter().position(|known| *known == statement);
        let is_forged = place.is_none() && statement.signer() == KEY.public();
        assert!(!is_forged, "a forged {} was read", T::LABEL);
        place
    });
    places.sort_unstable();
    places
}

/// Wherever a log stands, it takes just the records that were sealed for that place.
fn follow(record: &Record) {
    let [first, rival, second] = &SAID.records;
    for (last, is_next) in [
        (None, record == first || record == rival),
        (Some(first), record == second),
        (Some(rival), false),
    ] {
        let mut chain = Chain::new(KEY.public());
        last.into_iter()
            .for_each(|last| chain.follow(last).unwrap());
        assert_eq!(chain.follow(record).is_ok(), is_next, "{record:?}");
    }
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
    let proof = &package.proofs[0];
    let mut documents = vec![proof.to_json(), proof.to_bytes(), package.to_json()];
    // No mutation makes a signature, so the false combinations are here too, with a stranger's.
    let (stranger, entry) = (key(8), SAID.records[0].entry.clone());
    let foreign = Chain::new(stranger.public()).seal(&stranger, entry);
    let roots = [
        &SAID.roots[..],
        &[stranger.sign(Root::clone(&SAID.roots[1]))],
    ]
    .concat();
    let records = [&SAID.records[..], &[foreign]].concat();
    for (a, b) in (0..16).map(|pair| (pair / 4, pair % 4)) {
        let (link, entry) = (records[a].link.clone(), records[b].entry.clone());
        let mut case = Box::new(SAID.spurious.clone());
        (case.attestation.root, case.link) = (roots[a].clone(), records[b].link.clone());
        documents.extend([
            Evidence::Equivocation(roots[a].clone(), roots[b].clone()).to_json(),
            Evidence::Fork(link.clone(), records[b].link.clone()).to_json(),
            Evidence::Spurious(case).to_json(),
            Record { link, entry }.to_json(),
        ]);
    }
    let documents = documents.into_iter();
    let mut seeds = Vec::from_iter(documents.map(|document| [vec![4], document].concat()));
    seeds.push(vec![5, 6, 1, 2, 3, 4, 5, 6, 2, 3, 0, 1, 0, 1, 1]);
    seeds
}
