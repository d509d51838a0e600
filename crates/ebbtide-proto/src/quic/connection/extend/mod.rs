//! Runs a connection's extensions.
//!
//! `dispatch` calls hooks, `context` is what they see, and `attach` covers their beginning and end.
//! `events`, `decisions` and `frames` are the operations. Without extensions, each place that calls
//! in here costs one untaken branch.

use std::time::{Duration, Instant};

use bytes::Bytes;

use super::Connection;
use crate::Transmit;
use crate::extension::table::{Deferred, Extensions, State};
use crate::extension::{Anchor, CallError, Operation};

mod attach;
mod context;
mod decisions;
mod dispatch;
mod events;
mod frames;
mod recovered;

pub use self::context::Context;
pub(super) use self::decisions::Signal;

impl Connection {
    /// The names of the active extensions, or after the close, of those that were.
    pub fn extensions(&self) -> Vec<String> {
        let slots = self.extensions.iter().flat_map(|all| &all.slots);
        let listed = slots.filter(|slot| slot.state == State::Active && slot.definition.0.listed);
        listed.map(|slot| slot.definition.name().into()).collect()
    }

    /// Runs an operation that an extension has at [`Anchor::External`], and returns its result and
    /// output. Follow it with [`poll_transmit`](Self::poll_transmit).
    pub fn call_extension(
        &mut self,
        now: Instant,
        operation: &str,
        input: &[u8],
    ) -> Result<(u64, Vec<u8>), CallError> {
        if !self.lifecycle.is_open() {
            return Err(CallError::Closed);
        }
        self.set_extension_time(now);
        let (operation, mut output) = (Operation::Named(operation.into()), Vec::new());
        match self.try_operation(&operation, Anchor::External, &[], input, &mut output) {
            Ok(Some(result)) => Ok((result, output)),
            Ok(None) => Err(CallError::Unknown),
            Err(fault) => {
                self.on_fault(&fault);
                Err(CallError::Failed(fault))
            }
        }
    }

    /// Takes the oldest message that the extension of this name has for the application. The newest
    /// mebibyte of them is kept.
    pub fn read_extension_message(&mut self, name: &str) -> Option<Bytes> {
        let slots = self.extensions.iter_mut().flat_map(|all| &mut all.slots);
        let mut named = slots.filter(|slot| slot.definition.name() == name);
        named.find_map(|slot| slot.messages.pop())
    }

    /// For code that runs only where there are extensions.
    #[inline]
    fn table(&mut self) -> &mut Extensions {
        self.extensions.as_mut().expect("one was attached")
    }

    #[inline]
    fn hooked(&self, operation: &Operation) -> bool {
        let extensions = self.extensions.as_ref();
        extensions.is_some_and(|all| all.has_kind(operation))
    }

    #[inline]
    pub(super) fn set_extension_time(&mut self, now: Instant) {
        if let Some(extensions) = &mut self.extensions {
            extensions.now = now;
        }
    }

    /// Microseconds since the connection was created.
    fn moment(&self, at: Instant) -> u64 {
        micros(at.saturating_duration_since(self.clock.created))
    }

    pub(super) fn poll_extended(
        &mut self,
        now: Instant,
        buffer: &mut [u8],
        max_segments: usize,
    ) -> Option<Transmit> {
        self.set_extension_time(now);
        if !self.table().deferred.is_empty() {
            self.run_deferred();
            self.settle_paths(now);
        }
        self.choose_stream();
        let was_open = self.lifecycle.is_open();
        let transmit = self.next_transmit(now, buffer, max_segments);
        // A hook may have reserved a frame, or failed, and the caller stops at `None`.
        let has_more = transmit.is_none() && (self.report_idle() || !self.lifecycle.is_open());
        match has_more && was_open {
            true => self.next_transmit(now, buffer, max_segments),
            false => transmit,
        }
    }

    pub(super) fn on_extension_timeout(&mut self, now: Instant) {
        for slot in 0..self.extensions.as_ref().map_or(0, |all| all.slots.len()) {
            let entry = &mut self.table().slots[slot];
            if entry.state == State::Active && entry.timer.take_if(|at| *at <= now).is_some() {
                self.run_own(slot, &Operation::Timer, &[]);
            }
        }
        self.run_deferred();
    }

    /// Called where no packet is half handled and no extension is running.
    #[inline]
    pub(super) fn run_deferred(&mut self) {
        while let Some(extensions) = &mut self.extensions {
            let Some(next) = extensions.deferred.pop_front() else {
                extensions.requests = 0;
                return;
            };
            if self.lifecycle.is_open() {
                self.run_one(next);
            }
        }
    }

    fn run_one(&mut self, deferred: Deferred) {
        match deferred {
            Deferred::Fate(operation, tag) => {
                self.run_operation(&operation, &[tag], &[], &mut Vec::new());
            }
            Deferred::Inject {
                slot,
                path,
                number,
                payload,
            } => _ = self.with_path(path, |this| this.replay(slot, number, &payload)),
            Deferred::Recovered(path, number) => self.on_recovered_by_peer(path, number),
            Deferred::Probe(path, count) => _ = self.with_path(path, |this| this.probe_now(count)),
        }
    }
}

#[inline]
fn micros(time: Duration) -> u64 {
    time.as_micros() as u64
}
