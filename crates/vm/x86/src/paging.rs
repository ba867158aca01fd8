//! Walks a guest's page tables in software, in each mode: two levels, which `narrow` makes look like PAE, PAE itself,
//! and four and five levels.
//!
//! An [`AddressSpace`] translates an address, reads through it, or lists all that is mapped. It gets guest-physical
//! pages from a [`Memory`], so the same walk serves for plain RAM and for the EPT that user mode has. Level 1 is the
//! lowest. A hostile guest's tables may loop or be huge, so a listing takes a bound on their number.

use std::collections::HashSet;
use std::io;
use std::rc::Rc;

pub const PAGE_SIZE: u64 = 4096;
pub const ENTRIES: usize = 512;
/// Of 32-bit paging without PAE.
pub const NARROW_LEVELS: u32 = 2;
/// PAE counts its four registers as a level.
pub const PAE_LEVELS: u32 = 3;
/// Its pages are of 1 GiB.
const HIGHEST_LEAF_LEVEL: u32 = 3;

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
    level == 1 || (level <= HIGHEST_LEAF_LEVEL && entry & HUGE != 0)
}

fn canonical(address: u64, levels: u32) -> u64 {
    if levels == PAE_LEVELS {
        return address & u64::from(u32::MAX);
    }
    let unused = 64 - span(levels + 1).trailing_zeros();
    ((address << unused).cast_signed() >> unused).cast_unsigned()
}

fn table_of(entries: impl IntoIterator<Item = u64>) -> Rc<Page> {
    let mut table = [0; PAGE_SIZE as usize];
    for (bytes, entry) in table.as_chunks_mut().0.iter_mut().zip(entries) {
        *bytes = entry.to_le_bytes();
    }
    Rc::new(table)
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
    root: Rc<Page>,
    levels: u32,
    is_narrow: bool,
}

impl<'a> AddressSpace<'a> {
    /// With four or five `levels`. A root outside memory maps nothing.
    pub fn new(memory: &'a dyn Memory, cr3: u64, levels: u32) -> io::Result<Self> {
        let root = memory.page(cr3 & ADDRESS)?.unwrap_or_else(|| table_of([]));
        Ok(Self {
            memory,
            root,
            levels,
            is_narrow: false,
        })
    }

    pub fn pae(memory: &'a dyn Memory, pdptes: [u64; 4]) -> Self {
        Self {
            memory,
            // These entries have no rights to withhold.
            root: table_of(pdptes.map(|entry| entry & (ADDRESS | PRESENT) | WRITABLE | USER)),
            levels: PAE_LEVELS,
            is_narrow: false,
        }
    }

    pub fn without_pae(memory: &'a dyn Memory, cr3: u64) -> Self {
        Self {
            is_narrow: true,
            ..Self::pae(memory, narrow::pdptes(cr3))
        }
    }

    /// The table of that `level` at `address`.
    fn linked(&self, address: u64, level: u32) -> io::Result<Option<Rc<Page>>> {
        if self.is_narrow {
            narrow::widened(self.memory, address, level)
        } else {
            self.memory.page(address)
        }
    }

    /// The width of the kernel that uses this kind of paging.
    pub fn bits(&self) -> u32 {
        if self.levels > PAE_LEVELS { 64 } else { 32 }
    }

    /// What lies below `end`, under those entries of the root that are `wanted`.
    pub fn below(&self, end: u64, wanted: impl Fn(u64) -> bool) -> Self {
        let entries = (0..index(end, self.levels)).map(|slot| entry(&self.root, slot));
        Self {
            root: table_of(entries.map(|entry| if wanted(entry) { entry } else { 0 })),
            ..*self
        }
    }

    /// The table at `level` on the way to `address`, and the rights so far.
    pub fn table(&self, address: u64, level: u32) -> io::Result<Option<(Rc<Page>, Rights)>> {
        if level >= self.levels {
            let is_canonical = canonical(address, self.levels) == address;
            return Ok(is_canonical.then(|| (self.root.clone(), Rights::ALL)));
        }
        let Some((parent, rights)) = self.table(address, level + 1)? else {
            return Ok(None);
        };
        let link = entry(&parent, index(address, level + 1));
        if link & PRESENT == 0 || is_leaf(link, level + 1) {
            return Ok(None);
        }
        Ok(self
            .linked(link & ADDRESS, level)?
            .map(|table| (table, rights.through(link))))
    }

    pub fn translate(&self, address: u64) -> io::Result<Option<Mapping>> {
        for level in 1..=HIGHEST_LEAF_LEVEL {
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

    /// The pages that are `wanted`, in order. A table that is linked many times, as
    /// Linux's espfix does, is listed once.
    pub fn pages(
        &self,
        max_tables: usize,
        wanted: impl Fn(&Mapping) -> bool,
    ) -> Result<Vec<Mapping>, WalkError> {
        let mut walk = Walk {
            space: self,
            wanted: &wanted,
            max_tables,
            seen: HashSet::new(),
            found: Vec::new(),
        };
        walk.list(&self.root, self.levels, 0, Rights::ALL)?;
        Ok(walk.found)
    }

    pub fn supervisor_pages(&self, max_tables: usize) -> Result<Vec<Mapping>, WalkError> {
        self.pages(max_tables, |page| !page.rights.user)
    }
}

struct Walk<'a> {
    space: &'a AddressSpace<'a>,
    wanted: &'a dyn Fn(&Mapping) -> bool,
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
    ) -> Result<(), WalkError> {
        if !self.seen.insert((table, level, rights)) {
            return Ok(());
        }
        if self.seen.len() >= self.max_tables || self.found.len() > self.max_tables * 16 {
            return Err(WalkError::TooManyTables(std::mem::take(&mut self.found)));
        }
        match self.space.linked(table, level)? {
            Some(table) => self.list(&table, level, base, rights),
            None => Ok(()),
        }
    }

    fn list(
        &mut self,
        table: &Page,
        level: u32,
        base: u64,
        rights: Rights,
    ) -> Result<(), WalkError> {
        let present = || {
            (0..ENTRIES)
                .map(|slot| (slot, entry(table, slot)))
                .filter(|(_, e)| e & PRESENT != 0)
        };
        let children: Vec<u64> = present()
            .filter(|(_, e)| !is_leaf(*e, level) && !self.space.is_narrow)
            .map(|(_, e)| e & ADDRESS)
            .collect();
        let mut empty = self.space.memory.are_empty(&children)?.into_iter();

        for (slot, entry) in present() {
            let address = canonical(base + slot as u64 * span(level), self.space.levels);
            let rights = rights.through(entry);
            if is_leaf(entry, level) {
                let page = leaf(address, entry, level, rights);
                self.found.extend(Some(page).filter(self.wanted));
            } else if empty.next() != Some(true) {
                self.visit(entry & ADDRESS, level - 1, address, rights)?;
            }
        }
        Ok(())
    }
}

mod narrow;
#[cfg(test)]
mod tests;
