//! Chooses where to divert each of a guest kernel's returns to user mode into a gate, which changes the EPT on the way.
//!
//! A jump takes five bytes, and may replace only one whole instruction, so that every address that the guest has saved
//! stays good. But `sysretq` and `iretq` are shorter. So the jump goes on a longer instruction before them, and the
//! gate repeats the path from there. That path may hold only instructions that the kernel module can move.

use std::collections::{BTreeSet, VecDeque};

use iced_x86::{Code as Opcode, CodeSize, Instruction, Mnemonic, OpKind, Register};
use louver_ioctl::abi;
use louver_x86::paging::PAGE_SIZE;

use super::flow::Code;

const JUMP_SIZE: usize = 5;

/// Whether the module's `displaced.c` accepts the instruction's prefixes.
fn has_plain_prefixes(instruction: &Instruction) -> bool {
    let (segment, base) = (instruction.segment_prefix(), instruction.memory_base());
    let suits_width = if instruction.code_size() == CodeSize::Code32 {
        !matches!(segment, Register::ES | Register::GS)
            && !base.is_gpr16()
            && instruction.memory_displ_size() != 2
    } else {
        matches!(segment, Register::None | Register::GS)
            && !base.is_gpr32()
            && base != Register::EIP
    };
    suits_width
        && !instruction.has_lock_prefix()
        && !instruction.has_rep_prefix()
        && !instruction.has_repne_prefix()
}

/// A subset of what the module's `displaced.c` accepts.
fn can_displace(instruction: &Instruction) -> bool {
    use Opcode::*;

    let is_32_bit = instruction.code_size() == CodeSize::Code32;
    let segment = instruction.segment_prefix();
    let has_memory = instruction.op_kinds().any(|kind| kind == OpKind::Memory);
    let has_no_register =
        instruction.memory_base() == Register::None && instruction.memory_index() == Register::None;
    let is_known = match instruction.code() {
        Mov_r64_rm64 | Mov_r32_rm32 | Lea_r64_m | Lea_r32_m => true,
        Test_rm8_imm8 | Test_rm32_imm32 | Swapgs | Popfq | Popfd | Popad => true,
        Push_r64 | Push_rm64 | Pop_r64 | Push_r32 | Push_rm32 | Pop_r32 => true,
        Nopw | Nopd | Nop_rm16 | Nop_rm32 => true,
        Popd_DS | Popd_ES | Popd_FS | Popd_GS => true,
        Mov_rm64_r64 | Mov_rm32_r32 => !has_memory,
        Add_rm64_imm8 | Sub_rm64_imm8 | Add_rm64_imm32 | Sub_rm64_imm32 => !has_memory,
        Add_rm32_imm8 | Sub_rm32_imm8 | Add_rm32_imm32 | Sub_rm32_imm32 => !has_memory,
        Xor_rm64_r64 | Xor_rm32_r32 | Xor_r64_rm64 | Xor_r32_rm32 => !has_memory,
        Mov_Sreg_r32m16 => {
            is_32_bit && matches!(instruction.op0_register(), Register::FS | Register::GS)
        }
        Btr_rm32_imm8 => {
            instruction.memory_base() == Register::ESP
                && instruction.memory_index() == Register::None
                && instruction.memory_displ_size() == 0
        }
        Verw_r32m16 if is_32_bit => {
            has_memory && has_no_register && matches!(segment, Register::None | Register::CS)
        }
        Verw_r32m16 => instruction.is_ip_rel_memory_operand() && segment == Register::None,
        _ => {
            segment == Register::None
                && (instruction.is_jmp_short_or_near() || instruction.is_jcc_short_or_near())
                && instruction.op0_kind() != OpKind::NearBranch16
        }
    };
    is_known && has_plain_prefixes(instruction)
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
