//! Whether a loop must end: the search for a test that cannot hold on every round.

use super::value::{Fact, Id, Relation, Sum, Unknowns, Width};

/// One round of a loop, from its head back to its head by any path.
pub(super) struct Round<'a> {
    pub(super) unknowns: &'a Unknowns,
    /// Unknowns before this one were made before the loop, and are the same on every round. From
    /// it on, one for each of `variables` stands for that local at the start of the round.
    pub(super) first: Id,
    /// Each local that the loop writes: its value on entering the loop, and after the round.
    pub(super) variables: Vec<(&'a Sum, &'a Sum)>,
}

/// A value that is `start + n * step` on round `n`.
struct Progression {
    start: Sum,
    step: u64,
}

impl Round<'_> {
    /// Whether `fact`, which holds whenever the loop goes round, must fail on some round.
    pub(super) fn ends_by(&self, fact: &Fact) -> bool {
        self.meets(fact) || self.leaves_range(fact) || self.dwindles(fact)
    }

    /// The two sides must differ, yet their difference reaches zero. Steps of an odd multiple of
    /// 2^k visit every number that has the same k low bits.
    fn meets(&self, fact: &Fact) -> bool {
        let may_be_equal = matches!(fact.relation, Relation::Below { or_equal: true, .. });
        let difference = self.progression(&fact.left.minus(&fact.right, fact.width), fact.width);
        difference.is_some_and(|Progression { start, step }| {
            !may_be_equal && step != 0 && self.unknowns.zeros(&start) >= step.trailing_zeros()
        })
    }

    /// One side is fixed, and the values that fail the test are too many in a row to step over.
    fn leaves_range(&self, fact: &Fact) -> bool {
        let Relation::Below { signed, or_equal } = fact.relation else {
            return false;
        };
        let [Some(left), Some(right)] =
            [&fact.left, &fact.right].map(|side| self.progression(side, fact.width))
        else {
            return false;
        };
        let (beyond, step) = match (left.step, right.step) {
            (step @ 1.., 0) => {
                let (_, most) = self.range(&right.start, signed, fact.width);
                (fact.width.max() - most, step)
            }
            (0, step @ 1..) => (self.range(&left.start, signed, fact.width).0, step),
            _ => return false,
        };
        beyond.saturating_add(u64::from(!or_equal)) >= 1 << step.trailing_zeros()
    }

    /// A local is at least halved on each round, and the loop stops when it is zero.
    fn dwindles(&self, fact: &Fact) -> bool {
        let positive = match (fact.relation, fact.left.as_constant()) {
            (Relation::Differs, _) if fact.right.as_constant() == Some(0) => &fact.left,
            (Relation::Below { signed, or_equal }, Some(floor))
                if !signed && (floor > 0 || !or_equal) =>
            {
                &fact.right
            }
            _ => return false,
        };
        let mut variables = (self.first..).zip(&self.variables);
        variables.any(|(id, (_, after))| {
            self.unknowns
                .get(after)
                .is_some_and(|u| u.halves == Some(id))
                && (positive == *after || positive.as_unknown() == Some(id))
        })
    }

    fn progression(&self, sum: &Sum, width: Width) -> Option<Progression> {
        let (mut start, mut step) = (Sum::constant(sum.constant), 0u64);
        for &(id, times) in &sum.terms {
            let itself = Sum {
                constant: 0,
                terms: vec![(id, 1)],
            };
            let Some(index) = id.checked_sub(self.first) else {
                start = start.plus(times, &itself, width);
                continue;
            };
            let (on_entry, after) = self.variables.get(index)?;
            let stride = after.minus(&itself, width).as_constant()?;
            start = start.plus(times, on_entry, width);
            step = step.wrapping_add(stride.wrapping_mul(times)) & width.max();
        }
        Some(Progression { start, step })
    }

    /// The least and the most that `sum` can be, counted from the type's lowest value.
    fn range(&self, sum: &Sum, signed: bool, width: Width) -> (u64, u64) {
        let zero = if signed { 1 << (width.0 - 1) } else { 0 };
        match (sum.as_constant(), self.unknowns.max(sum)) {
            (Some(value), _) => (value ^ zero, value ^ zero),
            (None, max) if max <= width.max() - zero => (zero, zero + max),
            _ => (0, width.max()),
        }
    }
}
