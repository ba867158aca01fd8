//! Recognises a guest that runs its own page-table isolation (KPTI), by decoding the start of its system-call entry.
//!
//! `protect` leaves such a guest alone unless it is told otherwise. The audit also needs to know where Linux's KPTI
//! keeps a process's two roots, and what it leaves mapped in user mode by design.

use std::collections::HashSet;
use std::io;

use iced_x86::{FlowControl, Mnemonic, Register};
use louver_ioctl::abi;
use louver_x86::paging::{AddressSpace, Mapping, PAGE_SIZE};

use crate::planner::decode;

/// Whether the system-call entry changes CR3 at once, as KPTI's does.
pub fn switches_root(space: &AddressSpace, vcpu: &abi::VcpuState) -> io::Result<bool> {
    let mut address = vcpu.own_entry;
    for _ in 0..16 {
        let Some(instruction) = decode(space, address)? else {
            break;
        };
        if instruction.mnemonic() == Mnemonic::Mov && instruction.op0_register() == Register::CR3 {
            return Ok(true);
        }
        address = match instruction.flow_control() {
            FlowControl::Next => instruction.next_ip(),
            // The 32-bit entry skips the change if the kernel's root is loaded already.
            FlowControl::ConditionalBranch if space.bits() == 32 => instruction.next_ip(),
            FlowControl::UnconditionalBranch => instruction.near_branch_target(),
            _ => break,
        };
    }
    Ok(false)
}

/// Linux keeps each process's root for user mode in the page after its kernel's.
pub fn user_root(cr3: u64) -> u64 {
    cr3 | PAGE_SIZE
}

pub fn kernel_root(cr3: u64) -> u64 {
    cr3 & !PAGE_SIZE
}

/// Tells which of `all` Linux's KPTI leaves mapped by design.
pub fn keeps(all: &[Mapping]) -> impl Fn(&Mapping) -> bool {
    const LDT_AREA: u64 = 0xffff_8800_0000_0000;
    const ENTRY_AREA: u64 = 0xffff_fe00_0000_0000;
    const ESPFIX_AREA: u64 = 0xffff_ff00_0000_0000;
    const IMAGE: u64 = 0xffff_ffff_8000_0000;

    let area = |page: &Mapping| page.start >> 39 << 39;
    let frame = |page: &Mapping| (page.physical, page.size);
    // By frame, since the TSS is also mapped where it lies among the per-CPU data.
    let entry_frames: HashSet<_> = all
        .iter()
        .filter(|page| area(page) == ENTRY_AREA)
        .map(frame)
        .collect();
    move |page| {
        entry_frames.contains(&frame(page))
            || area(page) == ESPFIX_AREA
            || (!page.rights.writable && (area(page) == LDT_AREA || page.start >= IMAGE))
    }
}
