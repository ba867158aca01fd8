//! Guest memory with four-level page tables, which a test fills mapping by mapping. It is public so that the tests of
//! other crates can use it too.

use std::collections::HashMap;
use std::io;
use std::rc::Rc;

use crate::paging::{
    ADDRESS, AddressSpace, HUGE, Memory, PAGE_SIZE, PRESENT, Page, USER, WRITABLE, entry, index,
};

/// Further tables follow the root.
pub const ROOT: u64 = 0x1_0000_0000;
const ROOT_LEVEL: u32 = 4;

#[derive(Default)]
pub struct TestMemory {
    pages: HashMap<u64, Page>,
    tables: u64,
}

impl TestMemory {
    fn page_mut(&mut self, address: u64) -> &mut Page {
        self.pages
            .entry(address & ADDRESS)
            .or_insert([0; PAGE_SIZE as usize])
    }

    pub fn space(&self) -> AddressSpace<'_> {
        AddressSpace::new(self, ROOT, ROOT_LEVEL).expect("this memory never fails")
    }

    pub fn write(&mut self, address: u64, bytes: &[u8]) {
        for (address, byte) in (address..).zip(bytes) {
            self.page_mut(address)[(address % PAGE_SIZE) as usize] = *byte;
        }
    }

    /// Adds a leaf at `level`, and the tables above it.
    pub fn map(&mut self, address: u64, level: u32, physical: u64, flags: u64) {
        let mut table = ROOT;
        for above in (level + 1..=ROOT_LEVEL).rev() {
            let mut link = entry(self.page_mut(table), index(address, above));
            if link == 0 {
                self.tables += 1;
                link = (ROOT + self.tables * PAGE_SIZE) | PRESENT | WRITABLE | USER;
                self.write(
                    table + 8 * index(address, above) as u64,
                    &link.to_le_bytes(),
                );
            }
            table = link & ADDRESS;
        }
        let leaf = physical | PRESENT | flags | if level > 1 { HUGE } else { 0 };
        self.write(
            table + 8 * index(address, level) as u64,
            &leaf.to_le_bytes(),
        );
    }
}

impl Memory for TestMemory {
    fn page(&self, address: u64) -> io::Result<Option<Rc<Page>>> {
        Ok(self.pages.get(&address).copied().map(Rc::new))
    }
}
