//! Disassembles a guest kernel's entry code, following its branches from each entry point to the instructions that
//! return to user mode. `returns` then walks this graph backwards.
//!
//! The guest chooses the code, so the numbers of instructions, pages and returns are bounded.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;

use iced_x86::{CodeSize, Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic};
use louver_x86::paging::{AddressSpace, PAGE_SIZE};

const MAX_LENGTH: usize = 15;
/// These bound the planner's time and memory. Linux's entry code needs about a tenth of each.
const MAX_INSTRUCTIONS: usize = 30_000;
const MAX_PAGES: usize = 256;
const MAX_RETURNS: usize = 64;

/// The instructions that were reached.
#[derive(Default)]
pub struct Code {
    pub instructions: BTreeMap<u64, Instruction>,
    pub predecessors: BTreeMap<u64, Vec<u64>>,
    /// The returns from the kernel, nearest to the first entry first.
    pub returns: Vec<u64>,
}

pub fn decode(space: &AddressSpace, address: u64) -> io::Result<Option<Instruction>> {
    let bytes = space.read(address, MAX_LENGTH)?;
    let instruction =
        Decoder::with_ip(space.bits(), &bytes, address, DecoderOptions::NONE).decode();
    Ok((!instruction.is_invalid()).then_some(instruction))
}

/// The instruction's name, if it can return to user mode.
pub fn return_name(instruction: &Instruction) -> Option<&'static str> {
    match instruction.mnemonic() {
        Mnemonic::Sysretq => Some("sysretq"),
        Mnemonic::Sysret => Some("sysretl"),
        Mnemonic::Sysexit => Some("sysexit"),
        Mnemonic::Iretq => Some("iretq"),
        Mnemonic::Iretd if instruction.code_size() == CodeSize::Code32 => Some("iret"),
        _ => None,
    }
}

/// Calls are stepped over: a kernel leaves from the code that it entered by, not from a callee.
fn successors(instruction: &Instruction) -> Vec<u64> {
    match instruction.flow_control() {
        FlowControl::Next | FlowControl::Call | FlowControl::IndirectCall => {
            vec![instruction.next_ip()]
        }
        FlowControl::ConditionalBranch => {
            vec![instruction.next_ip(), instruction.near_branch_target()]
        }
        FlowControl::UnconditionalBranch => vec![instruction.near_branch_target()],
        _ => Vec::new(),
    }
}

/// Explores each entry in turn, within the addresses that are `wanted`.
pub fn explore(
    space: &AddressSpace,
    entries: impl Iterator<Item = u64>,
    wanted: impl Fn(u64) -> bool,
) -> io::Result<Code> {
    let mut code = Code::default();
    let mut pages = BTreeSet::new();
    for entry in entries {
        let mut queue = VecDeque::from([entry]);
        while let Some(address) = queue.pop_front() {
            if code.instructions.len() == MAX_INSTRUCTIONS
                || code.returns.len() == MAX_RETURNS
                || pages.len() == MAX_PAGES
            {
                return Ok(code);
            }
            if !wanted(address) || code.instructions.contains_key(&address) {
                continue;
            }
            pages.insert(address / PAGE_SIZE);
            let Some(instruction) = decode(space, address)? else {
                continue;
            };
            code.instructions.insert(address, instruction);
            if return_name(&instruction).is_some() {
                code.returns.push(address);
            }
            for next in successors(&instruction) {
                code.predecessors.entry(next).or_default().push(address);
                queue.push_back(next);
            }
        }
    }
    Ok(code)
}
