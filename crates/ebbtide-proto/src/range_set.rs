//! A set of integers, stored as sorted ranges that neither overlap nor touch.

use std::collections::VecDeque;
use std::ops::Range;

#[derive(Debug, Default, Clone)]
pub(crate) struct RangeSet(VecDeque<Range<u64>>);

impl RangeSet {
    /// Adds a range, in constant time when it extends the last one.
    #[inline]
    pub(crate) fn insert(&mut self, range: Range<u64>) {
        match self.0.back_mut() {
            _ if range.is_empty() => {}
            Some(last) if last.end == range.start => last.end = range.end,
            _ => self.merge(range),
        }
    }

    fn merge(&mut self, range: Range<u64>) {
        let touched = self.touched_by(&range);
        if touched.is_empty() {
            return self.0.insert(touched.start, range);
        }
        let start = self.0[touched.start].start.min(range.start);
        let end = self.0[touched.end - 1].end.max(range.end);
        self.0[touched.start] = start..end;
        self.0.drain(touched.start + 1..touched.end);
    }

    pub(crate) fn remove(&mut self, range: Range<u64>) {
        let first = self.0.partition_point(|r| r.end <= range.start);
        let after = self.0.partition_point(|r| r.start < range.end);
        if range.is_empty() || first >= after {
            return;
        }
        let left = self.0[first].start..range.start;
        let right = range.end..self.0[after - 1].end;
        self.0.drain(first..after);
        for rest in [right, left] {
            if !rest.is_empty() {
                self.0.insert(first, rest);
            }
        }
    }

    /// The indices of the ranges that overlap `range` or border on it.
    fn touched_by(&self, range: &Range<u64>) -> Range<usize> {
        let first = self.0.partition_point(|r| r.end < range.start);
        first..self.0.partition_point(|r| r.start <= range.end)
    }

    /// Whether inserting `range` would merge it with another.
    pub(crate) fn touches(&self, range: &Range<u64>) -> bool {
        !self.touched_by(range).is_empty()
    }

    #[inline]
    pub(crate) fn overlaps(&self, range: Range<u64>) -> bool {
        if self.end() <= range.start {
            return false;
        }
        let next = self.0.partition_point(|r| r.end <= range.start);
        self.0[next].start < range.end
    }

    #[inline]
    pub(crate) fn contains(&self, value: u64) -> bool {
        self.overlaps(value..value + 1)
    }

    /// The first part of `range` that the set lacks.
    pub(crate) fn first_missing(&self, mut range: Range<u64>) -> Option<Range<u64>> {
        let next = self.0.partition_point(|r| r.end <= range.start);
        for held in self.0.range(next..).take(2) {
            if held.start <= range.start {
                range.start = held.end;
            } else {
                range.end = range.end.min(held.start);
            }
        }
        (!range.is_empty()).then_some(range)
    }

    /// Removes the ranges that continue from `end`, and returns where that run ends.
    #[inline]
    pub(crate) fn absorb(&mut self, mut end: u64) -> u64 {
        while let Some(first) = self.0.pop_front_if(|first| first.start <= end) {
            end = end.max(first.end);
        }
        end
    }

    pub(crate) fn first(&self) -> Option<Range<u64>> {
        self.0.front().cloned()
    }

    pub(crate) fn pop_first(&mut self) -> Option<Range<u64>> {
        self.0.pop_front()
    }

    /// One past the largest member, or 0 for the empty set.
    #[inline]
    pub(crate) fn end(&self) -> u64 {
        self.0.back().map_or(0, |last| last.end)
    }

    /// The number of ranges.
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn iter(&self) -> impl DoubleEndedIterator<Item = Range<u64>> + Clone + '_ {
        self.0.iter().cloned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn behaves_like_a_bitmap() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let (mut set, mut bits) = (RangeSet::default(), [false; 80]);
            for _ in 0..50 {
                let start = rng.u64(0..64);
                let range = start..start + rng.u64(1..9);
                let held = |i: &u64| bits[*i as usize];
                assert_eq!(set.overlaps(range.clone()), range.clone().any(|i| held(&i)));
                let missing = range.clone().skip_while(held).take_while(|i| !held(i));
                assert!(
                    set.first_missing(range.clone())
                        .into_iter()
                        .flatten()
                        .eq(missing)
                );

                let insert = rng.u8(0..3) > 0;
                bits[range.start as usize..range.end as usize].fill(insert);
                match insert {
                    true => set.insert(range),
                    false => set.remove(range),
                }
                assert!(
                    set.iter()
                        .flatten()
                        .eq((0..80).filter(|&i| bits[i as usize]))
                );
                assert!(
                    set.iter()
                        .zip(set.iter().skip(1))
                        .all(|(a, b)| a.end < b.start)
                );
            }
        }
    }
}
