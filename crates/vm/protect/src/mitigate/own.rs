//! Recognises the mitigations that a guest's kernel already has, by decoding its path from SYSCALL to SYSRET, so that
//! Louver need not add them. One that is missed here only runs twice.

use std::io;

use iced_x86::{Instruction, Mnemonic, OpKind};
use louver_ioctl::abi;
use louver_x86::paging::AddressSpace;

use crate::planner::decode;

/// Linux's path from SYSCALL to SYSRET, with all its branches falling through, has about 120.
const MAX_PATH: usize = 256;
const MAX_PROLOGUE: usize = 8;
/// Between VERW and SYSRET, Linux has at most SWAPGS and a NOP.
const MAX_EPILOGUE: usize = 3;

/// What runs from `address` on, if no condition holds and each call returns.
fn straight_path(
    space: &AddressSpace,
    mut address: u64,
    limit: usize,
) -> io::Result<Vec<Instruction>> {
    let mut path = Vec::new();
    while path.len() < limit {
        let Some(instruction) = decode(space, address)? else {
            break;
        };
        path.push(instruction);
        address = match instruction.mnemonic() {
            Mnemonic::Sysretq | Mnemonic::Iretq | Mnemonic::Ret | Mnemonic::Int3 => break,
            Mnemonic::Jmp => instruction.near_branch_target(),
            _ => instruction.next_ip(),
        };
    }
    Ok(path)
}

fn callees(path: &[Instruction]) -> impl Iterator<Item = u64> {
    let calls = path.iter().filter(|instruction| instruction.is_call_near());
    calls.map(Instruction::near_branch_target)
}

/// Intel's sequence calls a call, whose callee branches back to it.
fn clears_history(space: &AddressSpace, function: u64) -> io::Result<bool> {
    let Some(outer) = callees(&straight_path(space, function, MAX_PROLOGUE)?).next() else {
        return Ok(false);
    };
    let Some(inner) = callees(&straight_path(space, outer, 1)?).next() else {
        return Ok(false);
    };
    let body = straight_path(space, inner, MAX_PROLOGUE)?;
    Ok(body
        .iter()
        .any(|step| step.is_jcc_short_or_near() && step.near_branch_target() == outer))
}

fn clears_buffers(path: &[Instruction]) -> bool {
    let is_verw =
        |step: &Instruction| step.mnemonic() == Mnemonic::Verw && step.op0_kind() == OpKind::Memory;
    path.split_last().is_some_and(|(last, before)| {
        last.mnemonic() == Mnemonic::Sysretq && before.iter().rev().take(MAX_EPILOGUE).any(is_verw)
    })
}

/// The mitigations that the guest has itself, as `abi::MITIGATE_*` bits. A 32-bit kernel counts as having none.
pub fn guests_own(space: &AddressSpace, vcpu: &abi::VcpuState) -> io::Result<u32> {
    if space.bits() == 32 {
        return Ok(0);
    }
    let path = straight_path(space, vcpu.lstar, MAX_PATH)?;
    let mut own = 0;
    if clears_buffers(&path) {
        own |= abi::MITIGATE_VERW;
    }
    if let Some(first) = callees(&path).next()
        && clears_history(space, first)?
    {
        own |= abi::MITIGATE_BHB;
    }
    Ok(own)
}
