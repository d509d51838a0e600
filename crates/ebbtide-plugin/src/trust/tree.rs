//! The Merkle prefix tree in which a validator binds names to code.
//!
//! The first bits of a name's hash pick its leaf, so a name has one place in a tree. A leaf lists
//! the hashes of its names in order, which lets anyone see that a name is there once or not at all.

use serde::{Deserialize, Serialize};

use super::limits::LEAF_BINDINGS;
use super::{Digest, Name, PublicKey};

// The first byte of each thing hashed, so that none can pass for another.
const NAME: &[u8] = &[0];
const LEAF: &[u8] = &[1];
const NODE: &[u8] = &[2];
const EMPTY: &[u8] = &[3];

const MAX_DEPTH: usize = u64::BITS as usize;

/// A name, and the code that it stands for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Binding {
    /// The plugin's name.
    pub name: Name,
    /// The hash of the plugin's file, manifest included.
    pub code: Digest,
}

impl Binding {
    /// Binds `name` to the file `code`.
    pub fn new(name: Name, code: &[u8]) -> Self {
        let code = Digest::of(code);
        Self { name, code }
    }
}

/// A binding as a proof shows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Slot {
    name: Digest,
    code: Digest,
}

impl Slot {
    fn of(binding: &Binding) -> Self {
        Self {
            name: hash_name(&binding.name),
            code: binding.code,
        }
    }
}

/// One validator's bindings in one epoch.
#[derive(Debug)]
pub struct Tree {
    /// Sorted by the hash of the name, which sorts them by leaf.
    slots: Vec<(Slot, Binding)>,
    /// From the leaves up to the root.
    levels: Vec<Level>,
}

#[derive(Debug)]
struct Level {
    /// The nodes with a binding below them, by position.
    nodes: Vec<(u64, Digest)>,
    /// The hash of each of the others.
    empty: Digest,
}

impl Level {
    fn get(&self, position: u64) -> Digest {
        let found = self.nodes.binary_search_by_key(&position, |node| node.0);
        found.map_or(self.empty, |index| self.nodes[index].1)
    }

    fn parents(&self) -> Self {
        let families = self.nodes.chunk_by(|a, b| a.0 >> 1 == b.0 >> 1);
        let nodes = families.map(|family| {
            let mut children = [self.empty; 2];
            for (position, hash) in family {
                children[(position & 1) as usize] = *hash;
            }
            (family[0].0 >> 1, hash_node(children[0], children[1]))
        });
        Self {
            nodes: nodes.collect(),
            empty: hash_node(self.empty, self.empty),
        }
    }
}

impl Tree {
    /// Of several bindings with one name, the last counts.
    pub fn new(validator: PublicKey, bindings: impl IntoIterator<Item = Binding>) -> Self {
        let mut slots: Vec<_> = bindings.into_iter().map(|b| (Slot::of(&b), b)).collect();
        slots.reverse();
        slots.sort_by_key(|(slot, _)| slot.name);
        slots.dedup_by_key(|(slot, _)| slot.name);

        let leaves = |depth| {
            slots.chunk_by(move |a, b| position(a.0.name, depth) == position(b.0.name, depth))
        };
        // At least twice as many leaves as bindings.
        let least = slots.len().next_power_of_two().ilog2() as usize + 1;
        let depth = (least..MAX_DEPTH)
            .find(|depth| leaves(*depth).all(|leaf| leaf.len() <= LEAF_BINDINGS))
            .unwrap_or(MAX_DEPTH);
        let nodes = leaves(depth).map(|leaf| {
            let hash = hash_leaf(leaf.iter().map(|(slot, _)| slot));
            (position(leaf[0].0.name, depth), hash)
        });
        let mut levels = vec![Level {
            nodes: nodes.collect(),
            empty: empty_leaf(validator),
        }];
        for height in 0..depth {
            levels.push(levels[height].parents());
        }
        Self { slots, levels }
    }

    /// What a validator signs.
    pub fn head(&self) -> TreeHead {
        TreeHead {
            hash: self.levels[self.depth()].get(0),
            depth: self.depth() as u8,
            bindings: self.slots.len() as u64,
        }
    }

    /// Shows what `name` is bound to, or that it is absent.
    pub fn prove(&self, name: &Name) -> Proof {
        let leaf = position(hash_name(name), self.depth());
        let below_root = self.levels[..self.depth()].iter().zip(0..);
        Proof {
            leaf: self.leaf(name).iter().map(|(slot, _)| *slot).collect(),
            siblings: below_root
                .map(|(level, height)| level.get((leaf >> height) ^ 1))
                .collect(),
        }
    }

    /// The bindings in the leaf where `name` is or would be.
    pub fn neighbours(&self, name: &Name) -> impl Iterator<Item = &Binding> {
        self.leaf(name).iter().map(|(_, binding)| binding)
    }

    fn leaf(&self, name: &Name) -> &[(Slot, Binding)] {
        let place = |name| position(name, self.depth());
        let leaf = place(hash_name(name));
        let start = self.slots.partition_point(|s| place(s.0.name) < leaf);
        let end = self.slots.partition_point(|s| place(s.0.name) <= leaf);
        &self.slots[start..end]
    }

    fn depth(&self) -> usize {
        self.levels.len() - 1
    }
}

/// The root of a [`Tree`], and its shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TreeHead {
    /// The root's hash.
    pub hash: Digest,
    /// The steps from the root to any leaf.
    pub depth: u8,
    /// How many bindings the validator says that it holds.
    pub bindings: u64,
}

/// The path from one leaf to the root.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Proof {
    leaf: Vec<Slot>,
    /// From the leaf's up.
    siblings: Vec<Digest>,
}

/// A [`Proof`] is for another name or another tree, or has been altered.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("the path does not lead from that name to the signed root")]
#[non_exhaustive]
pub struct ProofError;

impl Proof {
    /// The hash of the code that the tree binds to `name`, or `None` if the name is absent.
    pub fn check(
        &self,
        validator: PublicKey,
        head: &TreeHead,
        name: &Name,
    ) -> Result<Option<Digest>, ProofError> {
        let (name, depth) = (hash_name(name), self.siblings.len());
        if depth != usize::from(head.depth) || !(1..=MAX_DEPTH).contains(&depth) {
            return Err(ProofError);
        }
        let leaf = position(name, depth);
        let is_well_formed = self.leaf.is_sorted_by(|a, b| a.name < b.name)
            && self.leaf.iter().all(|s| position(s.name, depth) == leaf);
        let mut hash = match self.leaf.is_empty() {
            true => empty_leaf(validator),
            false => hash_leaf(&self.leaf),
        };
        for (height, sibling) in self.siblings.iter().enumerate() {
            hash = match (leaf >> height) & 1 {
                0 => hash_node(hash, *sibling),
                _ => hash_node(*sibling, hash),
            };
        }
        if !is_well_formed || hash != head.hash {
            return Err(ProofError);
        }
        Ok(self.leaf.iter().find(|s| s.name == name).map(|s| s.code))
    }

    /// Whether the leaf holds just these bindings, in this order.
    pub fn has_leaf<'a>(&self, bindings: impl IntoIterator<Item = &'a Binding>) -> bool {
        let slots = bindings.into_iter().map(Slot::of);
        slots.eq(self.leaf.iter().copied())
    }
}

/// The first `depth` bits, of which there are 1 to 64.
fn position(name: Digest, depth: usize) -> u64 {
    u64::from_be_bytes(name.0.as_chunks().0[0]) >> (MAX_DEPTH - depth)
}

fn hash_name(name: &Name) -> Digest {
    Digest::of_parts([NAME, name.as_str().as_bytes()])
}

fn hash_leaf<'a>(slots: impl IntoIterator<Item = &'a Slot>) -> Digest {
    let hashes = slots.into_iter().flat_map(|s| [&s.name.0[..], &s.code.0]);
    Digest::of_parts([LEAF].into_iter().chain(hashes))
}

fn hash_node(left: Digest, right: Digest) -> Digest {
    Digest::of_parts([NODE, &left.0, &right.0])
}

/// Each validator has its own, so no two have the same root.
fn empty_leaf(validator: PublicKey) -> Digest {
    Digest::of_parts([EMPTY, validator.as_bytes()])
}
