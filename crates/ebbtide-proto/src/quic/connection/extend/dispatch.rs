//! Calls the hooks of an operation.

use super::{Connection, Context};
use crate::error::Code;
use crate::extension::table::Hook;
use crate::extension::{Anchor, Call, Fault, Operation};

/// The arguments of a decision, the choice included.
const DECISION_ARGUMENTS: usize = 4;

impl Connection {
    /// An instance leaves its slot while it runs, which is how a cycle shows.
    pub(super) fn enter(
        &mut self,
        hook: Hook,
        operation: &Operation,
        arguments: &[u64],
        input: &[u8],
        output: &mut Vec<u8>,
    ) -> Result<u64, Fault> {
        let Some(mut instance) = self.table().slots[hook.slot].instance.take() else {
            let cycle = "a cycle of operations led back to it";
            return Err(self.blame(hook, operation, cycle));
        };
        output.clear();
        let call = Call {
            hook: hook.index,
            operation,
            anchor: hook.anchor,
            arguments,
            input,
            output,
        };
        let may_write = !hook.anchor.is_passive() && !matches!(operation, Operation::Init);
        let result = instance.run(&mut Context::new(self, hook.slot, may_write), call);
        // One that has failed is in no state to hear of the close.
        match result {
            Ok(_) => self.table().slots[hook.slot].instance = Some(instance),
            Err(_) => self.table().retire(hook.slot),
        }
        result.map_err(|fault| self.blame(hook, operation, fault))
    }

    #[cold]
    fn blame(&mut self, hook: Hook, operation: &Operation, what: impl std::fmt::Display) -> Fault {
        let name = self.table().slots[hook.slot].definition.name();
        Fault::new(format!("{name} failed in {operation}: {what}"))
    }

    /// Closes the connection over something that the replacer of `operation` gave back.
    #[cold]
    pub(super) fn reject(&mut self, operation: &Operation, what: String) {
        if let Some(hook) = self.table().find(operation, Anchor::Replace) {
            let fault = self.blame(hook, operation, format_args!("invalid output: {what}"));
            self.on_fault(&fault);
        }
    }

    #[cold]
    pub(super) fn on_fault(&mut self, fault: &Fault) {
        let error = Code::INTERNAL_ERROR.because(format!("extension {fault}"));
        let now = self.table().now;
        self.fail(now, error);
    }

    /// Runs the passive hooks at one anchor.
    #[inline]
    pub(super) fn try_watchers(
        &mut self,
        operation: &Operation,
        anchor: Anchor,
        arguments: &[u64],
        input: &[u8],
    ) -> Result<(), Fault> {
        let input = if operation.has_private_input() {
            &[]
        } else {
            input
        };
        // By slot, since a hook that stops watching changes the places of those after it.
        let mut first = 0;
        loop {
            let is_next = |hook: &Hook| hook.anchor == anchor && hook.slot >= first;
            let Some(hook) = self.table().hooks(operation).find(is_next) else {
                return Ok(());
            };
            first = hook.slot + 1;
            self.enter(hook, operation, arguments, input, &mut Vec::new())?;
        }
    }

    pub(super) fn watch(&mut self, operation: &Operation, anchor: Anchor, arguments: &[u64]) {
        if let Err(fault) = self.try_watchers(operation, anchor, arguments, &[]) {
            self.on_fault(&fault);
        }
    }

    /// Runs an operation in which the core does nothing itself. Returns the result of the hook at
    /// `anchor`, if there is one.
    pub(super) fn try_operation(
        &mut self,
        operation: &Operation,
        anchor: Anchor,
        arguments: &[u64],
        input: &[u8],
        output: &mut Vec<u8>,
    ) -> Result<Option<u64>, Fault> {
        if !self.hooked(operation) {
            return Ok(None);
        }
        let replacer = self.table().find(operation, anchor);
        if replacer.is_none() && matches!(operation, Operation::Named(_)) {
            return Ok(None);
        }
        self.try_watchers(operation, Anchor::Pre, arguments, input)?;
        let result = replacer.map(|hook| self.enter(hook, operation, arguments, input, output));
        let result = result.transpose()?;
        self.try_watchers(operation, Anchor::Post, arguments, input)?;
        Ok(result)
    }

    /// The same for the core's own calls, where a fault closes the connection.
    pub(super) fn run_operation(
        &mut self,
        operation: &Operation,
        arguments: &[u64],
        input: &[u8],
        output: &mut Vec<u8>,
    ) -> Option<u64> {
        let result = self.try_operation(operation, Anchor::Replace, arguments, input, output);
        result.inspect_err(|fault| self.on_fault(fault)).ok()?
    }

    #[inline]
    pub(super) fn announce(&mut self, event: &Operation, arguments: &[u64], input: &[u8]) {
        if self.hooked(event)
            && let Err(fault) = self.try_watchers(event, Anchor::Post, arguments, input)
        {
            self.on_fault(&fault);
        }
    }

    pub(super) fn try_own(
        &mut self,
        slot: usize,
        operation: &Operation,
        arguments: &[u64],
    ) -> Result<u64, Fault> {
        let hook = self.table().hooks(operation).find(|hook| hook.slot == slot);
        hook.map_or(Ok(0), |hook| {
            self.enter(hook, operation, arguments, &[], &mut Vec::new())
        })
    }

    pub(super) fn run_own(&mut self, slot: usize, operation: &Operation, arguments: &[u64]) {
        if let Err(fault) = self.try_own(slot, operation, arguments) {
            self.on_fault(&fault);
        }
    }

    /// Has the core choose, and then any replacer. Returns the replacer's choice, if it is `valid`.
    pub(super) fn decide(
        &mut self,
        operation: &Operation,
        (arguments, input): (&[u64], &[u8]),
        core: impl FnOnce(&mut Self) -> u64,
        valid: impl FnOnce(u64) -> bool,
    ) -> Option<u64> {
        if let Err(fault) = self.try_watchers(operation, Anchor::Pre, arguments, input) {
            self.on_fault(&fault);
        }
        let (mut all, last) = ([0; DECISION_ARGUMENTS], arguments.len());
        all[..last].copy_from_slice(arguments);
        all[last] = core(self);
        let mut choice = None;
        if let Some(hook) = self.table().find(operation, Anchor::Replace) {
            match self.enter(hook, operation, &all[..=last], input, &mut Vec::new()) {
                Ok(result) if valid(result) => (choice, all[last]) = (Some(result), result),
                Ok(result) => self.reject(operation, format!("{result} is out of range")),
                Err(fault) => self.on_fault(&fault),
            }
        }
        if let Err(fault) = self.try_watchers(operation, Anchor::Post, &all[..=last], input) {
            self.on_fault(&fault);
        }
        choice
    }
}
