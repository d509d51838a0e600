//! The prefix tree and its proofs.

use std::collections::BTreeMap;

use ebbtide_plugin::internal::{Proof, Tree};
use ebbtide_plugin::trust::{Binding, Digest, Name};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::support::*;

const NAME: &str = "[a-d][a-d0-3.]{0,2}";

fn bindings(model: &BTreeMap<String, u8>) -> Vec<Binding> {
    model.iter().map(|(n, code)| binding(n, &[*code])).collect()
}

/// As docs/plugin-formats.md defines it.
fn hash(kind: u8, parts: &[&[u8]]) -> Vec<u8> {
    let digest = Digest::of(&[&[kind][..], &parts.concat()].concat());
    hex::decode(digest.to_string()).unwrap()
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn proofs_agree_with_a_map(model in btree_map(NAME, any::<u8>(), 0..80), asked in vec(NAME, 8)) {
        let validator = key().public();
        let tree = Tree::new(validator, bindings(&model));
        for text in model.keys().chain(&asked) {
            let (name, expected) = (name(text), model.get(text).map(|code| Digest::of(&[*code])));
            let proof = tree.prove(&name);
            prop_assert_eq!(proof.check(validator, &tree.head(), &name), Ok(expected));
            prop_assert!(proof.has_leaf(tree.neighbours(&name)));
        }
    }

    #[test]
    fn no_proof_says_anything_false_of_any_name(model in btree_map(NAME, any::<u8>(), 1..24)) {
        let validator = key().public();
        let tree = Tree::new(validator, bindings(&model));
        for (other, (text, code)) in model.keys().flat_map(|o| model.iter().map(move |b| (o, b))) {
            let said = tree.prove(&name(other)).check(validator, &tree.head(), &name(text));
            prop_assert!(said.is_err() || said == Ok(Some(Digest::of(&[*code]))));
        }
    }

    #[test]
    fn changing_any_hash_breaks_a_proof(model in btree_map(NAME, any::<u8>(), 1..40), at: usize) {
        let validator = key().public();
        let (tree, name) = (Tree::new(validator, bindings(&model)), name(model.keys().next().unwrap()));
        let json = serde_json::to_string(&tree.prove(&name)).unwrap();
        let hashes: Vec<_> = json.split('"').filter(|part| part.len() == 64).collect();
        let forged = json.replacen(hashes[at % hashes.len()], &Digest::of(b"x").to_string(), 1);
        let forged: Proof = serde_json::from_str(&forged).unwrap();
        prop_assert!(forged.check(validator, &tree.head(), &name).is_err());
    }

    #[test]
    fn the_root_depends_on_the_bindings_alone(model in btree_map(NAME, any::<u8>(), 1..40)) {
        let (validator, mut all) = (key().public(), bindings(&model));
        let head = Tree::new(validator, all.clone()).head();
        all.reverse();
        prop_assert_eq!(Tree::new(validator, all.clone()).head(), head);
        prop_assert_ne!(Tree::new(key().public(), all.clone()).head(), head);
        all.push(Binding::new(all[0].name.clone(), b"a later release"));
        let later = Tree::new(validator, all).head();
        prop_assert!(later.hash != head.hash && later.bindings == head.bindings);
    }
}

#[test]
fn the_root_is_as_documented_and_a_name_twice_in_a_leaf_proves_nothing() {
    let (validator, plugin) = (key().public(), binding("p", b"code"));
    let (name_hash, empty) = (hash(0, &[b"p"]), hash(3, &[validator.as_bytes()]));
    let [code, other] =
        [&b"code"[..], b"other"].map(|c| hex::decode(Digest::of(c).to_string()).unwrap());
    let root = |leaf: Vec<u8>| match name_hash[0] >> 7 {
        0 => hex::encode(hash(2, &[&leaf, &empty])),
        _ => hex::encode(hash(2, &[&empty, &leaf])),
    };
    let head = Tree::new(validator, [plugin.clone()]).head();
    assert_eq!(head.hash.to_string(), root(hash(1, &[&name_hash, &code])));

    let slot = |code| json!({ "name": hex::encode(&name_hash), "code": hex::encode(code) });
    let proof = json!({ "leaf": [slot(&code), slot(&other)], "siblings": [hex::encode(&empty)] });
    let proof: Proof = serde_json::from_value(proof).unwrap();
    let mut head = head;
    head.hash = root(hash(1, &[&name_hash, &code, &name_hash, &other]))
        .parse()
        .unwrap();
    assert!(proof.check(validator, &head, &plugin.name).is_err());
}

#[test]
fn names_made_to_collide_deepen_the_tree_and_not_a_leaf() {
    let names = (0..).map(|number| format!("p{number}"));
    let colliding = names
        .filter(|text| hash(0, &[text.as_bytes()])[0] == 0)
        .take(12);
    let all: Vec<_> = colliding.map(|text| binding(&text, b"")).collect();
    let tree = Tree::new(key().public(), all.clone());
    assert!(tree.head().depth > 8);
    let sizes = all.iter().map(|one| tree.neighbours(&one.name).count());
    assert!((2..=4).contains(&sizes.max().unwrap()));
}

#[test]
fn paths_of_impossible_lengths_are_refused() {
    let (validator, name) = (key().public(), name("p"));
    let mut head = Tree::new(validator, []).head();
    for depth in [0, 65, 255] {
        let siblings = vec![Value::from(head.hash.to_string()); depth];
        let proof: Proof =
            serde_json::from_value(json!({ "leaf": [], "siblings": siblings })).unwrap();
        head.depth = depth as u8;
        assert!(proof.check(validator, &head, &name).is_err());
    }
}

#[test]
fn names_are_plain() {
    for text in [
        "",
        ".",
        "..",
        "../a",
        "a/b",
        "a\\b",
        "-a",
        "A",
        "é",
        "a b",
        "a\0",
        &"a".repeat(65),
    ] {
        assert!(text.parse::<Name>().is_err(), "{text}");
    }
    assert!("org.example.fec-2_b".parse::<Name>().is_ok());
}
