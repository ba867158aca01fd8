//! Rewrites a page of code so that it has no *stray* bytes, those of a WRPKRU, an XRSTOR or a VMFUNC, and does the
//! same.
//!
//! Such bytes mostly lie across two instructions, or within a constant. The second instruction gets another encoding if
//! it has one. Otherwise the first becomes a jump to a *detour* that does its work without those bytes, or failing that
//! a trap.
//!
//! Safety rests only on the result having no such bytes. Where an instruction starts is a guess, on which only the
//! program's own results rest, and nothing is rewritten unless every way to decode the bytes before it agrees.

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind};
use louver_monitor::sites::sequences;

const PAGE: usize = louver_sys::PAGE as usize;
/// How many bytes before the page and after it are needed.
pub const BEFORE: usize = 256;
pub const AFTER: usize = 16;
pub const TRAP: u8 = 0xcc;
const LONGEST_INSTRUCTION: usize = 15;
const JMP: u8 = 0xe9;
const JUMP_SIZE: usize = 5;

#[derive(Clone)]
pub struct Rewrite {
    /// The page, with the bytes around it, and the address of the first of those.
    window: Vec<u8>,
    start: u64,
    /// A page of code and then one of constants, if there is room for them within a jump's reach.
    address: Option<u64>,
    pub detours: Vec<u8>,
    pub constants: Vec<u8>,
}

fn distance(from_end: u64, to: u64) -> Option<[u8; 4]> {
    i32::try_from(to.wrapping_sub(from_end).cast_signed())
        .ok()
        .map(i32::to_le_bytes)
}

/// The opcode that takes a register and memory, for an instruction that takes a register and a number.
fn opcode_with_memory(instruction: &Instruction) -> Option<&'static [u8]> {
    Some(match instruction.mnemonic() {
        Mnemonic::Add => &[0x03],
        Mnemonic::Or => &[0x0b],
        Mnemonic::Adc => &[0x13],
        Mnemonic::Sbb => &[0x1b],
        Mnemonic::And => &[0x23],
        Mnemonic::Sub => &[0x2b],
        Mnemonic::Xor => &[0x33],
        Mnemonic::Cmp => &[0x3b],
        Mnemonic::Test => &[0x85],
        Mnemonic::Mov => &[0x8b],
        Mnemonic::Imul if instruction.op0_register() == instruction.op1_register() => &[0x0f, 0xaf],
        _ => return None,
    })
}

impl Rewrite {
    pub fn page(&self) -> &[u8] {
        &self.window[BEFORE..][..PAGE]
    }

    /// Those that have a byte in the page.
    fn sites(&self) -> impl Iterator<Item = usize> {
        sequences(&self.window)
            .map(|(at, _)| at)
            .filter(|at| (BEFORE - 2..BEFORE + PAGE).contains(at))
    }

    fn decoder(&self, from: usize) -> Decoder<'_> {
        Decoder::with_ip(
            64,
            &self.window[from..],
            self.start + from as u64,
            DecoderOptions::NONE,
        )
    }

    /// The instruction that has this byte. `entry` is the address of one that is known.
    fn instruction_at(&self, site: usize, entry: u64) -> Option<Instruction> {
        let from = |start: usize| {
            self.decoder(start)
                .iter()
                .find(|it| it.next_ip() > self.start + site as u64)
        };
        let first = site.checked_sub(BEFORE)?;
        let found = match entry.wrapping_sub(self.start) as usize {
            entry if (first..=site).contains(&entry) => from(entry)?,
            // If those bytes are code, an instruction starts at one of these.
            _ => from(first).filter(|it| {
                (1..LONGEST_INSTRUCTION)
                    .all(|more| from(first + more).is_some_and(|other| other.ip() == it.ip()))
            })?,
        };
        (found.ip() >= self.start + BEFORE as u64).then_some(found)
    }

    fn here(&self) -> Option<u64> {
        Some(self.address? + self.detours.len() as u64)
    }

    /// Ends an instruction of a detour with its distance from `to`.
    fn end_with_distance(&mut self, to: u64) -> Option<()> {
        distance(self.here()? + 4, to).map(|bytes| self.detours.extend(bytes))
    }

    /// `add r/m, r` between two registers is also `add r, r/m`.
    fn swap_addition(&mut self, site: usize, instruction: &Instruction) -> Option<()> {
        let [opcode, operands] = self
            .window
            .get_mut(site + 1..BEFORE + PAGE)?
            .first_chunk_mut()?;
        (instruction.next_ip() == self.start + site as u64 + 1 && *opcode == 0x01).then(|| {
            (*opcode, *operands) = (0x03, 0xc0 | (*operands & 7) << 3 | *operands >> 3 & 7);
        })
    }

    /// Adds the instruction to the detours, with its number among the constants.
    fn move_number(&mut self, instruction: &Instruction) -> Option<()> {
        let (register, opcode) = (instruction.op0_register(), opcode_with_memory(instruction)?);
        let number = instruction.try_immediate(instruction.op_count() - 1).ok()?;
        (instruction.op0_kind() == OpKind::Register
            && (register.is_gpr32() || register.is_gpr64()))
        .then_some(())?;
        let (index, constant) = (
            register.number() as u8,
            self.address? + (PAGE + self.constants.len()) as u64,
        );
        self.constants.extend(number.to_le_bytes());
        self.detours
            .push(0x40 | u8::from(register.is_gpr64()) << 3 | index >> 3 << 2);
        self.detours
            .extend(opcode.iter().chain(&[(index & 7) << 3 | 5]));
        self.end_with_distance(constant)
    }

    /// Adds the instruction to the detours as it is, but for its distance from its operand.
    fn move_whole(&mut self, instruction: &Instruction, at: usize) -> Option<()> {
        let (mut decoder, mut bytes) = (
            self.decoder(at),
            self.window[at..][..instruction.len()].to_vec(),
        );
        let decoded = decoder.decode();
        if instruction.is_ip_rel_memory_operand() {
            let new = distance(
                self.here()? + bytes.len() as u64,
                instruction.ip_rel_memory_address(),
            )?;
            bytes[decoder.get_constant_offsets(&decoded).displacement_offset()..][..4]
                .copy_from_slice(&new);
        }
        self.detours.extend(bytes);
        Some(())
    }

    /// Sends the instruction by a detour that starts so many bytes further on.
    fn divert(&mut self, instruction: &Instruction, padding: usize) -> Option<()> {
        const CALL_BY_WORD: [u8; 2] = [0xff, 0x15];
        const JMP_BY_WORD: [u8; 2] = [0xff, 0x25];
        // One instruction, as the original is: a thread must never stop in the middle of what may be put back.
        const PADDED_CALL: [u8; 2] = [0x67, 0xe8];
        let (at, size) = ((instruction.ip() - self.start) as usize, instruction.len());
        (size >= JUMP_SIZE && at + size <= BEFORE + PAGE).then_some(())?;
        self.detours.extend(std::iter::repeat_n(TRAP, padding));
        let (detour, old) = (self.here()?, self.window[at..][..size].to_vec());
        // A call stays in place, so that its return address is one that an unwinder knows.
        let new = if instruction.op0_kind() == OpKind::NearBranch64 {
            self.detours.push(JMP);
            self.end_with_distance(instruction.near_branch64())?;
            [&old[..size - 4], &distance(instruction.next_ip(), detour)?].concat()
        } else if old.starts_with(&CALL_BY_WORD) {
            self.detours.extend(JMP_BY_WORD);
            self.end_with_distance(instruction.ip_rel_memory_address())?;
            [&PADDED_CALL[..], &distance(instruction.next_ip(), detour)?].concat()
        } else {
            matches!(
                instruction.flow_control(),
                FlowControl::Next | FlowControl::IndirectBranch
            )
            .then_some(())?;
            self.move_number(instruction)
                .or_else(|| self.move_whole(instruction, at))?;
            self.detours.push(JMP);
            self.end_with_distance(instruction.next_ip())?;
            [
                &[JMP][..],
                &distance(instruction.ip() + JUMP_SIZE as u64, detour)?,
                &vec![TRAP; size - JUMP_SIZE],
            ]
            .concat()
        };
        self.window[at..][..size].copy_from_slice(&new);
        Some(())
    }

    /// The result of a change, if that leaves fewer sites.
    fn attempt(&self, change: impl FnOnce(&mut Self) -> Option<()>) -> Option<Self> {
        let mut changed = self.clone();
        change(&mut changed)?;
        let fits = changed.detours.len() < PAGE - LONGEST_INSTRUCTION
            && sequences(&changed.detours).next().is_none();
        (fits && changed.sites().count() < self.sites().count()).then_some(changed)
    }

    /// `window` has the page at `page`, and the bytes around it. `entry` is the address of any instruction in it.
    pub fn of(window: Vec<u8>, page: u64, entry: u64, address: Option<u64>) -> Option<Self> {
        let original = Self {
            window,
            start: page - BEFORE as u64,
            address,
            detours: Vec::new(),
            constants: Vec::new(),
        };
        // No sequence can run into traps from the page before.
        let mut rewrite = Self {
            detours: vec![TRAP; 2],
            ..original.clone()
        };
        while let Some(site) = { rewrite.sites().next() } {
            let instruction = original.instruction_at(site, entry)?;
            let at = (instruction.ip() - original.start) as usize;
            let is_whole = rewrite.window[at..=site] == original.window[at..=site];
            rewrite = (rewrite.attempt(|it| it.swap_addition(site, &instruction)))
                .or_else(|| {
                    (0..4)
                        .filter(|_| is_whole)
                        .find_map(|padding| rewrite.attempt(|it| it.divert(&instruction, padding)))
                })
                .or_else(|| {
                    rewrite.attempt(|it| {
                        it.window[at..=site].fill(TRAP);
                        Some(())
                    })
                })?;
        }
        Some(rewrite)
    }

    pub fn has_detours(&self) -> bool {
        self.detours.len() > 2
    }
}
