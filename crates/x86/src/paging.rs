//! Four-level paging.

use std::collections::HashSet;
use std::io;
use std::ops::Range;
use std::rc::Rc;

pub const PAGE_SIZE: u64 = 4096;
pub const ENTRIES: usize = 512;
pub const ROOT_LEVEL: u32 = 4;
pub const UPPER_HALF: u64 = 0xffff_8000_0000_0000;
/// The root's entries for each half of the address space.
pub const USER_SLOTS: Range<usize> = 0..ENTRIES / 2;
pub const ALL_SLOTS: Range<usize> = 0..ENTRIES;

pub const PRESENT: u64 = 1;
pub const WRITABLE: u64 = 1 << 1;
pub const USER: u64 = 1 << 2;
pub const HUGE: u64 = 1 << 7;
pub const NO_EXECUTE: u64 = 1 << 63;
pub const ADDRESS: u64 = 0x000f_ffff_ffff_f000;

pub type Page = [u8; PAGE_SIZE as usize];

/// Guest-physical memory.
pub trait Memory {
    /// The page at an aligned address, or `None` if there is none.
    fn page(&self, address: u64) -> io::Result<Option<Rc<Page>>>;

    /// For each page, whether it is known to hold no entry. Only a shortcut.
    fn are_empty(&self, addresses: &[u64]) -> io::Result<Vec<bool>> {
        Ok(vec![false; addresses.len()])
    }
}

/// What every level of a walk allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rights {
    pub writable: bool,
    pub user: bool,
    pub executable: bool,
}

impl Rights {
    const ALL: Self = Self {
        writable: true,
        user: true,
        executable: true,
    };

    fn through(self, entry: u64) -> Self {
        Self {
            writable: self.writable && entry & WRITABLE != 0,
            user: self.user && entry & USER != 0,
            executable: self.executable && entry & NO_EXECUTE == 0,
        }
    }
}

/// One present page, of any size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub start: u64,
    pub size: u64,
    pub physical: u64,
    pub rights: Rights,
}

#[derive(Debug, thiserror::Error)]
pub enum WalkError {
    /// Holds the pages that were found before the walk gave up.
    #[error("too many page tables")]
    TooManyTables(Vec<Mapping>),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// How much address space one entry of a level covers.
pub const fn span(level: u32) -> u64 {
    PAGE_SIZE << (9 * (level - 1))
}

pub const fn index(address: u64, level: u32) -> usize {
    (address / span(level)) as usize % ENTRIES
}

pub fn entry(table: &Page, index: usize) -> u64 {
    u64::from_le_bytes(table.as_chunks().0[index])
}

fn is_leaf(entry: u64, level: u32) -> bool {
    level == 1 || (level < ROOT_LEVEL && entry & HUGE != 0)
}

fn canonical(address: u64) -> u64 {
    ((address << 16).cast_signed() >> 16).cast_unsigned()
}

fn leaf(address: u64, entry: u64, level: u32, rights: Rights) -> Mapping {
    let size = span(level);
    Mapping {
        start: address & !(size - 1),
        size,
        physical: entry & ADDRESS & !(size - 1),
        rights,
    }
}

pub struct AddressSpace<'a> {
    memory: &'a dyn Memory,
    root: u64,
}

impl<'a> AddressSpace<'a> {
    pub fn new(memory: &'a dyn Memory, cr3: u64) -> Self {
        Self {
            memory,
            root: cr3 & ADDRESS,
        }
    }

    /// The table at `level` on the way to `address`, and the rights so far.
    pub fn table(&self, address: u64, level: u32) -> io::Result<Option<(Rc<Page>, Rights)>> {
        if level == ROOT_LEVEL {
            let root = self
                .memory
                .page(self.root)?
                .filter(|_| canonical(address) == address);
            return Ok(root.map(|root| (root, Rights::ALL)));
        }
        let Some((parent, rights)) = self.table(address, level + 1)? else {
            return Ok(None);
        };
        let link = entry(&parent, index(address, level + 1));
        if link & PRESENT == 0 || is_leaf(link, level + 1) {
            return Ok(None);
        }
        Ok(self
            .memory
            .page(link & ADDRESS)?
            .map(|table| (table, rights.through(link))))
    }

    pub fn translate(&self, address: u64) -> io::Result<Option<Mapping>> {
        for level in 1..ROOT_LEVEL {
            if let Some((table, rights)) = self.table(address, level)? {
                let entry = entry(&table, index(address, level));
                let present = entry & PRESENT != 0 && is_leaf(entry, level);
                return Ok(present.then(|| leaf(address, entry, level, rights.through(entry))));
            }
        }
        Ok(None)
    }

    /// Up to `size` bytes, ending early at the first that is not mapped.
    pub fn read(&self, mut address: u64, size: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(size);
        while bytes.len() < size {
            let Some(mapping) = self.translate(address)? else {
                break;
            };
            let physical = mapping.physical + (address - mapping.start);
            let Some(page) = self.memory.page(physical & ADDRESS)? else {
                break;
            };
            let rest = &page[(physical % PAGE_SIZE) as usize..];
            let piece = rest.len().min(size - bytes.len());
            bytes.extend_from_slice(&rest[..piece]);
            address = address.wrapping_add(piece as u64);
        }
        Ok(bytes)
    }

    /// The supervisor pages under the root's `slots`, in order. A table that
    /// is linked many times, as Linux's espfix does, is listed once.
    pub fn supervisor_pages(
        &self,
        slots: Range<usize>,
        max_tables: usize,
    ) -> Result<Vec<Mapping>, WalkError> {
        let mut walk = Walk {
            memory: self.memory,
            max_tables,
            seen: HashSet::new(),
            found: Vec::new(),
        };
        walk.visit(self.root, ROOT_LEVEL, 0, Rights::ALL, slots)?;
        Ok(walk.found)
    }
}

struct Walk<'a> {
    memory: &'a dyn Memory,
    max_tables: usize,
    seen: HashSet<(u64, u32, Rights)>,
    found: Vec<Mapping>,
}

impl Walk<'_> {
    fn visit(
        &mut self,
        table: u64,
        level: u32,
        base: u64,
        rights: Rights,
        slots: Range<usize>,
    ) -> Result<(), WalkError> {
        if !self.seen.insert((table, level, rights)) {
            return Ok(());
        }
        if self.seen.len() > self.max_tables || self.found.len() > self.max_tables * 16 {
            return Err(WalkError::TooManyTables(std::mem::take(&mut self.found)));
        }
        let Some(table) = self.memory.page(table)? else {
            return Ok(());
        };
        let present = || {
            slots
                .clone()
                .map(|slot| (slot, entry(&table, slot)))
                .filter(|(_, e)| e & PRESENT != 0)
        };
        let children: Vec<u64> = present()
            .filter(|(_, e)| !is_leaf(*e, level))
            .map(|(_, e)| e & ADDRESS)
            .collect();
        let mut empty = self.memory.are_empty(&children)?.into_iter();

        for (slot, entry) in present() {
            let address = canonical(base + slot as u64 * span(level));
            let rights = rights.through(entry);
            if is_leaf(entry, level) {
                if !rights.user {
                    self.found.push(leaf(address, entry, level, rights));
                }
            } else if empty.next() != Some(true) {
                self.visit(entry & ADDRESS, level - 1, address, rights, ALL_SLOTS)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{ROOT, TestMemory};

    const TEXT: u64 = 0xffff_ffff_8100_0000;

    #[test]
    fn reads_across_pages_and_stops_at_a_hole() {
        let mut memory = TestMemory::default();
        memory.map(TEXT, 1, 0x9000, 0);
        memory.map(TEXT + PAGE_SIZE, 1, 0x5000, 0);
        memory.write(0x9ffe, b"ab");
        memory.write(0x5000, b"cd");
        let space = AddressSpace::new(&memory, ROOT);
        assert_eq!(space.read(TEXT + 0xffe, 4).unwrap(), b"abcd");
        assert_eq!(space.read(TEXT + 0x1ffe, 4).unwrap().len(), 2);
    }

    #[test]
    fn ignores_the_pat_bit_of_a_huge_page() {
        let mut memory = TestMemory::default();
        memory.map(TEXT, 2, 0x20_1000, NO_EXECUTE);
        let mapping = AddressSpace::new(&memory, ROOT)
            .translate(TEXT + 5)
            .unwrap()
            .unwrap();
        assert_eq!((mapping.start, mapping.physical), (TEXT, 0x20_0000));
        assert!(!mapping.rights.executable);
    }

    #[test]
    fn refuses_an_address_that_is_not_canonical() {
        let mut memory = TestMemory::default();
        memory.map(TEXT, 1, 0x9000, 0);
        let space = AddressSpace::new(&memory, ROOT);
        assert_eq!(space.translate(TEXT & !(1 << 60)).unwrap(), None);
    }

    #[test]
    fn lists_supervisor_pages_of_both_halves_and_no_user_page() {
        let mut memory = TestMemory::default();
        memory.map(0x1000, 1, 0x1000, USER);
        memory.map(0x2000, 1, 0x2000, 0);
        memory.map(TEXT, 2, 0x20_0000, 0);
        let space = AddressSpace::new(&memory, ROOT);
        let starts = |slots| -> Vec<u64> {
            space
                .supervisor_pages(slots, 100)
                .unwrap()
                .iter()
                .map(|m| m.start)
                .collect()
        };
        assert_eq!(starts(ALL_SLOTS), [0x2000, TEXT]);
        assert_eq!(starts(USER_SLOTS), [0x2000]);
    }

    #[test]
    fn a_walk_that_gives_up_keeps_what_it_found() {
        let mut memory = TestMemory::default();
        for directory in 0..10 {
            memory.map(directory * span(3), 2, 0, 0);
        }
        let result = AddressSpace::new(&memory, ROOT).supervisor_pages(USER_SLOTS, 5);
        assert!(matches!(result, Err(WalkError::TooManyTables(found)) if found.len() == 3));
    }

    #[test]
    fn a_root_that_links_only_itself_ends_quickly() {
        let mut memory = TestMemory::default();
        memory.write(ROOT, &(ROOT | PRESENT).to_le_bytes().repeat(ENTRIES));
        let space = AddressSpace::new(&memory, ROOT);
        assert_eq!(
            space.supervisor_pages(ALL_SLOTS, 100).unwrap().len(),
            ENTRIES
        );
        assert!(matches!(
            space.supervisor_pages(ALL_SLOTS, 2),
            Err(WalkError::TooManyTables(_))
        ));
    }
}
