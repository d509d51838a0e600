//! The sizes that each end takes from the other.

use super::limits::{CHUNK_BYTES, COMPRESSION_SLACK, PROOF_BYTES, REQUEST_BYTES};
use super::message::Chunk;
use super::receiver::Receiver;
use super::sender::Sender;
use super::wire::{self, Listed, PLUGIN, PLUGIN_PROOF};
use crate::MAX_PLUGIN_BYTES;
use crate::internal::SigningKey;
use crate::trust::Binding;
use crate::trust::encoding::to_binary;

/// A frame that starts a message of `length` bytes with `len` of them.
fn first_frame(length: usize, len: usize) -> Vec<u8> {
    [to_binary(&(0u8, length as u32, 0u32)), vec![0; len]].concat()
}

/// It wants one plugin, under the longest formula and the most validators that a policy can have.
fn receiver() -> Receiver {
    let names = Vec::from_iter((10..25).map(|n| format!("v{n:063}")).chain(["a".into()]));
    let mut policy = format!("require = '{}{}'\n", names.join("|"), "|a".repeat(24));
    for name in names {
        let key = SigningKey::generate().unwrap().public();
        policy += &format!("validators.{name}.key = '{key}'\n");
    }
    let wanted = Listed::from(&Binding::new("p".parse().unwrap(), b""));
    Receiver::new(&policy.parse().unwrap(), [(0, &wanted)].into_iter())
}

#[test]
fn a_chunk_is_as_long_as_its_place_says() {
    let is_read = |len| Chunk::read(&first_frame(5000, len)).is_some();
    assert_eq!(
        [CHUNK_BYTES - 1, CHUNK_BYTES, CHUNK_BYTES + 1].map(is_read),
        [false, true, false]
    );
}

#[test]
fn a_long_request_is_refused_on_its_first_chunk_and_the_longest_honest_one_is_not() {
    let mut honest = Vec::new();
    receiver().request.write(usize::MAX, &mut honest).unwrap();
    let frame = |length| first_frame(length, CHUNK_BYTES);
    for (frame, is_refused) in [
        (honest, false),
        (frame(REQUEST_BYTES), false),
        (frame(REQUEST_BYTES + 1), true),
    ] {
        let mut sender = Sender::new(Vec::new());
        sender.on_request(&Chunk::read(&frame).unwrap());
        assert_eq!(sender.is_done(), is_refused);
    }
}

#[test]
fn long_proofs_and_code_are_refused_on_their_first_chunk() {
    let mut noise = vec![0; MAX_PLUGIN_BYTES];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    for (frame_type, length, is_refused) in [
        (PLUGIN_PROOF, PROOF_BYTES, false),
        (PLUGIN_PROOF, PROOF_BYTES + 1, true),
        (PLUGIN, wire::compress(&noise).len(), false),
        (PLUGIN, MAX_PLUGIN_BYTES + COMPRESSION_SLACK + 1, true),
    ] {
        let (mut receiver, frame) = (receiver(), first_frame(length, CHUNK_BYTES));
        receiver.on_chunk(frame_type, &Chunk::read(&frame).unwrap());
        let refusals = receiver
            .deliveries
            .iter()
            .filter(|one| one.content.is_err());
        assert_eq!(refusals.count(), usize::from(is_refused), "{length}");
    }
}
