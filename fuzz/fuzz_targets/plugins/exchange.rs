//! The messages by which a plugin travels.

#[path = "../../../crates/ebbtide-plugin/src/exchange/limits.rs"]
mod limits;
#[path = "../../../crates/ebbtide-plugin/src/exchange/message.rs"]
mod message;
#[path = "../../../crates/ebbtide-plugin/src/exchange/receiver.rs"]
mod receiver;
#[path = "../../../crates/ebbtide-plugin/src/exchange/sender.rs"]
mod sender;
#[path = "../../../crates/ebbtide-plugin/src/exchange/shelf.rs"]
mod shelf;
#[path = "../../../crates/ebbtide-plugin/src/exchange/wire.rs"]
mod wire;

use std::sync::{Arc, LazyLock};

use ebbtide_fuzz::{Input, script, steps};

use self::message::{Chunk, Outgoing};
use self::receiver::{Delivery, Receiver};
use self::sender::Sender;
use self::shelf::Offer;
use self::wire::{Listed, PLUGIN, PLUGIN_PROOF};
use crate::proofs;
use crate::trust::TrustPolicy;

static OFFER: LazyLock<Arc<Offer>> = LazyLock::new(|| Offer::new(proofs::package()).into());
static POLICY: LazyLock<TrustPolicy> = LazyLock::new(|| proofs::policy().parse().unwrap());

/// Gives both ends arbitrary frames, among those that they have for each other. If there are none,
/// the plugin arrives.
pub(crate) fn run(input: &mut Input<'_>) {
    let list = wire::read_list(input.bytes()).unwrap_or_else(|| vec![(&OFFER.binding).into()]);
    assert_eq!(
        wire::read_list(&wire::write_list(&list)).as_ref(),
        Some(&list)
    );
    let mut receiver = Receiver::new(&POLICY, (0..=u8::MAX).zip(&list));
    let (mut sender, mut is_honest) = (Sender::new(vec![OFFER.clone()]), true);
    // Enough turns for whatever the script has left unsent.
    let rest = [0, 1, 2].repeat(5);
    for mut step in steps(input.rest()).chain(rest.chunks(1).map(Input)) {
        let (kind, mut body) = (step.below(3), Vec::new());
        let outgoing: [&mut Outgoing; 3] =
            [&mut receiver.request, &mut sender.proof, &mut sender.code];
        if let Some(tag) = outgoing[kind].write(1200, &mut body) {
            outgoing[kind].on_acknowledged(tag);
        }
        if !step.0.is_empty() {
            step.damage(&mut body);
            is_honest = false;
        }
        match (kind, Chunk::read(&body)) {
            (0, Some(chunk)) => sender.on_request(&chunk),
            (_, Some(chunk)) => receiver.on_chunk([PLUGIN_PROOF, PLUGIN][kind - 1], &chunk),
            (_, None) => {}
        }
        sender.advance();
    }
    if is_honest && list == [Listed::from(&OFFER.binding)] {
        assert!(sender.is_done() && receiver.is_done());
        let arrived = matches!(receiver.deliveries[..], [Delivery { content: Ok(_), .. }]);
        assert!(arrived, "the plugin did not arrive");
    }
    for content in receiver
        .deliveries
        .into_iter()
        .flat_map(|delivery| delivery.content)
    {
        assert!(!is_honest || content.answer.proofs == [OFFER.proofs[0].to_bytes()]);
        let size = content.answer.size as usize;
        assert!(size <= POLICY.max_plugin_bytes());
        match wire::decompress(&content.compressed.unwrap_or_default(), size) {
            Ok(code) => assert!(code.len() == size && (!is_honest || code == proofs::code(0))),
            Err(cause) => assert!(!is_honest, "{cause:?}"),
        }
    }
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let list = wire::write_list(&[Listed::from(&OFFER.binding)]);
    let honest = script(&[&[0], &[1], &[2]]);
    let altered = script(&[
        &[0, 0, 9, 0, 1, 0],
        &[2, 0, 9, 0, 1, 0],
        &[1, 0, 9, 0, 1, 0],
    ]);
    vec![
        [&[3, 0][..], &altered].concat(),
        [&[3, list.len() as u8][..], &list, &honest].concat(),
    ]
}
