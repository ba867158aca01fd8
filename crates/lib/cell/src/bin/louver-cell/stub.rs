//! The *stub*: all the code that runs in a cell's ring 0, with its GDT and IDT. At each system call, fault and
//! interrupt it saves the registers in a `Frame` and halts, and the monitor does the rest. One request is served
//! without an exit: that of a *gate*, the code that enters and leaves a protected library, for another page table. The
//! stub grants it only if it comes from the address that was registered for its number.
#![allow(unsafe_code)]

use std::arch::global_asm;
use std::mem::offset_of;

use libc::*;
use louver_crossing::keys::MAX_DOMAINS;
use louver_monitor::gate::{FIRST_SWITCH, SITES};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::tables::{Pool, VIEW_WORD};

/// Where ring 0 sees the start of the pool. Offsets into both follow.
pub const KERNEL: u64 = 0xffff_ffff_c000_0000;
pub const SYSCALL_ENTRY: u64 = 0;
pub const RESUME: u64 = 0x100;
const VECTORS: u64 = 0x200;
const SIZE: usize = 0x500;
pub const GDT: u64 = 0x1000;
pub const IDT: u64 = 0x2000;
/// For each number of a switch: the address that it must come from, and what it loads into CR3.
const ORIGINS: u64 = 0x3000;
const TARGETS: u64 = ORIGINS + 8 * SWITCHES;
const SWITCHES: u64 = (MAX_DOMAINS * SITES) as u64;
/// A TSS for each vCPU, and then its frame. Only these are writable.
pub const AREAS: u64 = 2 << 20;
pub const AREA_SIZE: u64 = 512;
pub const MAX_VCPUS: u64 = (2 << 20) / AREA_SIZE;
pub const FRAME: u64 = AREA_SIZE - size_of::<Frame>() as u64;
pub const TSS_SIZE: u32 = 104;
const TSS_STACK: u64 = 36;

pub const KERNEL_CODE: u16 = 0x10;
pub const KERNEL_DATA: u16 = 0x18;
pub const USER_DATA: u64 = 0x2b;
pub const USER_CODE: u64 = 0x33;
/// As Linux has them, but none for 32-bit code. Each is marked accessed, since the table is read-only.
pub const SEGMENTS: [u64; 16] = {
    let mut table = [0; 16];
    table[KERNEL_CODE as usize / 8] = 0x00af_9b00_0000_ffff;
    table[KERNEL_DATA as usize / 8] = 0x00cf_9300_0000_ffff;
    table[USER_DATA as usize / 8] = 0x00cf_f300_0000_ffff;
    table[USER_CODE as usize / 8] = 0x00af_fb00_0000_ffff;
    // Without RDPID, the vDSO takes this one's limit for the processor's number.
    table[15] = 0x0040_f500_0000_0000;
    table
};

pub mod vector {
    pub const BREAKPOINT: u64 = 3;
    pub const PAGE_FAULT: u64 = 14;
    /// The monitor injects these two.
    pub const ATTENTION: u64 = 32;
    pub const NO_MEMORY: u64 = 33;
    pub const COUNT: u64 = 34;
    pub const SYSCALL: u64 = 256;
}

/// A thread's registers in ring 3.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct Frame {
    /// For the stub: nothing, one more than an index for VMFUNC, or a value for CR3.
    pub switch: u64,
    /// 0 is the program's, and each domain's is one more than its number.
    pub view: u64,
    pub fault_address: u64,
    pub fs_base: u64,
    pub gs_base: u64,
    /// In the order of a signal's context.
    pub general: [u64; 15],
    pub vector: u64,
    pub error: u64,
    pub rip: u64,
    pub cs: u64,
    pub flags: u64,
    pub rsp: u64,
    pub ss: u64,
}

impl Frame {
    pub fn register(&mut self, name: c_int) -> &mut u64 {
        &mut self.general[name as usize]
    }

    pub fn call(&self) -> (i64, [u64; 6]) {
        let names = [REG_RDI, REG_RSI, REG_RDX, REG_R10, REG_R8, REG_R9];
        let number = self.general[REG_RAX as usize].cast_signed();
        (number, names.map(|name| self.general[name as usize]))
    }
}

global_asm!(
    ".pushsection .rodata",
    ".balign 16",
    ".globl louver_stub",
    ".hidden louver_stub",
    "louver_stub:",
    "cmp rax, {first_switch}", "jb 2f",
    "cmp rax, {first_switch} + {switches}", "jae 2f",
    "cmp rcx, [8 * rax + {origins}]", "jne 2f",
    "mov rax, [8 * rax + {targets}]",
    "mov cr3, rax",
    "sysretq",

    "2:",
    "swapgs",
    "mov gs:[{saved_rsp}], rsp",
    "mov rsp, gs:[{tss_stack}]",
    "swapgs",
    "push {user_data}", "sub rsp, 8", "push r11", "push {user_code}", "push rcx",
    "push 0", "push {syscall}",
    ".Lsave:",
    ".irp r, rcx, rax, rdx, rbx, rbp, rsi, rdi, r15, r14, r13, r12, r11, r10, r9, r8", "push \\r", ".endr",
    "rdgsbase rax", "push rax",
    "rdfsbase rax", "push rax",
    "mov rax, cr2", "push rax",
    "movabs rax, {view_word}", "mov rax, [rax]", "shr eax, 1", "push rax",
    "push 0",
    "jmp 3f",

    ".org louver_stub + {resume} - 1, 0xcc",
    "3:", "hlt",
    "pop rcx",
    "jrcxz 5f",
    "cmp rcx, 4096", "jae 4f",
    "dec ecx", "xor eax, eax", "vmfunc",
    "jmp 5f",
    "4:", "mov cr3, rcx",
    "5:", "add rsp, 16",
    "pop rax", "wrfsbase rax",
    "pop rax", "wrgsbase rax",
    ".irp r, r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx, rax, rcx", "pop \\r", ".endr",
    "add rsp, 16",
    "iretq",

    ".org louver_stub + {vectors}, 0xcc",
    ".set .Lvector, 0",
    ".rept {vector_count}",
    ".if (({have_errors} >> .Lvector) & 1) == 0", "push 0", ".endif",
    // A push of that number.
    ".byte 0x6a, .Lvector",
    "jmp .Lsave",
    ".balign 16, 0xcc",
    ".set .Lvector, .Lvector + 1",
    ".endr",
    ".org louver_stub + {size}, 0xcc",
    ".popsection",
    first_switch = const FIRST_SWITCH,
    switches = const SWITCHES,
    origins = const (KERNEL + ORIGINS - 8 * FIRST_SWITCH as u64).cast_signed(),
    targets = const (KERNEL + TARGETS - 8 * FIRST_SWITCH as u64).cast_signed(),
    saved_rsp = const FRAME as usize + offset_of!(Frame, rsp),
    tss_stack = const TSS_STACK,
    user_data = const USER_DATA,
    user_code = const USER_CODE,
    syscall = const vector::SYSCALL,
    view_word = const VIEW_WORD.cast_signed(),
    resume = const RESUME,
    vectors = const VECTORS,
    vector_count = const vector::COUNT,
    have_errors = const 0x6022_7d00,
    size = const SIZE,
);

unsafe extern "C" {
    safe static louver_stub: [u64; SIZE / 8];
}

pub fn install(pool: Pool) {
    pool.store(0, &louver_stub);
    pool.store(GDT, &SEGMENTS);
    for vector in 0..vector::COUNT {
        const INTERRUPT_GATE_ON_FIRST_STACK: u64 = 0x8e01 << 32;
        let privilege = if vector == vector::BREAKPOINT { 3 } else { 0 };
        let entry = KERNEL + VECTORS + 16 * vector;
        let low = entry & 0xffff | (entry & 0xffff_0000) << 32 | u64::from(KERNEL_CODE) << 16;
        let gate = [
            low | INTERRUPT_GATE_ON_FIRST_STACK | privilege << 45,
            entry >> 32,
        ];
        pool.store(IDT + 16 * vector, &gate);
    }
}

/// Writes a vCPU's TSS. Its map of ports lies beyond its end, so ring 3 may use none.
pub fn install_tss(pool: Pool, area: u64) {
    let top = KERNEL + area + AREA_SIZE;
    pool.store(area + TSS_STACK - 4, &[top << 32, top >> 32]);
    pool.store(area + u64::from(TSS_SIZE) - 8, &[0xffff << 48]);
}

pub fn register_switch(pool: Pool, number: usize, origin: u64, cr3: u64) {
    pool.store(TARGETS + 8 * number as u64, &[cr3]);
    pool.store(ORIGINS + 8 * number as u64, &[origin]);
}
