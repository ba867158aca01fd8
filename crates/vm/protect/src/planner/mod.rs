//! Plans a guest's *gates*: the pieces of code that change its EPT by VMFUNC at each entry to its kernel and each
//! return, and so save a VM exit.
//!
//! A plan is only addresses: a free place for the gates, the entry points, and the instructions that lead to each
//! return. It is made from the running guest's registers and code alone, with no symbols. `flow` finds the returns, and
//! `returns` chooses where to divert them.
//!
//! Isolation never rests on a plan. The kernel module checks it against the guest's memory and writes the gates itself,
//! and a crossing that the plan misses takes a VM exit instead.

mod flow;
mod returns;
#[cfg(test)]
mod tests;

use std::io;

use iced_x86::Instruction;
use louver_ioctl::abi;
use louver_x86::idt;
use louver_x86::paging::{AddressSpace, ENTRIES, entry, index, span};
use zerocopy::FromZeros;

pub use flow::{decode, return_name};

const DIRECTORY_LEVEL: u32 = 2;
/// A gate jumps at most 2 GiB. This leaves room for the gates' own size.
const REACH: u64 = (1 << 31) - (1 << 22);

#[derive(Debug, thiserror::Error)]
pub enum PlanError {
    #[error("the guest has no system-call or interrupt entry that is mapped")]
    NoEntries,
    #[error("no address near the guest's entry code is free")]
    NoRoom,
    #[error("no return to user mode was found that a gate could take over")]
    NoReturns,
    #[error("its processes can enter its kernel by a call gate, which only trap mode serves")]
    CallGate,
    #[error("the guest's memory cannot be read: {0}")]
    Io(#[from] io::Error),
}

pub struct Planned {
    pub plan: abi::Plan,
    /// The guest's own, with or without gates.
    pub handlers: [u64; idt::VECTORS],
    code: flow::Code,
    paths: Vec<Vec<u64>>,
}

impl Planned {
    /// The returns that no gate covers. Those that go back to the kernel are among them: the code does not tell.
    pub fn uncovered_returns(&self) -> Vec<Instruction> {
        returns::uncovered(&self.code, &self.paths)
    }
}

fn read_handlers(space: &AddressSpace, table: abi::Range) -> io::Result<[u64; idt::VECTORS]> {
    let entry_size = idt::entry_size(space.bits());
    let size = table.size.min((idt::VECTORS * entry_size) as u64);
    let bytes = space.read(table.base, size as usize)?;
    let mut handlers = [0; idt::VECTORS];
    for (handler, entry) in handlers.iter_mut().zip(bytes.chunks_exact(entry_size)) {
        *handler = idt::handler(entry).unwrap_or(0);
    }
    Ok(handlers)
}

/// Whether a 32-bit GDT or LDT has a call gate that is open to user mode.
fn has_call_gate(space: &AddressSpace, table: abi::Range) -> io::Result<bool> {
    const OPEN_CALL_GATE: u8 = 0xec;
    let bytes = space.read(table.base, table.size.min(1 << 16) as usize)?;
    Ok(bytes.chunks_exact(8).any(|it| it[5] == OPEN_CALL_GATE))
}

/// An empty entry in the page directory of `code`. The one just below a
/// kernel's text is best: Linux never uses it, and per-CPU data stays in reach. In 32-bit Linux the first free one
/// follows the direct map, in a gap that is never used either.
fn find_room(space: &AddressSpace, code: u64) -> Result<u64, PlanError> {
    let (directory, _) = space
        .table(code, DIRECTORY_LEVEL)?
        .ok_or(PlanError::NoRoom)?;
    let own = index(code, DIRECTORY_LEVEL);
    let mut slots = (0..own).rev().chain(own + 1..ENTRIES);
    let free = slots
        .find(|slot| entry(&directory, *slot) == 0)
        .ok_or(PlanError::NoRoom)?;
    Ok(code - code % span(DIRECTORY_LEVEL + 1) + free as u64 * span(DIRECTORY_LEVEL))
}

pub fn plan(space: &AddressSpace, vcpu: &abi::VcpuState) -> Result<Planned, PlanError> {
    if space.bits() == 32 && (has_call_gate(space, vcpu.gdt)? || has_call_gate(space, vcpu.ldt)?) {
        return Err(PlanError::CallGate);
    }
    let handlers = read_handlers(space, vcpu.idt)?;
    // SYSCALL is undefined in a 32-bit kernel.
    let syscall = if space.bits() == 64 { vcpu.lstar } else { 0 };
    let entries = || {
        [syscall, vcpu.sysenter]
            .into_iter()
            .chain(handlers)
            .filter(|entry| *entry != 0)
    };
    let base = find_room(space, entries().next().ok_or(PlanError::NoEntries)?)?;
    let near = |address: u64| address >= vcpu.kernel_base && address.abs_diff(base) < REACH;

    let code = flow::explore(space, entries(), near)?;
    let paths = returns::find(&code);
    if paths.is_empty() {
        return Err(PlanError::NoReturns);
    }

    let mut plan = abi::Plan::new_zeroed();
    plan.base = base;
    plan.vcpu = vcpu.vcpu;
    let if_near = |entry| if near(entry) { entry } else { 0 };
    plan.syscall = if_near(syscall);
    plan.sysenter = if_near(vcpu.sysenter);
    plan.handlers = handlers.map(if_near);
    for (exit, path) in plan.exits.iter_mut().zip(&paths) {
        exit.count = path.len() as u32;
        exit.steps[..path.len()].copy_from_slice(path);
        plan.exit_count += 1;
    }
    Ok(Planned {
        plan,
        handlers,
        code,
        paths,
    })
}
