//! Finds the root page tables of a guest's processes, including those that no vCPU is running.
//!
//! All processes of one kernel, its *family*, have the same last entry in their roots, since that maps the kernel. So
//! the kernel module can search the guest's RAM for pages that have that entry, with no knowledge of the guest's own
//! lists. `shared_code` and `survey` use this.

use std::time::{Duration, Instant};

use louver_ioctl::abi;
use louver_x86::paging::{
    ADDRESS, ENTRIES, Memory, NARROW_LEVELS, PAE_LEVELS, PAGE_SIZE, PRESENT, entry,
};
use zerocopy::FromBytes;

use crate::memory::Ram;
use crate::{Error, Result, Vm};

/// The time allowed for the search of all memory, during which the guest runs.
const PATIENCE: Duration = Duration::from_secs(600);
/// Accessed and dirty.
const FLAGS_OF_USE: u64 = 0x60;

#[derive(Clone, Copy)]
pub struct Family {
    vcpu: abi::VcpuState,
    mark: Mark,
}

/// A slot of the root, and its entry.
type Mark = (usize, u64);

/// The root's last entry. Without PAE that is seldom in use, so it is the last that is present.
fn mark(ram: &Ram, vcpu: &abi::VcpuState) -> Result<Option<Mark>> {
    let is_present = |(_, entry): &Mark| entry & PRESENT != 0;
    let link = |entry| entry & (ADDRESS | PRESENT);
    if vcpu.levels == PAE_LEVELS {
        return Ok(Some((3, link(vcpu.root.pdptes[3]))).filter(is_present));
    }
    Ok(ram.page(vcpu.root.cr3 & ADDRESS)?.and_then(|root| {
        if vcpu.levels != NARROW_LEVELS {
            return Some((ENTRIES - 1, link(entry(&root, ENTRIES - 1)))).filter(is_present);
        }
        let entries = root.as_chunks().0.iter();
        let entries = entries.map(|it| u64::from(u32::from_le_bytes(*it)) & !FLAGS_OF_USE);
        entries.enumerate().rfind(is_present)
    }))
}

impl Family {
    /// The family of the root that `vcpu` is on. None if that root's last entry is not present.
    pub fn of(ram: &Ram, vcpu: &abi::VcpuState) -> Result<Option<Self>> {
        Ok(mark(ram, vcpu)?.map(|mark| Self { vcpu: *vcpu, mark }))
    }

    /// The vCPU as it would be on `root`, if that is still one of the family.
    pub fn member(&self, ram: &Ram, root: u64) -> Result<Option<abi::VcpuState>> {
        let mut vcpu = self.vcpu;
        vcpu.root.cr3 = root;
        if vcpu.levels == PAE_LEVELS {
            let page = ram.page(root & ADDRESS)?;
            let entries = page.and_then(|page| {
                let found = <[u64; 4]>::read_from_prefix(&page[(root % PAGE_SIZE) as usize..]);
                found.ok().map(|(entries, _)| entries)
            });
            vcpu.root.pdptes = entries.unwrap_or_default();
        }
        Ok((mark(ram, &vcpu)? == Some(self.mark)).then_some(vcpu))
    }

    /// Calls `visit` with each resident root. The guest runs on, so any may be freed meanwhile.
    pub fn search(&self, vm: &Vm, mut visit: impl FnMut(u64) -> Result<()>) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        let mut next = 0;
        while let Some((roots, rest)) = vm.control.find_roots(next, self.vcpu.levels, self.mark)? {
            for root in roots {
                if Instant::now() > deadline {
                    return Err(Error::Unresponsive);
                }
                visit(root)?;
            }
            next = rest;
        }
        Ok(())
    }
}
