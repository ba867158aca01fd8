//! A set of addresses. A program chooses some of the ranges, and `RangeSet` would panic at an empty one.

use std::io::Result;
use std::ops::Range;

use louver_sys::errno;

#[derive(Clone, Default)]
pub struct Ranges(rangemap::RangeSet<u64>);

impl Ranges {
    pub fn contains(&self, address: u64) -> bool {
        self.0.contains(&address)
    }

    pub fn remove(&mut self, range: &Range<u64>) {
        if !range.is_empty() {
            self.0.remove(range.clone());
        }
    }

    pub fn insert(&mut self, range: &Range<u64>) {
        if !range.is_empty() {
            self.0.insert(range.clone());
        }
    }

    /// The start of the first part that is large enough.
    pub fn find(&self, within: &Range<u64>, size: u64) -> Option<u64> {
        let mut parts = (self.0.overlapping(within))
            .map(|it| it.start.max(within.start)..it.end.min(within.end));
        parts
            .find(|part| part.end.saturating_sub(part.start) >= size)
            .map(|part| part.start)
    }

    /// Removes the first part that is large enough, or fails with ENOMEM.
    pub fn take(&mut self, size: u64) -> Result<Range<u64>> {
        let start = self.find(&(0..u64::MAX), size).ok_or(errno(libc::ENOMEM))?;
        Ok(start..start + size).inspect(|range| self.remove(range))
    }
}
