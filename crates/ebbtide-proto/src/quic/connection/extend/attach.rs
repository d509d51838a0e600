//! Attaches extensions, and settles in the handshake which of them stay.

use std::time::Instant;

use super::Connection;
use crate::error::{Code, TransportError};
use crate::extension::table::{Extensions, Reported, State};
use crate::extension::{AGREEMENTS, AttachError, Definition, Fault, Operation};
use crate::limits::{EXTENSION_PARAMETER_BYTES, EXTENSIONS};
use crate::wire::cursor::{Forward, Reader, Sink};
use crate::wire::params::Params;

impl Connection {
    /// Attaches an extension to this connection alone. Follow it with
    /// [`poll_transmit`](Self::poll_transmit).
    pub fn attach_extension(
        &mut self,
        now: Instant,
        definition: Definition,
    ) -> Result<(), AttachError> {
        let started = self.attach_late(now, definition)?;
        started.map_err(|fault| {
            self.on_fault(&fault);
            AttachError::Failed(fault)
        })
    }

    /// The inner error is of an extension that got as far as changing the connection.
    pub(super) fn attach_late(
        &mut self,
        now: Instant,
        definition: Definition,
    ) -> Result<Result<(), Fault>, AttachError> {
        if definition.0.agreement.is_some() {
            return Err(AttachError::TooLate);
        }
        if self.psp.is_some() && self.keys.is_some() && definition.reads_payloads() {
            return Err(AttachError::Psp);
        }
        let slot = self.attach(now, definition)?;
        Ok(match self.table().started {
            true => self.try_own(slot, &Operation::Start, &[]).map(drop),
            false => Ok(()),
        })
    }

    /// A connection does without an extension that cannot start, as it would if the peer lacked it.
    pub(in super::super) fn attach_configured(&mut self, now: Instant) {
        for at in 0..self.config.extensions.len() {
            if let Err(error) = self.attach(now, self.config.extensions[at].clone()) {
                let name = self.config.extensions[at].name();
                tracing::warn!(name, %error, "an extension was left out");
            }
        }
    }

    fn attach(&mut self, now: Instant, definition: Definition) -> Result<usize, AttachError> {
        if !self.lifecycle.is_open() {
            return Err(AttachError::Unavailable);
        }
        let slots = self.extensions.as_ref().map_or(&[][..], |all| &all.slots);
        if slots.len() >= EXTENSIONS {
            return Err(AttachError::TooMany);
        }
        let present = slots.iter().filter(|slot| slot.state != State::Dropped);
        definition.check(present.map(|slot| &slot.definition))?;
        let instance = (definition.0.instantiate)().map_err(AttachError::Failed)?;

        let reported = Reported {
            sent: self.stats.packets_sent,
            received: self.stats.packets_received,
            lost: self.stats.packets_lost,
            batch: None,
        };
        let started = self.keys.is_some();
        self.extensions
            .get_or_insert_with(|| Extensions::new(now, reported, started).into())
            .now = now;
        let slot = self.table().add(definition, instance);
        let fault = match self.try_own(slot, &Operation::Init, &[]) {
            Ok(0) => return Ok(slot),
            Ok(code) => Fault::new(format!("init returned {code}")),
            Err(fault) => fault,
        };
        self.table().drop_slot(slot);
        Err(AttachError::Failed(fault))
    }

    /// The transport parameters that extensions add to ours, encoded.
    pub(in super::super) fn write_extension_parameters(&mut self) -> Vec<u8> {
        let (mut out, mut value) = (Vec::new(), Vec::new());
        let Some(extensions) = &self.extensions else {
            return out;
        };
        let offered = extensions
            .slots
            .iter()
            .filter(|s| s.state != State::Dropped);
        for identifier in offered.filter_map(|slot| slot.definition.0.agreement.as_ref()) {
            value.prefixed(identifier.as_bytes());
        }
        if !value.is_empty() {
            out.varint(AGREEMENTS);
            out.prefixed(&value);
        }
        for id in extensions.parameters() {
            let operation = Operation::WriteParameter(id);
            match self.run_operation(&operation, &[], &[], &mut value) {
                None | Some(0) => {}
                Some(_) if out.len() + value.len() > EXTENSION_PARAMETER_BYTES => {
                    self.reject(&operation, format!("{} bytes are too many", value.len()));
                }
                Some(_) => {
                    out.varint(id);
                    out.prefixed(&value);
                }
            }
        }
        out
    }

    /// Settles the agreements, and shows extensions the peer's parameters, which are well formed.
    pub(in super::super) fn read_extension_parameters(
        &mut self,
        encoded: &[u8],
        peer: &Params,
    ) -> Result<(), TransportError> {
        let Some(extensions) = &mut self.extensions else {
            return Ok(());
        };
        let invalid = |id: u64| {
            Code::TRANSPORT_PARAMETER_ERROR.because(format!("invalid value for parameter {id:#x}"))
        };
        let parameters = || {
            let mut from: Forward = Reader(encoded);
            std::iter::from_fn(move || Some((from.varint()?, from.prefixed()?)))
        };
        let list = parameters().find(|(id, _)| *id == AGREEMENTS);
        let mut list: Forward = Reader(list.map_or(&[][..], |(_, value)| value));
        while !list.is_empty() {
            let theirs = list.prefixed().ok_or_else(|| invalid(AGREEMENTS))?;
            for slot in &mut extensions.slots {
                let ours = slot.definition.0.agreement.as_ref();
                if slot.state == State::Offered && ours.map(String::as_bytes) == Some(theirs) {
                    slot.state = State::Active;
                }
            }
        }
        for slot in 0..extensions.slots.len() {
            if extensions.slots[slot].state == State::Offered {
                extensions.drop_slot(slot);
            }
        }
        extensions.review();
        for (id, value) in parameters() {
            let result =
                self.run_operation(&Operation::ReadParameter(id), &[], value, &mut Vec::new());
            if result.is_some_and(|result| result != 0) {
                return Err(invalid(id));
            }
        }
        if self.psp.is_some() && peer.psp.is_some() {
            let extensions = self.table();
            for slot in 0..extensions.slots.len() {
                if extensions.slots[slot].definition.reads_payloads() {
                    extensions.drop_slot(slot);
                }
            }
        }
        Ok(())
    }

    pub(in super::super) fn start_extensions(&mut self) {
        let Some(extensions) = &mut self.extensions else {
            return;
        };
        extensions.started = true;
        for slot in 0..extensions.slots.len() {
            self.run_own(slot, &Operation::Start, &[]);
        }
    }
}
