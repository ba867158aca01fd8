//! Which memory a monitor may touch on behalf of a *domain*, the part of a process that holds one protected library.
//! The monitor's own accesses ignore protection keys and a cell's page tables, so an address that a library supplies
//! goes through `Reach::check` first. That allows the domain's heap and, if the library sees its caller, the program's
//! memory.

use std::io::Result;
use std::ops::Range;

use louver_crossing::keys;
use louver_sys::errno;
use louver_sys::memory::Memory;

use crate::pages;

/// The gap left at the end of a domain's addresses. A signal's frame, or the bytes beside a page, must not reach across
/// it.
pub const MARGIN: u64 = 1 << 16;

pub fn heap(domain: usize) -> Range<u64> {
    keys::slice(domain) + keys::HEAP..keys::slice(domain + 1) - MARGIN
}

/// A domain, as one thread sees it.
#[derive(Clone, Copy)]
pub struct Reach {
    pub thread: i32,
    pub domain: usize,
    /// If the library sees its caller: a test of whether a start and a size lie in the caller's memory.
    pub is_callers: Option<fn(u64, u64) -> bool>,
}

impl Memory for Reach {
    fn thread_id(self) -> i32 {
        self.thread
    }
}

impl Reach {
    /// The address of an offset in the domain.
    pub fn at(self, offset: u64) -> u64 {
        keys::slice(self.domain) + offset
    }

    /// The monitor reaches no further for a domain than that could itself.
    pub fn check(self, address: u64, size: u64) -> Result<()> {
        let heap = heap(self.domain);
        let is_own = heap.contains(&address) && heap.end - address >= size;
        (is_own || size == 0 || self.is_callers.is_some_and(|it| it(address, size)))
            .then_some(())
            .ok_or(errno(libc::EFAULT))
    }

    pub fn checked_write(self, address: u64, bytes: &[u8]) -> Result<()> {
        (self.check(address, bytes.len() as u64)).and_then(|()| self.write(address, bytes))
    }

    pub fn checked_read(self, address: u64, size: usize) -> Result<Vec<u8>> {
        (self.check(address, size as u64)).and_then(|()| self.read(address, size))
    }

    /// The pages of that range, if the domain may map or unmap them.
    pub fn own_range(self, start: u64, length: u64) -> Result<Range<u64>> {
        let (range, heap) = (pages(start, length)?, heap(self.domain));
        (heap.start <= range.start && range.end <= heap.end && length > 0)
            .then_some(range)
            .ok_or(errno(libc::EINVAL))
    }
}
