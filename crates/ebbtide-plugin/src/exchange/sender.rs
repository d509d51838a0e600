//! The end that offers plugins: it waits for a request, and then sends each that is wanted.

use std::collections::VecDeque;
use std::sync::Arc;

use super::limits::REQUEST_BYTES;
use super::message::{Chunk, Incoming, Outgoing};
use super::shelf::Offer;
use super::wire::{self, Answer, PLUGIN, PLUGIN_PROOF, Request};
use crate::internal::Attestation;
use crate::trust::encoding::to_binary;
use crate::trust::{Formula, Name};

pub(super) struct Sender {
    offers: Vec<Arc<Offer>>,
    stage: Stage,
    pub(super) proof: Outgoing,
    pub(super) code: Outgoing,
}

enum Stage {
    Listening(Incoming),
    /// With the slots that have yet to start.
    Sending(Request, VecDeque<u8>),
    Done,
}

impl Sender {
    pub(super) fn new(offers: Vec<Arc<Offer>>) -> Self {
        Self {
            offers,
            stage: Stage::Listening(Incoming::default()),
            proof: Outgoing::new(PLUGIN_PROOF),
            code: Outgoing::new(PLUGIN),
        }
    }

    pub(super) fn is_done(&self) -> bool {
        matches!(self.stage, Stage::Done)
    }

    pub(super) fn on_request(&mut self, chunk: &Chunk<'_>) {
        let Stage::Listening(incoming) = &mut self.stage else {
            return;
        };
        if chunk.length > REQUEST_BYTES {
            self.stage = Stage::Done;
            return;
        }
        incoming.insert(chunk);
        if let Some(message) = incoming.whole() {
            self.stage = wire::read(&message).map_or(Stage::Done, |request: Request| {
                // Each once, however often it is asked for.
                let slots = (0..self.offers.len() as u8).filter(|s| request.wanted.contains(s));
                let slots = slots.collect();
                Stage::Sending(request, slots)
            });
        }
    }

    /// Starts the next plugin once the last has arrived, so that the receiver holds one at a time.
    pub(super) fn advance(&mut self) {
        let Stage::Sending(request, slots) = &mut self.stage else {
            return;
        };
        if !self.proof.is_delivered() || !self.code.is_delivered() {
            return;
        }
        let Some(slot) = slots.pop_front() else {
            self.stage = Stage::Done;
            return;
        };
        let offer = &self.offers[usize::from(slot)];
        let answer = answer(offer, request);
        self.proof.start(slot, to_binary(&answer).into());
        if answer.code_follows {
            self.code.start(slot, offer.compressed.clone());
        }
    }
}

/// Without the proofs that are asked for, shows those that there are, so that the receiver can say
/// what is missing.
fn answer(offer: &Offer, request: &Request) -> Answer {
    let is_asked = |proof: &Attestation, name: Option<&Name>| {
        let mut validators = request.validators.iter();
        validators.any(|(n, key)| *key == proof.validator() && name.is_none_or(|name| name == n))
    };
    let is_met = request.formula.parse::<Formula>().is_ok_and(|formula| {
        formula.is_met(|name| offer.proofs.iter().any(|proof| is_asked(proof, Some(name))))
    });
    let proofs = offer.proofs.iter().filter(|p| !is_met || is_asked(p, None));
    Answer {
        size: offer.size,
        code_follows: is_met && offer.size <= request.max_size,
        proofs: proofs.map(Attestation::to_bytes).collect(),
    }
}
