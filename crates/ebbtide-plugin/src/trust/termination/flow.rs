//! Follows one function's locals and branches, in a single pass.
//!
//! At a loop's head, each local that the loop writes becomes a new unknown, so one reading of the
//! body stands for every round. Memory, globals and the results of calls are always unknown.

use std::collections::BTreeSet;

use wasmparser::{FuncValidator, FunctionBody, Operator, ValidatorResources};

use super::rank::Round;
use super::value::{Fact, Id, Operation, Sum, Unknown, Unknowns, Width};
use super::{Summary, Termination};
use crate::trust::limits::PROOF_FACTS;

/// What holds at one point, on every path that leads there.
#[derive(Clone)]
struct State {
    locals: Vec<Sum>,
    facts: Vec<Fact>,
}

#[derive(Default)]
struct Frame {
    /// The paths that branch to this frame's label, joined.
    label: Option<State>,
    /// The path on which an `if` fails, until its `else`.
    otherwise: Option<State>,
    head: Option<LoopHead>,
}

struct LoopHead {
    offset: usize,
    first: Id,
    /// Each local that the loop writes, and its value on entry.
    variables: Vec<(usize, Sum)>,
}

struct Flow<'a> {
    unknowns: Unknowns,
    /// `None` where no path leads.
    state: Option<State>,
    stack: Vec<Sum>,
    frames: Vec<Frame>,
    summary: Summary,
    steps: &'a mut usize,
}

type Code<'a> = [(Operator<'a>, usize)];

/// Validates a function, and analyses it for as long as `steps` last.
pub(super) fn summarise(
    mut validator: FuncValidator<ValidatorResources>,
    body: &FunctionBody<'_>,
    steps: &mut usize,
) -> wasmparser::Result<Summary> {
    // Nothing below then has to doubt an index or a depth.
    validator.clone().validate(body)?;
    validator.read_locals(&mut body.get_binary_reader())?;
    let code = body.get_operators_reader()?.into_iter_with_offsets();
    let code = code.collect::<wasmparser::Result<Vec<_>>>()?;
    let mut flow = Flow {
        unknowns: Unknowns::default(),
        state: None,
        stack: Vec::new(),
        frames: vec![Frame::default()],
        summary: Summary {
            own: Termination::Proved,
            callees: BTreeSet::new(),
            constant_calls: BTreeSet::new(),
        },
        steps,
    };
    if flow.spend(validator.len_locals() as usize) {
        let locals = (0..validator.len_locals()).map(|_| flow.unknowns.any());
        flow.state = Some(State {
            locals: locals.collect(),
            facts: Vec::new(),
        });
    }
    for (index, (operator, offset)) in code.iter().enumerate() {
        let arity = operator.operator_arity(&validator);
        let (taken, given) = arity.unwrap_or((u32::MAX, 0));
        if !flow.spend(1 + taken as usize + given as usize) {
            break;
        }
        let floor = validator.get_control_frame(0).map_or(0, |f| f.height);
        validator.op(*offset, operator)?;
        let kept = match operator {
            Operator::End | Operator::Else => floor,
            _ => flow.stack.len().saturating_sub(taken as usize).max(floor),
        };
        let operands = flow.stack.split_off(kept.min(flow.stack.len()));
        let result = flow.compute(operator, &operands);
        flow.control(&code[index..], &operands)?;
        flow.stack.extend(result);
        let height = validator.operand_stack_height() as usize;
        flow.stack.resize_with(height, || flow.unknowns.any());
    }
    if *flow.steps == 0 {
        flow.give_up(Termination::TooComplex);
    }
    Ok(flow.summary)
}

impl Flow<'_> {
    fn spend(&mut self, steps: usize) -> bool {
        *self.steps = self.steps.saturating_sub(steps);
        *self.steps > 0
    }

    fn give_up(&mut self, reason: Termination) {
        if self.summary.own == Termination::Proved {
            self.summary.own = reason;
        }
    }

    /// The one result of an instruction, if anything is known of it.
    fn compute(&mut self, operator: &Operator<'_>, operands: &[Sum]) -> Option<Sum> {
        let (state, unknowns) = (self.state.as_mut()?, &mut self.unknowns);
        let at_most = |max| Unknown {
            max,
            ..Unknown::ANY
        };
        Some(match (operator, operands) {
            (Operator::I32Const { value }, _) => Sum::constant(value.cast_unsigned().into()),
            (Operator::I64Const { value }, _) => Sum::constant(value.cast_unsigned()),
            (Operator::LocalGet { local_index }, _) => state.locals[*local_index as usize].clone(),
            (Operator::LocalSet { local_index }, [value]) => {
                state.locals[*local_index as usize] = value.clone();
                return None;
            }
            (Operator::LocalTee { local_index }, [value]) => {
                state.locals[*local_index as usize] = value.clone();
                value.clone()
            }
            (Operator::I32Eqz, [value]) => unknowns.not(value, Width::I32),
            (Operator::I64Eqz, [value]) => unknowns.not(value, Width::I64),
            (Operator::Select, [a, b, _]) => unknowns.either(a, b),
            (Operator::I32Load8U { .. }, _) => unknowns.add(at_most(u8::MAX.into())),
            (Operator::I32Load16U { .. }, _) => unknowns.add(at_most(u16::MAX.into())),
            (_, [a, b]) => {
                let (operation, width) = Operation::of(operator)?;
                unknowns.apply(operation, a.clone(), b.clone(), width)
            }
            _ => return None,
        })
    }

    /// Follows the first instruction of `code`, if it calls or jumps.
    fn control(&mut self, code: &Code<'_>, operands: &[Sum]) -> wasmparser::Result<()> {
        match &code[0].0 {
            Operator::Block { .. } => self.frames.push(Frame::default()),
            Operator::Loop { .. } => {
                let head = self.enter_loop(code);
                self.frames.push(Frame {
                    head,
                    ..Frame::default()
                });
            }
            Operator::If { .. } => {
                let [otherwise, then] = self.fork(operands.last());
                self.state = then;
                self.frames.push(Frame {
                    otherwise,
                    ..Frame::default()
                });
            }
            Operator::Else => {
                let otherwise = self.frames.last_mut().and_then(|f| f.otherwise.take());
                let then = std::mem::replace(&mut self.state, otherwise);
                self.branch(0, then);
            }
            Operator::End => self.end(),
            Operator::Br { relative_depth } => {
                let state = self.state.take();
                self.branch(*relative_depth, state);
            }
            Operator::BrIf { relative_depth } => {
                let [onward, taken] = self.fork(operands.last());
                self.state = onward;
                self.branch(*relative_depth, taken);
            }
            Operator::BrTable { targets } => {
                let depths = targets.targets().chain([Ok(targets.default())]);
                let state = self.state.take();
                for depth in depths.collect::<wasmparser::Result<BTreeSet<_>>>()? {
                    if self.spend(state.as_ref().map_or(0, State::size)) {
                        self.branch(depth, state.clone());
                    }
                }
            }
            Operator::Return | Operator::Unreachable => self.state = None,
            Operator::Call { function_index } if self.state.is_some() => {
                self.summary.callees.insert(*function_index);
                let constant = operands.first().and_then(Sum::as_constant);
                (self.summary.constant_calls)
                    .extend(constant.map(|first| (*function_index, first)));
            }
            Operator::CallIndirect { .. } if self.state.is_some() => {
                self.give_up(Termination::IndirectCall);
            }
            _ => {}
        }
        Ok(())
    }

    /// The states in which `condition` is zero, and is not.
    fn fork(&mut self, condition: Option<&Sum>) -> [Option<State>; 2] {
        let Some(state) = self.state.take() else {
            return [None, None];
        };
        self.spend(state.size());
        let learnt = condition.map(|value| self.unknowns.implications(value, Width::I32));
        learnt.unwrap_or_default().map(|facts| {
            let mut state = state.clone();
            state.facts.extend(facts);
            let excess = state.facts.len().saturating_sub(PROOF_FACTS);
            state.facts.drain(..excess);
            Some(state)
        })
    }

    fn branch(&mut self, depth: u32, state: Option<State>) {
        let index = self.frames.len() - 1 - depth as usize;
        let earlier = self.frames[index].label.take();
        self.frames[index].label = self.join(earlier, state);
    }

    fn join(&mut self, a: Option<State>, b: Option<State>) -> Option<State> {
        let (mut a, b) = match (a, b) {
            (Some(a), Some(b)) => (a, b),
            (a, b) => return a.or(b),
        };
        self.spend(a.size());
        for (ours, theirs) in a.locals.iter_mut().zip(&b.locals) {
            *ours = self.unknowns.either(ours, theirs);
        }
        a.facts.retain(|fact| b.facts.contains(fact));
        Some(a)
    }

    fn enter_loop(&mut self, code: &Code<'_>) -> Option<LoopHead> {
        let (mut written, mut depth) = (BTreeSet::new(), 0);
        for (operator, _) in code {
            *self.steps = self.steps.saturating_sub(1);
            match operator {
                Operator::LocalSet { local_index } | Operator::LocalTee { local_index } => {
                    written.insert(*local_index as usize);
                }
                Operator::Block { .. } | Operator::Loop { .. } | Operator::If { .. } => depth += 1,
                Operator::End if depth == 1 => break,
                Operator::End => depth -= 1,
                _ => {}
            }
        }
        let (state, first) = (self.state.as_mut()?, self.unknowns.next_id());
        let variables = written.into_iter().map(|local| {
            let on_entry = std::mem::replace(&mut state.locals[local], self.unknowns.any());
            (local, on_entry)
        });
        Some(LoopHead {
            offset: code[0].1,
            first,
            variables: variables.collect(),
        })
    }

    fn end(&mut self) {
        let frame = self.frames.pop().unwrap_or_default();
        let Some(head) = frame.head else {
            let arrived = self.state.take();
            let joined = self.join(arrived, frame.otherwise);
            self.state = self.join(joined, frame.label);
            return;
        };
        let Some(again) = frame.label else { return };
        let round = Round {
            unknowns: &self.unknowns,
            first: head.first,
            variables: (head.variables.iter())
                .map(|(local, on_entry)| (on_entry, &again.locals[*local]))
                .collect(),
        };
        if !again.facts.iter().any(|fact| round.ends_by(fact)) {
            self.give_up(Termination::Loop(head.offset as u64));
        }
    }
}

impl State {
    fn size(&self) -> usize {
        self.locals.len() + self.facts.len()
    }
}
