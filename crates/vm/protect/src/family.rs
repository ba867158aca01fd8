//! Finds the root page tables of a guest's processes, including those that no vCPU is running.
//!
//! All processes of one kernel, its *family*, have the same last entry in their roots, since that maps the kernel. So
//! the kernel module can search the guest's RAM for pages that end in that entry, with no knowledge of the guest's own
//! lists. `shared_code` and `survey` use this.

use std::time::{Duration, Instant};

use louver_ioctl::abi;
use louver_x86::paging::{ADDRESS, Memory, PAE_LEVELS, PAGE_SIZE, PRESENT};
use zerocopy::FromBytes;

use crate::memory::{Ram, address_space};
use crate::{Error, Result, Vm};

/// The time allowed for the search of all memory, during which the guest runs.
const PATIENCE: Duration = Duration::from_secs(600);

#[derive(Clone, Copy)]
pub struct Family {
    vcpu: abi::VcpuState,
    last_link: u64,
}

fn last_link(ram: &Ram, vcpu: &abi::VcpuState) -> Result<u64> {
    let entry = match vcpu.levels {
        PAE_LEVELS => vcpu.root.pdptes[3],
        levels => address_space(ram, &vcpu.root, levels)?.last_entry(),
    };
    Ok(entry & (ADDRESS | PRESENT))
}

impl Family {
    /// The family of the root that `vcpu` is on. None if that root's last entry is not present.
    pub fn of(ram: &Ram, vcpu: &abi::VcpuState) -> Result<Option<Self>> {
        let (vcpu, last_link) = (*vcpu, last_link(ram, vcpu)?);
        Ok((last_link & PRESENT != 0).then_some(Self { vcpu, last_link }))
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
        Ok((last_link(ram, &vcpu)? == self.last_link).then_some(vcpu))
    }

    /// Calls `visit` with each resident root. The guest runs on, so any may be freed meanwhile.
    pub fn search(&self, vm: &Vm, mut visit: impl FnMut(u64) -> Result<()>) -> Result<()> {
        let (deadline, is_pae) = (Instant::now() + PATIENCE, self.vcpu.levels == PAE_LEVELS);
        let mut next = 0;
        while let Some((roots, rest)) = vm.control.find_roots(next, self.last_link, is_pae)? {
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
