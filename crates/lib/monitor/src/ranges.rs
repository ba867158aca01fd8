//! A set of addresses.

use std::collections::BTreeMap;
use std::ops::Range;

/// Each start has its end. They do not overlap.
#[derive(Clone, Default)]
pub struct Ranges(BTreeMap<u64, u64>);

impl Ranges {
    pub fn contains(&self, address: u64) -> bool {
        self.0
            .range(..=address)
            .next_back()
            .is_some_and(|(_, end)| *end > address)
    }

    pub fn remove(&mut self, range: &Range<u64>) {
        while let Some((&start, &end)) = self
            .0
            .range(..range.end)
            .next_back()
            .filter(|(_, end)| **end > range.start)
        {
            self.0.remove(&start);
            self.0.extend(
                [(start, range.start), (range.end, end)]
                    .into_iter()
                    .filter(|(start, end)| start < end),
            );
            if start <= range.start {
                return;
            }
        }
    }

    pub fn insert(&mut self, range: &Range<u64>) {
        self.remove(range);
        let before = self
            .0
            .range(..range.start)
            .next_back()
            .filter(|(_, end)| **end == range.start);
        let start = before.map_or(range.start, |(start, _)| *start);
        let end = self.0.remove(&range.end).unwrap_or(range.end);
        self.0.insert(start, end);
    }

    /// The start of the first part that is large enough.
    pub fn find(&self, within: &Range<u64>, size: u64) -> Option<u64> {
        let first = self.0.range(..=within.start).next_back();
        let from = first.map_or(within.start, |(start, _)| *start);
        let mut parts = (self.0.range(from..within.end.max(from)))
            .map(|(start, end)| within.start.max(*start)..within.end.min(*end));
        parts
            .find(|part| part.end.saturating_sub(part.start) >= size)
            .map(|part| part.start)
    }

    /// Removes the first part that is large enough.
    pub fn take(&mut self, size: u64) -> Option<Range<u64>> {
        let start = self.find(&(0..u64::MAX), size)?;
        Some(start..start + size).inspect(|range| self.remove(range))
    }
}

#[test]
fn agrees_with_a_list_of_flags() {
    let (mut ranges, mut flags) = (Ranges::default(), [false; 16]);
    for step in 0..2000u64 {
        let (start, is_in) = (step * 7 % 13, step % 3 != 0);
        let range = start..start + 1 + step % 4;
        if is_in {
            ranges.insert(&range)
        } else {
            ranges.remove(&range)
        }
        flags[range.start as usize..range.end as usize].fill(is_in);
        assert!((0..16).all(|at| ranges.contains(at) == flags[at as usize]));
        assert_eq!(
            ranges.clone().take(5).map(|it| it.start as usize),
            flags.windows(5).position(|it| it == [true; 5])
        );
        assert_eq!(
            ranges.find(&(3..12), 4).map(|it| it as usize - 3),
            flags[3..12].windows(4).position(|it| it == [true; 4])
        );
    }
}
