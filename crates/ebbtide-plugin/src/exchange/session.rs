//! The exchange on one connection: what each end lists, what both then run, and who sends what.

use std::sync::Arc;

use ebbtide_proto::Side;
use ebbtide_proto::extension::{
    Anchor, AttachError, Call, Context, Definition, Extension, Fault, Operation,
};
use ebbtide_proto::internal::unlisted;

use super::limits::OFFERS;
use super::message::{Chunk, Outgoing};
use super::receiver::Receiver;
use super::sender::Sender;
use super::shelf::Shelf;
use super::wire::{self, Listed, PLUGINS_TO_INJECT, SUPPORTED_PLUGINS};
use super::wire::{PLUGIN, PLUGIN_PROOF, PLUGIN_VALIDATE};
use super::{Busy, Exchange, Shared};
use crate::trust::Party;
use crate::trust::limits::CACHED_PLUGINS;

/// No plugin can have a name with a space.
const NAME: &str = "plugin exchange";

struct Session {
    shared: Arc<Shared>,
    /// As it was when the connection began, since the handshake commits this end to it.
    shelf: Arc<Shelf>,
    side: Side,
    admitted: bool,
    /// `None` if the peer takes no offers.
    peer_supports: Option<Vec<Listed>>,
    peer_offers: Vec<Listed>,
    sender: Option<Box<Sender>>,
    receiver: Option<Box<Receiver>>,
    busy: Option<Busy>,
}

pub(super) fn definition(shared: Arc<Shared>) -> Definition {
    let parameters = [SUPPORTED_PLUGINS, PLUGINS_TO_INJECT].into_iter();
    let parameters =
        parameters.flat_map(|id| [Operation::WriteParameter(id), Operation::ReadParameter(id)]);
    let frames = [PLUGIN_VALIDATE, PLUGIN_PROOF, PLUGIN].into_iter();
    let frames = frames.flat_map(|frame_type| {
        use Operation::{FrameAcked, FrameLost, ProcessFrame, WriteFrame};
        [WriteFrame, ProcessFrame, FrameAcked, FrameLost].map(|operation| operation(frame_type))
    });
    let definition = Definition::new(NAME, move || {
        Ok(Box::new(Session {
            shelf: shared.shelf(),
            admitted: !shared.settings.guarded,
            shared: shared.clone(),
            side: Side::Client,
            peer_supports: None,
            peer_offers: Vec::new(),
            sender: None,
            receiver: None,
            busy: None,
        }) as Box<dyn Extension>)
    });
    let replaced = parameters.chain(frames).chain([Operation::Start]);
    replaced
        .fold(unlisted(definition), |definition, operation| {
            definition.hook(operation, Anchor::Replace)
        })
        .hook(Operation::Closed, Anchor::Post)
        .hook(Operation::Named(Exchange::ADMIT.into()), Anchor::External)
}

impl Extension for Session {
    fn run(&mut self, cx: &mut Context<'_>, call: Call<'_>) -> Result<u64, Fault> {
        let (argument, mut result) = (call.arguments.first().copied().unwrap_or(0), 0);
        self.side = cx.side();
        match *call.operation {
            Operation::WriteParameter(id) => {
                let list = self.list(id);
                call.output
                    .extend(list.iter().flat_map(|l| wire::write_list(l)));
                return Ok(list.is_some().into());
            }
            Operation::ReadParameter(id) => self.read_parameter(id, call.input),
            Operation::Start => self.start(cx)?,
            Operation::ProcessFrame(frame_type) => match Chunk::read(call.input) {
                Some(chunk) => self.on_chunk(frame_type, &chunk),
                None => return Ok(1),
            },
            Operation::WriteFrame(frame_type) => {
                let outgoing = self.outgoing(frame_type);
                let tag = outgoing.and_then(|o| o.write(argument as usize, call.output));
                result = tag.unwrap_or(0);
            }
            Operation::FrameAcked(frame_type) => {
                if let Some(outgoing) = self.outgoing(frame_type) {
                    outgoing.on_acknowledged(argument);
                }
            }
            Operation::FrameLost(frame_type) => {
                if let Some(outgoing) = self.outgoing(frame_type) {
                    outgoing.on_lost(argument);
                }
            }
            Operation::Named(_) => self.admitted = true,
            Operation::Closed => self.end(),
            _ => {}
        }
        if !self.is_held() {
            self.advance(cx)?;
        }
        Ok(result)
    }
}

impl Session {
    /// Until it is admitted, a client's request is kept, and nothing is asked of it or heard from it.
    fn is_held(&self) -> bool {
        self.side == Side::Server && !self.admitted
    }

    /// A server has read the client's lists by now, and tells it no more than it needs to know.
    fn list(&self, parameter: u64) -> Option<Vec<Listed>> {
        let is_client = self.side == Side::Client;
        if parameter == PLUGINS_TO_INJECT {
            let offers = self.shelf.offered();
            return (!offers.is_empty() && (is_client || self.peer_supports.is_some()))
                .then_some(offers);
        }
        let mut supported = self.shelf.supported();
        supported.retain(|plugin| is_client || self.peer_offers.contains(plugin));
        (is_client || self.peer_supports.is_some()).then_some(supported)
    }

    fn read_parameter(&mut self, parameter: u64, value: &[u8]) {
        let list = |most| wire::read_list(value).filter(|list| list.len() <= most);
        match parameter {
            PLUGINS_TO_INJECT => self.peer_offers = list(OFFERS).unwrap_or_default(),
            _ => self.peer_supports = list(CACHED_PLUGINS),
        }
    }

    /// Both ends work out the same plugins in the same order: those that one offers and the other
    /// supports, the server's first.
    fn start(&mut self, cx: &mut Context<'_>) -> Result<(), Fault> {
        let Some(peer_supports) = self.peer_supports.take() else {
            return Ok(());
        };
        let (offers, supported) = (self.shelf.offered(), self.shelf.supported());
        let ours = offers.iter().filter(|offer| peer_supports.contains(offer));
        let theirs = self.peer_offers.iter().filter(|o| supported.contains(o));
        let agreed: Vec<_> = match self.side {
            Side::Server => ours.chain(theirs).collect(),
            Side::Client => theirs.chain(ours).collect(),
        };
        for plugin in self.shelf.compatible(&agreed) {
            match cx.attach(plugin) {
                // The peer finds the same, and leaves it out too.
                Ok(()) | Err(AttachError::Psp) => {}
                // The peer is about to use it, so going on without is no option.
                Err(error) => return Err(Fault::new(error.to_string())),
            }
        }

        if offers.iter().any(|offer| !peer_supports.contains(offer)) {
            self.sender = Some(Box::new(Sender::new(self.shelf.offers.clone())));
        }
        let slots = (0..).zip(&self.peer_offers);
        let mut missing = slots.filter(|(_, o)| !supported.contains(o)).peekable();
        if missing.peek().is_some() {
            let policy = self.shared.verifier.policy();
            self.receiver = Some(Box::new(Receiver::new(policy, missing)));
        }
        self.busy = Some(Busy::new(&self.shared));
        Ok(())
    }

    fn on_chunk(&mut self, frame_type: u64, chunk: &Chunk<'_>) {
        let is_held = self.is_held();
        match (frame_type, &mut self.sender, &mut self.receiver) {
            (PLUGIN_VALIDATE, Some(sender), _) => sender.on_request(chunk),
            (PLUGIN_PROOF | PLUGIN, _, Some(receiver)) if !is_held => {
                receiver.on_chunk(frame_type, chunk)
            }
            _ => {}
        }
    }

    fn outgoing(&mut self, frame_type: u64) -> Option<&mut Outgoing> {
        Some(match frame_type {
            PLUGIN_VALIDATE => &mut self.receiver.as_mut()?.request,
            PLUGIN_PROOF => &mut self.sender.as_mut()?.proof,
            _ => &mut self.sender.as_mut()?.code,
        })
    }

    fn advance(&mut self, cx: &mut Context<'_>) -> Result<(), Fault> {
        if let Some(sender) = &mut self.sender {
            sender.advance();
        }
        self.hand_over();
        self.sender.take_if(|sender| sender.is_done());
        self.receiver
            .take_if(|r| r.is_done() && r.request.is_delivered());
        if self.sender.is_none() && self.receiver.is_none() {
            self.busy = None;
        }
        for frame_type in [PLUGIN_VALIDATE, PLUGIN_PROOF, PLUGIN] {
            if let Some(outgoing) = self.outgoing(frame_type) {
                outgoing.reserve(cx)?;
            }
        }
        Ok(())
    }

    fn hand_over(&mut self) {
        let peer = match self.side {
            Side::Client => "the server",
            Side::Server => "a client",
        };
        for delivery in self
            .receiver
            .iter_mut()
            .flat_map(|r| r.deliveries.drain(..))
        {
            self.shared.deliver(delivery, Party::Peer(peer.into()));
        }
    }

    fn end(&mut self) {
        if self.is_held() {
            self.receiver = None;
        }
        if let Some(receiver) = &mut self.receiver {
            receiver.abandon();
        }
        self.hand_over();
        (self.sender, self.receiver, self.busy) = (None, None, None);
    }
}
