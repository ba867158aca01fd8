//! Finds, for the audit, guest frames that are both the kernel's code and a page of a process.
//!
//! Any process can switch to the kernel's EPT by VMFUNC. Without MBEC, that EPT cannot tell user fetches from the
//! kernel's, so the process could go on running there from such a frame, with the kernel's memory mapped. The kernel
//! module makes a frame non-executable again when the processor writes to it, but it cannot see DMA fill one.

use std::collections::BTreeSet;

use louver_ioctl::abi;
use louver_x86::paging::{AddressSpace, Mapping, PAGE_SIZE};

use crate::audit::{Content, MAX_TABLES, Region, region, walk_failure};
use crate::family::Family;
use crate::memory::{Ram, address_space};
use crate::{Error, Result, Vm};

const MAX_REGIONS: usize = 4096;

/// The frames of `code` that user mode has in `space`, below `kernel_base`.
pub fn in_space(
    space: &AddressSpace,
    kernel_base: u64,
    code: &BTreeSet<u64>,
) -> Result<Vec<Region>> {
    if code.is_empty() {
        return Ok(Vec::new());
    }
    let code_in = |page: &Mapping| code.range(page.physical..page.physical + page.size);
    let pages = (space.below(kernel_base, |_| true))
        .pages(MAX_TABLES, |page| {
            page.rights.user && code_in(page).next().is_some()
        })
        .map_err(walk_failure)?;
    let regions = pages.iter().flat_map(|page| {
        code_in(page).map(|frame| Region {
            start: page.start + (frame - page.physical),
            size: PAGE_SIZE,
            ..region(page, Content::SharedCode)
        })
    });
    Ok(regions.take(MAX_REGIONS).collect())
}

fn under(vm: &Vm, family: &Family, root: u64, code: &BTreeSet<u64>) -> Result<Vec<Region>> {
    let ram = Ram::new(&vm.control);
    match family.member(&ram, root)? {
        Some(vcpu) => in_space(
            &address_space(&ram, &vcpu.root, vcpu.levels)?,
            vcpu.kernel_base,
            code,
        ),
        None => Ok(Vec::new()),
    }
}

/// The guest frees tables under a walk, so whatever one finds is looked for again while it is paused.
fn confirmed_under(
    vm: &Vm,
    family: &Family,
    root: u64,
    code: &BTreeSet<u64>,
) -> Result<Vec<Region>> {
    match under(vm, family, root, code) {
        Ok(regions) if regions.is_empty() => Ok(regions),
        Ok(_) | Err(Error::TooLarge(_)) => vm.control.while_held(abi::MAX_HOLD_MS, || {
            under(vm, family, root, &vm.control.code_frames()?)
        })?,
        Err(error) => Err(error),
    }
}

/// Such frames in each process whose root is resident, whether or not it runs now.
pub fn in_family(vm: &Vm, family: &Family) -> Result<Vec<Region>> {
    let (code, mut found) = (vm.control.code_frames()?, Vec::new());
    if !code.is_empty() {
        family.search(vm, |root| {
            found.extend(confirmed_under(vm, family, root, &code)?);
            found.truncate(MAX_REGIONS);
            Ok(())
        })?;
    }
    Ok(found)
}
