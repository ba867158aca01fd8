//! A guest's physical memory, read through `/dev/louver` for the page-table walks of `louver_x86`.
//!
//! [`Ram`] is the memory as the guest's kernel has it. [`UserView`] is what one vCPU finds through the EPT that it has
//! in user mode, where the kernel's page tables are replaced.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::rc::Rc;

use louver_ioctl::{Control, abi};
use louver_x86::paging::{AddressSpace, Memory, NARROW_LEVELS, PAE_LEVELS, PAGE_SIZE, Page};

pub fn address_space<'a>(
    memory: &'a dyn Memory,
    root: &abi::RootRegisters,
    levels: u32,
) -> io::Result<AddressSpace<'a>> {
    match levels {
        NARROW_LEVELS => Ok(AddressSpace::without_pae(memory, root.cr3)),
        PAE_LEVELS => Ok(AddressSpace::pae(memory, root.pdptes)),
        _ => AddressSpace::new(memory, root.cr3, levels),
    }
}

/// Each page is read once, so what was read while the VM was held stays as it was then.
pub struct Ram<'a> {
    control: &'a Control,
    pages: RefCell<HashMap<u64, Option<Rc<Page>>>>,
}

impl<'a> Ram<'a> {
    pub fn new(control: &'a Control) -> Self {
        Self {
            control,
            pages: RefCell::default(),
        }
    }
}

impl Memory for Ram<'_> {
    fn page(&self, address: u64) -> io::Result<Option<Rc<Page>>> {
        if let Some(page) = self.pages.borrow().get(&address) {
            return Ok(page.clone());
        }
        let page = self.control.read_ram(address)?.map(Rc::new);
        self.pages.borrow_mut().insert(address, page.clone());
        Ok(page)
    }
}

/// Memory through the EPT that one vCPU has in user mode.
pub struct UserView<'a> {
    pub control: &'a Control,
    pub vcpu: u32,
}

impl Memory for UserView<'_> {
    fn page(&self, address: u64) -> io::Result<Option<Rc<Page>>> {
        Ok(self
            .control
            .read_user_view(self.vcpu, address)?
            .map(Rc::new))
    }

    fn are_empty(&self, addresses: &[u64]) -> io::Result<Vec<bool>> {
        let mut empty = Vec::with_capacity(addresses.len());
        for run in addresses.chunk_by(|a, b| a + PAGE_SIZE == *b) {
            // Asking about a lone page costs as much as reading it.
            if run.len() == 1 {
                empty.push(false);
                continue;
            }
            let kinds = self.control.page_kinds(self.vcpu, run[0], run.len())?;
            empty.extend(
                kinds
                    .iter()
                    .map(|kind| matches!(*kind, abi::PAGE_ZERO | abi::PAGE_ABSENT)),
            );
        }
        Ok(empty)
    }
}
