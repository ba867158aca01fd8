//! The cell's page tables: one for each *view*, that is, for the program and for each protected library. The monitor
//! writes them from outside, in the `Pool`, and fills them as they fault.
//!
//! Nothing here flushes a TLB. Whoever takes an entry away then changes the host's mapping too, for which KVM flushes.
//! And no address ever passes from one owner to another, so a stale entry could give nothing away.

use std::io::{self, Result};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use louver_monitor::{EXECUTE, WRITE};
use louver_sys::PAGE;
use louver_sys::memory::exposed;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::stub::{AREAS, KERNEL};

pub const GIB: u64 = 1 << 30;
pub const BLOCK: u64 = 2 << 20;
/// Each view's root is the first page of a GiB of its own, from this one on. With VMFUNC, CR3 always
/// names this one, and each EPT shows another in its place.
pub const FIRST_ROOT: u64 = 4 * GIB;
/// The first tables in the pool are the roots.
const TABLES: u64 = AREAS + BLOCK;

/// Ring 0 sees the current root through this entry of its own.
const SELF_INDEX: u64 = 510;
/// An entry that is not present, and holds twice the view's number.
const VIEW_INDEX: u64 = 256;
pub const VIEW_WORD: u64 = 0xffff << 48 | (SELF_INDEX * 0x80_4020_1000) | (8 * VIEW_INDEX);

/// Present, accessed and dirty.
const LEAF: u64 = 0x61;
const WRITABLE: u64 = 1 << 1;
const USER: u64 = 1 << 2;
const LARGE: u64 = 1 << 7;
const NO_EXECUTE: u64 = 1 << 63;
const LINK: u64 = 0x21 | WRITABLE | USER;

/// The cell's first GiB, which only ring 0 and the processor's walks can reach.
#[derive(Clone, Copy)]
pub struct Pool(&'static [AtomicU64]);

pub struct Tables {
    pub pool: Pool,
    views: usize,
    used: u64,
}

impl Pool {
    #[allow(unsafe_code)]
    fn new() -> Result<Self> {
        let (access, flags) = (
            ProtFlags::READ | ProtFlags::WRITE,
            MapFlags::PRIVATE | MapFlags::NORESERVE,
        );
        // SAFETY: the kernel picks free addresses, so nothing is replaced, and the advice changes no contents. The
        // mapping is aligned, a GiB of zeroes, and never unmapped, so it is a valid `'static` slice of atomics.
        unsafe {
            let start = mm::mmap_anonymous(std::ptr::null_mut(), GIB as usize, access, flags)?;
            // It fails where there are no huge pages.
            let _ = mm::madvise(start, GIB as usize, Advice::LinuxNoHugepage);
            Ok(Self(std::slice::from_raw_parts(
                start.cast(),
                GIB as usize / 8,
            )))
        }
    }

    pub fn host_address(self, offset: u64) -> u64 {
        exposed(self.0.as_ptr()) + offset
    }

    pub fn load(self, offset: u64) -> u64 {
        self.0[offset as usize / 8].load(Ordering::Acquire)
    }

    pub fn store(self, offset: u64, words: &[u64]) {
        let places = self.0[offset as usize / 8..].iter();
        (places.zip(words)).for_each(|(place, word)| place.store(*word, Ordering::Release));
    }
}

fn span(level: u32) -> u64 {
    PAGE << (9 * (level - 1))
}

fn entry(table: u64, level: u32, address: u64) -> u64 {
    table + 8 * (address / span(level) % 512)
}

/// The offset in the pool of a view's root.
pub fn root(view: usize) -> u64 {
    TABLES + view as u64 * PAGE
}

pub fn root_in_cell(view: usize) -> u64 {
    FIRST_ROOT + view as u64 * GIB
}

impl Tables {
    pub fn new(views: usize) -> Result<Self> {
        let mut tables = Self {
            pool: Pool::new()?,
            views,
            used: root(views),
        };
        let (pool, directory) = (tables.pool, tables.descend(root(0), 2, KERNEL)?);
        pool.store(
            directory,
            &[LEAF | LARGE, AREAS | LEAF | LARGE | WRITABLE | NO_EXECUTE],
        );
        let kernel = pool.load(entry(root(0), 4, KERNEL)) & !USER;
        for view in 0..views {
            pool.store(entry(root(view), 4, KERNEL), &[kernel]);
            pool.store(
                root(view) + 8 * SELF_INDEX,
                &[root(view) | LEAF | NO_EXECUTE],
            );
            pool.store(root(view) + 8 * VIEW_INDEX, &[2 * view as u64]);
        }
        Ok(tables)
    }

    /// Returns the table of that level.
    fn descend(&mut self, mut table: u64, lowest: u32, address: u64) -> Result<u64> {
        for level in (lowest + 1..=4).rev() {
            let place = entry(table, level, address);
            if self.pool.load(place) & (LARGE | 1) != 1 {
                if self.used == GIB {
                    return Err(io::Error::other("its page tables have outgrown 1 GiB"));
                }
                self.pool.store(place, &[self.used | LINK]);
                self.used += PAGE;
            }
            table = self.pool.load(place) & !(PAGE - 1);
        }
        Ok(table)
    }

    /// The range lies within one block. `target` is where it starts in the cell's physical memory.
    pub fn fill(&mut self, view: usize, range: Range<u64>, target: u64, access: u64) -> Result<()> {
        let flags = LEAF
            | USER
            | if access & WRITE != 0 { WRITABLE } else { 0 }
            | if access & EXECUTE == 0 { NO_EXECUTE } else { 0 };
        let block = entry(self.descend(root(view), 2, range.start)?, 2, range.start);
        // A table is never taken out, since a processor may have cached the way to it.
        if range.end - range.start == BLOCK && self.pool.load(block) & (LARGE | 1) != 1 {
            self.pool.store(block, &[target | flags | LARGE]);
            return Ok(());
        }
        let first = entry(self.descend(root(view), 1, range.start)?, 1, range.start);
        for page in 0..(range.end - range.start) / PAGE {
            self.pool
                .store(first + 8 * page, &[(target + page * PAGE) | flags]);
        }
        Ok(())
    }

    fn clear_below(&self, table: u64, level: u32, range: Range<u64>) {
        let mut start = range.start;
        while start < range.end {
            let end = (start + 1).next_multiple_of(span(level)).min(range.end);
            let place = entry(table, level, start);
            match self.pool.load(place) {
                0 => {}
                leaf if level == 1 || leaf & LARGE != 0 => self.pool.store(place, &[0]),
                link => self.clear_below(link & !(PAGE - 1), level - 1, start..end),
            }
            start = end;
        }
    }

    /// The range lies in the lower half.
    pub fn clear(&self, range: &Range<u64>) {
        (0..self.views).for_each(|view| self.clear_below(root(view), 4, range.clone()));
    }
}
