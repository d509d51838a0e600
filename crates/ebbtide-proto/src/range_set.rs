//! A set of integers, stored as sorted ranges that neither overlap nor touch.

use std::collections::BTreeMap;
use std::ops::{Bound, Range};

/// A peer chooses where the gaps are, so no change may cost more than a look-up in a tree.
#[derive(Debug, Default, Clone)]
pub(crate) struct RangeSet {
    /// The highest range, which is most often the only one. `0..0` in the empty set.
    last: Range<u64>,
    /// The start of each other range, by its end.
    #[expect(clippy::box_collection, reason = "even an empty tree is slow to drop")]
    earlier: Option<Box<BTreeMap<u64, u64>>>,
}

impl RangeSet {
    #[inline]
    fn earlier(&self) -> &BTreeMap<u64, u64> {
        static NONE: BTreeMap<u64, u64> = BTreeMap::new();
        self.earlier.as_deref().unwrap_or(&NONE)
    }

    /// Adds a range, in constant time when it extends the last one.
    #[inline]
    pub(crate) fn insert(&mut self, range: Range<u64>) {
        if range.is_empty() {
            return;
        }
        match self.last.end == range.start {
            true => self.last.end = range.end,
            false => self.merge(range),
        }
    }

    fn merge(&mut self, mut range: Range<u64>) {
        while let Some(held) = self.first_touching(&range) {
            range = range.start.min(held.start)..range.end.max(held.end);
            self.take(&held);
        }
        if range.end > self.last.end {
            std::mem::swap(&mut range, &mut self.last);
        }
        if !range.is_empty() {
            self.earlier
                .get_or_insert_default()
                .insert(range.end, range.start);
        }
    }

    pub(crate) fn remove(&mut self, range: Range<u64>) {
        while let Some(held) = self.first_beyond(range.start)
            && held.start.max(range.start) < range.end
        {
            self.take(&held);
            self.insert(held.start..range.start);
            self.insert(range.end..held.end);
        }
    }

    /// Removes one of the set's own ranges.
    fn take(&mut self, held: &Range<u64>) {
        if *held == self.last {
            let before = self.earlier.as_mut().and_then(|tree| tree.pop_last());
            self.last = before.map_or(0..0, |(end, start)| start..end);
        } else if let Some(tree) = &mut self.earlier {
            tree.remove(&held.end);
        }
    }

    /// The first range that holds `value` or anything higher.
    #[inline]
    fn first_beyond(&self, value: u64) -> Option<Range<u64>> {
        if self.last.end <= value {
            return None;
        } else if self.last.start <= value || self.earlier().is_empty() {
            return Some(self.last.clone());
        }
        let mut beyond = self
            .earlier()
            .range((Bound::Excluded(value), Bound::Unbounded));
        Some((beyond.next()).map_or(self.last.clone(), |(&end, &start)| start..end))
    }

    /// The first range that overlaps `range` or borders on it.
    fn first_touching(&self, range: &Range<u64>) -> Option<Range<u64>> {
        let next = self.first_beyond(range.start.saturating_sub(1));
        next.filter(|held| held.start <= range.end)
    }

    /// Whether inserting `range` would merge it with another.
    pub(crate) fn touches(&self, range: &Range<u64>) -> bool {
        self.first_touching(range).is_some()
    }

    #[inline]
    pub(crate) fn overlaps(&self, range: Range<u64>) -> bool {
        let next = self.first_beyond(range.start);
        next.is_some_and(|held| held.start < range.end)
    }

    #[inline]
    pub(crate) fn contains(&self, value: u64) -> bool {
        self.overlaps(value..value + 1)
    }

    /// The first part of `range` that the set lacks.
    #[inline]
    pub(crate) fn first_missing(&self, mut range: Range<u64>) -> Option<Range<u64>> {
        let mut next = self.first_beyond(range.start);
        if let Some(held) = next.take_if(|held| held.start <= range.start) {
            range.start = held.end;
            next = self.first_beyond(held.end);
        }
        if let Some(held) = next {
            range.end = range.end.min(held.start);
        }
        (!range.is_empty()).then_some(range)
    }

    /// Removes the ranges that continue from `end`, and returns where that run ends.
    #[inline]
    pub(crate) fn absorb(&mut self, mut end: u64) -> u64 {
        while let Some(first) = self.first().filter(|first| first.start <= end) {
            end = end.max(first.end);
            self.take(&first);
        }
        end
    }

    #[inline]
    pub(crate) fn first(&self) -> Option<Range<u64>> {
        if self.is_empty() {
            return None;
        }
        let first = self.earlier().first_key_value();
        Some(first.map_or(self.last.clone(), |(&end, &start)| start..end))
    }

    pub(crate) fn pop_first(&mut self) -> Option<Range<u64>> {
        self.first().inspect(|first| self.take(first))
    }

    /// One past the largest member, or 0 for the empty set.
    #[inline]
    pub(crate) fn end(&self) -> u64 {
        self.last.end
    }

    /// The number of ranges.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.earlier().len() + usize::from(!self.is_empty())
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.last.end == 0
    }

    pub(crate) fn iter(&self) -> impl DoubleEndedIterator<Item = Range<u64>> + Clone + '_ {
        let earlier = self.earlier().iter().map(|(&end, &start)| start..end);
        earlier.chain((!self.is_empty()).then(|| self.last.clone()))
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

                let mut around = range.start.saturating_sub(1)..range.end + 1;
                assert_eq!(set.touches(&range), around.any(|i| held(&i)));
                assert_eq!(
                    (set.len(), set.first()),
                    (set.iter().count(), set.iter().next())
                );
                assert_eq!(set.end(), (0..80).rfind(held).map_or(0, |last| last + 1));
                let (mut rest, run_end) = (set.clone(), (start..80).find(|i| !held(i)).unwrap());
                assert_eq!(rest.absorb(start), run_end);
                assert!(rest.iter().flatten().eq((run_end..80).filter(held)));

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
