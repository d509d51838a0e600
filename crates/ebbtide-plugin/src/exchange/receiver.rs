//! The end that lacks plugins: it asks for them, and collects each for the checks that follow.

use std::collections::VecDeque;

use super::limits::{COMPRESSION_SLACK, PROOF_BYTES};
use super::message::{Chunk, Incoming, Outgoing};
use super::wire::{self, Answer, Listed, PLUGIN, PLUGIN_VALIDATE, Request};
use crate::trust::encoding::to_binary;
use crate::trust::{Binding, Cause, Name, TrustPolicy};

/// How one offer ended, before anything has been verified.
pub(super) struct Delivery {
    pub(super) name: String,
    pub(super) content: Result<Content, Cause>,
}

pub(super) struct Content {
    pub(super) binding: Binding,
    pub(super) answer: Answer,
    pub(super) compressed: Option<Vec<u8>>,
}

pub(super) struct Receiver {
    pub(super) request: Outgoing,
    pub(super) deliveries: Vec<Delivery>,
    max_size: usize,
    /// The first is the one under way.
    wanted: VecDeque<(u8, Binding)>,
    proof: Incoming,
    answer: Option<Answer>,
    code: Incoming,
}

impl Receiver {
    /// `missing` has each plugin's slot too.
    pub(super) fn new<'a>(
        policy: &TrustPolicy,
        missing: impl Iterator<Item = (u8, &'a Listed)>,
    ) -> Self {
        let (mut wanted, mut deliveries) = (VecDeque::new(), Vec::new());
        for (slot, Listed { name, code }) in missing {
            let cause = match name.parse::<Name>() {
                Ok(name) if policy.accepts(&name) => {
                    wanted.push_back((slot, Binding { name, code: *code }));
                    continue;
                }
                Ok(_) => Cause::NotAccepted,
                Err(error) => Cause::Name(error),
            };
            deliveries.push(Delivery {
                name: name.clone(),
                content: Err(cause),
            });
        }
        let (formula, max_size) = (policy.formula(), policy.max_plugin_bytes());
        let names = formula.into_iter().flat_map(|formula| formula.names());
        let key_of = |name: &Name| Some((name.clone(), policy.validators().get(name)?.key));
        let message = to_binary(&Request {
            wanted: wanted.iter().map(|(slot, _)| *slot).collect(),
            max_size: max_size as u32,
            formula: formula.map(ToString::to_string).unwrap_or_default(),
            validators: names.filter_map(key_of).collect(),
        });
        let mut request = Outgoing::new(PLUGIN_VALIDATE);
        request.start(0, message.into());
        Self {
            request,
            deliveries,
            max_size,
            wanted,
            proof: Incoming::default(),
            answer: None,
            code: Incoming::default(),
        }
    }

    pub(super) fn is_done(&self) -> bool {
        self.wanted.is_empty()
    }

    /// Ignores whatever is not of the plugin under way: late copies, and the rest of a refused one.
    pub(super) fn on_chunk(&mut self, frame_type: u64, chunk: &Chunk<'_>) {
        let is_current = (self.wanted.front()).is_some_and(|(slot, _)| *slot == chunk.slot);
        if is_current && let Err(cause) = self.collect(frame_type, chunk) {
            self.finish(|_| Err(cause));
        }
    }

    pub(super) fn abandon(&mut self) {
        while !self.is_done() {
            self.finish(|_| Err(Cause::Incomplete));
        }
    }

    fn collect(&mut self, frame_type: u64, chunk: &Chunk<'_>) -> Result<(), Cause> {
        let limit = self.max_size;
        let oversized = |size| Err(Cause::Oversized { size, limit });
        if frame_type == PLUGIN {
            if chunk.length > limit + COMPRESSION_SLACK {
                return oversized(chunk.length);
            }
            self.code.insert(chunk);
        } else if self.answer.is_none() {
            if chunk.length > PROOF_BYTES {
                return Err(Cause::Malformed("proof"));
            }
            self.proof.insert(chunk);
            if let Some(message) = self.proof.whole() {
                let answer: Answer = wire::read(&message).ok_or(Cause::Malformed("proof"))?;
                if answer.size as usize > limit {
                    return oversized(answer.size as usize);
                }
                self.answer = Some(answer);
            }
        }
        if self.answer.is_none() {
            return Ok(());
        }
        let compressed = self.code.whole();
        let has_all = |answer: &mut Answer| compressed.is_some() || !answer.code_follows;
        if let Some(answer) = self.answer.take_if(has_all) {
            self.finish(|binding| {
                Ok(Content {
                    binding,
                    answer,
                    compressed,
                })
            });
        }
        Ok(())
    }

    fn finish(&mut self, content: impl FnOnce(Binding) -> Result<Content, Cause>) {
        (self.proof, self.answer, self.code) = Default::default();
        if let Some((_, binding)) = self.wanted.pop_front() {
            self.deliveries.push(Delivery {
                name: binding.name.to_string(),
                content: content(binding),
            });
        }
    }
}
