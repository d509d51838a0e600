//! Integers as sums of unknowns, in WebAssembly's wrapping arithmetic, and comparisons of them.

use crate::trust::limits::{PROOF_IMPLICATIONS, PROOF_TERMS};

/// An index into [`Unknowns`]. Those made later have larger ones.
pub(super) type Id = usize;

/// The bits of an integer type: 32 or 64.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Width(pub(super) u32);

impl Width {
    pub(super) const I32: Self = Self(32);
    pub(super) const I64: Self = Self(64);

    pub(super) fn max(self) -> u64 {
        u64::MAX >> (64 - self.0)
    }
}

/// A constant plus multiples of unknowns.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Sum {
    pub(super) constant: u64,
    /// Sorted, and with no factor of zero.
    pub(super) terms: Vec<(Id, u64)>,
}

impl Sum {
    pub(super) fn constant(constant: u64) -> Self {
        Self {
            constant,
            terms: Vec::new(),
        }
    }

    pub(super) fn as_constant(&self) -> Option<u64> {
        self.terms.is_empty().then_some(self.constant)
    }

    pub(super) fn as_unknown(&self) -> Option<Id> {
        match (self.constant, &self.terms[..]) {
            (0, [(id, 1)]) => Some(*id),
            _ => None,
        }
    }

    /// `self + factor * other`.
    pub(super) fn plus(&self, factor: u64, other: &Self, width: Width) -> Self {
        let add = |to: u64, part: u64| to.wrapping_add(part.wrapping_mul(factor)) & width.max();
        let mut terms = self.terms.clone();
        for &(id, times) in &other.terms {
            match terms.binary_search_by_key(&id, |term| term.0) {
                Ok(index) => terms[index].1 = add(terms[index].1, times),
                Err(index) => terms.insert(index, (id, add(0, times))),
            }
        }
        terms.retain(|term| term.1 != 0);
        Self {
            constant: add(self.constant, other.constant),
            terms,
        }
    }

    pub(super) fn minus(&self, other: &Self, width: Width) -> Self {
        self.plus(u64::MAX, other, width)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Relation {
    Differs,
    Below { signed: bool, or_equal: bool },
}

/// A comparison that is known to hold.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Fact {
    pub(super) left: Sum,
    pub(super) relation: Relation,
    pub(super) right: Sum,
    pub(super) width: Width,
}

/// What is known of a value that is not a sum of others.
#[derive(Clone, Debug)]
pub(super) struct Unknown {
    /// Low bits that are zero.
    pub(super) zeros: u32,
    /// The most that it is, unsigned.
    pub(super) max: u64,
    /// Another unknown, of which this is at most half.
    pub(super) halves: Option<Id>,
    /// What holds if it is zero, and if it is not.
    pub(super) implies: [Vec<Fact>; 2],
}

impl Unknown {
    pub(super) const ANY: Self = Self {
        zeros: 0,
        max: u64::MAX,
        halves: None,
        implies: [Vec::new(), Vec::new()],
    };
}

#[derive(Default)]
pub(super) struct Unknowns(Vec<Unknown>);

impl Unknowns {
    pub(super) fn next_id(&self) -> Id {
        self.0.len()
    }

    pub(super) fn add(&mut self, mut unknown: Unknown) -> Sum {
        (unknown.implies.iter_mut()).for_each(|facts| facts.truncate(PROOF_IMPLICATIONS));
        self.0.push(unknown);
        Sum {
            constant: 0,
            terms: vec![(self.0.len() - 1, 1)],
        }
    }

    pub(super) fn any(&mut self) -> Sum {
        self.add(Unknown::ANY)
    }

    /// A value that is `a` or `b`.
    pub(super) fn either(&mut self, a: &Sum, b: &Sum) -> Sum {
        if a == b {
            return a.clone();
        }
        self.add(Unknown {
            zeros: self.zeros(a).min(self.zeros(b)),
            max: self.max(a).max(self.max(b)),
            ..Unknown::ANY
        })
    }

    /// Stands an unknown in for a sum that has grown long.
    pub(super) fn shorten(&mut self, sum: Sum) -> Sum {
        if sum.terms.len() <= PROOF_TERMS {
            return sum;
        }
        self.add(Unknown {
            zeros: self.zeros(&sum),
            ..Unknown::ANY
        })
    }

    pub(super) fn get(&self, sum: &Sum) -> Option<&Unknown> {
        sum.as_unknown().map(|id| &self.0[id])
    }

    /// How many low bits are sure to be zero.
    pub(super) fn zeros(&self, sum: &Sum) -> u32 {
        let terms = sum.terms.iter();
        let zeros = terms.map(|&(id, times)| times.trailing_zeros() + self.0[id].zeros);
        zeros.fold(sum.constant.trailing_zeros(), u32::min)
    }

    /// An unsigned upper bound. One that exceeds the type's says nothing.
    pub(super) fn max(&self, sum: &Sum) -> u64 {
        sum.terms.iter().fold(sum.constant, |max, &(id, times)| {
            max.saturating_add(times.saturating_mul(self.0[id].max))
        })
    }

    /// What follows from `value` being zero, and from its not being zero.
    pub(super) fn implications(&self, value: &Sum, width: Width) -> [Vec<Fact>; 2] {
        let known = self.get(value).map(|unknown| unknown.implies.clone());
        let [if_zero, mut otherwise] = known.unwrap_or_default();
        otherwise.push(Fact {
            left: value.clone(),
            relation: Relation::Differs,
            right: Sum::default(),
            width,
        });
        [if_zero, otherwise]
    }

    /// The result of an instruction that tests for `fact`.
    pub(super) fn test(&mut self, fact: Fact) -> Sum {
        let opposite = match fact.relation {
            Relation::Differs => None,
            Relation::Below { signed, or_equal } => Some(Fact {
                left: fact.right.clone(),
                relation: Relation::Below {
                    signed,
                    or_equal: !or_equal,
                },
                right: fact.left.clone(),
                width: fact.width,
            }),
        };
        self.flag([Vec::from_iter(opposite), vec![fact]])
    }

    /// The result of `eqz`.
    pub(super) fn not(&mut self, value: &Sum, width: Width) -> Sum {
        let [if_zero, otherwise] = self.implications(value, width);
        self.flag([otherwise, if_zero])
    }

    fn flag(&mut self, implies: [Vec<Fact>; 2]) -> Sum {
        self.add(Unknown {
            max: 1,
            implies,
            ..Unknown::ANY
        })
    }

    /// The result of an instruction with two integer operands.
    pub(super) fn apply(&mut self, operation: Operation, a: Sum, b: Sum, width: Width) -> Sum {
        let zero = Sum::default();
        let shift = b.as_constant().map(|bits| bits % u64::from(width.0));
        let compare = |left, relation, right| Fact {
            left,
            relation,
            right,
            width,
        };
        let sum = match (operation, a.as_constant(), b.as_constant(), shift) {
            (Operation::Add, ..) => a.plus(1, &b, width),
            (Operation::Sub, ..) => a.minus(&b, width),
            (Operation::Mul, Some(factor), ..) => zero.plus(factor, &b, width),
            (Operation::Mul, _, Some(factor), _) => zero.plus(factor, &a, width),
            (Operation::Shl, .., Some(bits)) => zero.plus(1 << bits, &a, width),
            (Operation::ShrU, .., Some(bits @ 1..)) => self.quotient(&a, 1 << bits, width),
            (Operation::DivU, _, Some(divisor @ 2..), _) => self.quotient(&a, divisor, width),
            (Operation::And, ..) => {
                let [[_, a_set], [_, b_set]] = [&a, &b].map(|v| self.implications(v, width));
                self.add(Unknown {
                    zeros: self.zeros(&a).max(self.zeros(&b)),
                    max: self.max(&a).min(self.max(&b)),
                    halves: None,
                    implies: [Vec::new(), [a_set, b_set].concat()],
                })
            }
            (Operation::Or, ..) => {
                let [[a_clear, _], [b_clear, _]] = [&a, &b].map(|v| self.implications(v, width));
                self.add(Unknown {
                    zeros: self.zeros(&a).min(self.zeros(&b)),
                    implies: [[a_clear, b_clear].concat(), Vec::new()],
                    ..Unknown::ANY
                })
            }
            (Operation::Ne, ..) => self.test(compare(a, Relation::Differs, b)),
            (Operation::Eq, ..) => self.flag([vec![compare(a, Relation::Differs, b)], Vec::new()]),
            (Operation::Less { signed, or_equal }, ..) => {
                self.test(compare(a, Relation::Below { signed, or_equal }, b))
            }
            (Operation::Greater { signed, or_equal }, ..) => {
                self.test(compare(b, Relation::Below { signed, or_equal }, a))
            }
            _ => self.any(),
        };
        self.shorten(sum)
    }

    fn quotient(&mut self, dividend: &Sum, divisor: u64, width: Width) -> Sum {
        self.add(Unknown {
            max: self.max(dividend).min(width.max()) / divisor,
            halves: dividend.as_unknown(),
            ..Unknown::ANY
        })
    }
}

#[derive(Clone, Copy)]
pub(super) enum Operation {
    Add,
    Sub,
    Mul,
    DivU,
    Shl,
    ShrU,
    And,
    Or,
    Eq,
    Ne,
    Less { signed: bool, or_equal: bool },
    Greater { signed: bool, or_equal: bool },
}

impl Operation {
    /// The instructions whose results are followed. Any other yields an unknown.
    pub(super) fn of(operator: &wasmparser::Operator<'_>) -> Option<(Self, Width)> {
        let less = |signed, or_equal| Self::Less { signed, or_equal };
        let greater = |signed, or_equal| Self::Greater { signed, or_equal };
        macro_rules! table {
            ($($narrow:ident $wide:ident => $operation:expr,)*) => {
                match operator {
                    $(wasmparser::Operator::$narrow => Some(($operation, Width::I32)),
                    wasmparser::Operator::$wide => Some(($operation, Width::I64)),)*
                    _ => None,
                }
            };
        }
        table! {
            I32Add I64Add => Self::Add,
            I32Sub I64Sub => Self::Sub,
            I32Mul I64Mul => Self::Mul,
            I32DivU I64DivU => Self::DivU,
            I32Shl I64Shl => Self::Shl,
            I32ShrU I64ShrU => Self::ShrU,
            I32And I64And => Self::And,
            I32Or I64Or => Self::Or,
            I32Eq I64Eq => Self::Eq,
            I32Ne I64Ne => Self::Ne,
            I32LtU I64LtU => less(false, false),
            I32LtS I64LtS => less(true, false),
            I32LeU I64LeU => less(false, true),
            I32LeS I64LeS => less(true, true),
            I32GtU I64GtU => greater(false, false),
            I32GtS I64GtS => greater(true, false),
            I32GeU I64GeU => greater(false, true),
            I32GeS I64GeS => greater(true, true),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_sums_and_conditions_are_cut_short() {
        let (mut unknowns, mut sum, width) = (Unknowns::default(), Sum::default(), Width::I32);
        for terms in (1..=PROOF_TERMS).chain([1]) {
            let longer = sum.plus(1, &unknowns.any(), width);
            sum = unknowns.shorten(longer);
            assert_eq!(sum.terms.len(), terms);
        }
        let fact = Fact {
            left: sum,
            relation: Relation::Differs,
            right: Sum::default(),
            width,
        };
        let condition = unknowns.add(Unknown {
            implies: [Vec::new(), vec![fact; 100]],
            ..Unknown::ANY
        });
        assert_eq!(
            unknowns.0[condition.terms[0].0].implies[1].len(),
            PROOF_IMPLICATIONS
        );
    }
}
