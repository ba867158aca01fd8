//! Chooses where to divert each of a guest kernel's returns to user mode into a gate, which changes the EPT on the way.
//!
//! A jump takes five bytes, and may replace only one whole instruction, so that every address that the guest has saved
//! stays good. But `sysretq` and `iretq` are shorter. So the jump goes on a longer instruction before them, and the
//! gate repeats the path from there. That path may hold only instructions that the kernel module can move.

use std::collections::{BTreeSet, VecDeque};

use iced_x86::{Code as Opcode, Instruction, Mnemonic, OpKind, Register};
use louver_ioctl::abi;
use louver_x86::paging::PAGE_SIZE;

use super::flow::Code;

const JUMP_SIZE: usize = 5;

/// A subset of what the module's `displaced.c` accepts.
fn can_displace(instruction: &Instruction) -> bool {
    let segment = instruction.segment_prefix();
    if instruction.has_lock_prefix()
        || instruction.has_rep_prefix()
        || instruction.has_repne_prefix()
        || !matches!(segment, Register::None | Register::GS)
        || instruction.memory_base().is_gpr32()
        || instruction.memory_base() == Register::EIP
    {
        return false;
    }
    let on_register = instruction.op0_kind() == OpKind::Register;
    match instruction.code() {
        Opcode::Mov_r64_rm64 | Opcode::Mov_r32_rm32 | Opcode::Test_rm8_imm8 => true,
        Opcode::Swapgs | Opcode::Push_r64 | Opcode::Push_rm64 | Opcode::Pop_r64 => true,
        Opcode::Nopw | Opcode::Nopd | Opcode::Nop_rm16 | Opcode::Nop_rm32 => true,
        Opcode::Mov_rm64_r64 | Opcode::Add_rm64_imm8 | Opcode::Sub_rm64_imm8 => on_register,
        Opcode::Add_rm64_imm32 | Opcode::Sub_rm64_imm32 => on_register,
        Opcode::Xor_rm64_r64 | Opcode::Xor_rm32_r32 => on_register,
        Opcode::Popfq => true,
        Opcode::Verw_r32m16 => instruction.is_ip_rel_memory_operand() && segment == Register::None,
        _ => {
            segment == Register::None
                && (instruction.is_jmp_short_or_near() || instruction.is_jcc_short_or_near())
        }
    }
}

fn can_replace(instruction: &Instruction) -> bool {
    let length = instruction.len();
    length >= JUMP_SIZE && instruction.ip() % PAGE_SIZE + length as u64 <= PAGE_SIZE
}

/// A gate keeps STI only as the instruction before SYSEXIT.
fn can_precede(instruction: &Instruction, next: &Instruction) -> bool {
    can_displace(instruction)
        || (instruction.code() == Opcode::Sti && next.mnemonic() == Mnemonic::Sysexit)
}

/// Walks back from a return. Each way to it is diverted at the last place
/// that fits, and at VERW too, whose operand may lie in a patched page.
fn paths_to(code: &Code, end: u64) -> Vec<Vec<u64>> {
    let mut found = Vec::new();
    let mut seen = BTreeSet::from([end]);
    let mut queue = VecDeque::from([(vec![end], false)]);
    while let Some((path, diverted)) = queue.pop_front() {
        let next = &code.instructions[&path[0]];
        for address in code.predecessors.get(&path[0]).into_iter().flatten() {
            let instruction = &code.instructions[address];
            if path.len() == abi::MAX_STEPS
                || !can_precede(instruction, next)
                || !seen.insert(*address)
            {
                continue;
            }
            let longer = [&[*address], &path[..]].concat();
            let is_verw = instruction.mnemonic() == Mnemonic::Verw;
            let divert = can_replace(instruction) && (is_verw || !diverted);
            if divert {
                found.push(longer.clone());
            }
            queue.push_back((longer, diverted || divert));
        }
    }
    found
}

/// The paths for the exit gates. No two start at one instruction.
pub fn find(code: &Code) -> Vec<Vec<u64>> {
    let mut sites = BTreeSet::new();
    let paths = code.returns.iter().flat_map(|end| paths_to(code, *end));
    paths
        .filter(|path| sites.insert(path[0]))
        .take(abi::MAX_EXITS)
        .collect()
}

/// Whether every way to `address` has been diverted by then.
fn is_covered(code: &Code, paths: &[Vec<u64>], address: u64, end: u64) -> bool {
    let leading = paths.iter().filter(|path| path.ends_with(&[end]));
    if leading.clone().any(|path| path[0] == address) {
        return true;
    }
    // Paths form a tree, so this ends.
    let follows = |before: u64| {
        leading
            .clone()
            .any(|path| path.windows(2).any(|pair| pair == [before, address]))
    };
    let ways = code
        .predecessors
        .get(&address)
        .map_or(&[][..], Vec::as_slice);
    let covered = |before: &u64| follows(*before) && is_covered(code, paths, *before, end);
    !ways.is_empty() && ways.iter().all(covered)
}

/// The returns that the kernel can reach without passing a gate.
pub fn uncovered(code: &Code, paths: &[Vec<u64>]) -> Vec<Instruction> {
    let ends = code.returns.iter();
    ends.filter(|end| !is_covered(code, paths, **end, **end))
        .map(|end| code.instructions[end])
        .collect()
}
