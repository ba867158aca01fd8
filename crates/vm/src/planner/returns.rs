//! Chooses where to divert each return to user mode.
//!
//! A jump takes five bytes and may replace only one whole instruction, but
//! `sysretq` and `iretq` are shorter. So the jump goes on a longer instruction
//! before them, and the gate repeats the path from there.

use std::collections::{BTreeSet, VecDeque};

use iced_x86::{Code as Opcode, Instruction, Mnemonic, OpKind, Register};
use louver_control::abi;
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

/// Walks back from a return. Each way to it is diverted at the last place
/// that fits, and at VERW too, whose operand may lie in a patched page.
fn paths_to(code: &Code, end: u64) -> Vec<Vec<u64>> {
    let mut found = Vec::new();
    let mut seen = BTreeSet::from([end]);
    let mut queue = VecDeque::from([(vec![end], false)]);
    while let Some((path, diverted)) = queue.pop_front() {
        for address in code.predecessors.get(&path[0]).into_iter().flatten() {
            let instruction = &code.instructions[address];
            if path.len() == abi::MAX_STEPS || !can_displace(instruction) || !seen.insert(*address)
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
