//! The fast path of a *direct* call: one of only numbers, to a library in this address space. It needs no message, so
//! `enter` goes from the stub straight to the gate of the library's domain, the code that switches rights.
//!
//! The thread must have a *slot* (a stack and TLS) in that domain, which its first call by message gives it. Until
//! then, and whenever the gate declines the call or the slot is busy, the call goes by message like any other.

use std::arch::{asm, global_asm, naked_asm};
use std::mem::offset_of;
use std::sync::atomic::Ordering;

use crate::Stub;
use crate::link::CRASHED;
use louver_crossing::keys::{self, MAX_DOMAINS, gate, outcome};
use louver_crossing::stub::StubHeader;

// Each thread's block: the address of its errno, and for each domain its slot's offset, or 0.
// Rust's own thread-locals would cost a call.
global_asm!(
    ".pushsection .tbss, \"awT\", @nobits",
    ".globl louver_thread_block",
    ".hidden louver_thread_block",
    ".balign 8",
    "louver_thread_block: .zero {size}",
    ".popsection",
    size = const 8 + 4 * MAX_DOMAINS,
);

pub fn set_slot(domain: usize, slot: usize) {
    // SAFETY: both stores must fall within this thread's `louver_thread_block`, whose offset from the FS base the
    // loader has put in the GOT. It has 8 bytes and then 4 for each domain, and the index is below MAX_DOMAINS. Only
    // assembly uses it.
    unsafe {
        asm!(
            "mov {block}, [rip + louver_thread_block@gottpoff]",
            "mov fs:[{block}], {errno}",
            "mov fs:[{block} + 4 * {domain} + 8], {slot:e}",
            block = out(reg) _,
            errno = in(reg) libc::__errno_location(),
            domain = in(reg) domain % MAX_DOMAINS,
            slot = in(reg) keys::slot_offset(slot),
            options(nostack),
        );
    }
}

pub(super) fn install(domain: usize, header: &StubHeader) {
    let block: u64;
    // SAFETY: this only reads the GOT's entry for `louver_thread_block`, which the loader has filled in.
    unsafe {
        asm!("mov {}, [rip + louver_thread_block@gottpoff]", out(reg) block, options(nostack))
    };
    let slot_word = block.wrapping_add(8 + 4 * domain as u64);
    header.slot_word.store(slot_word, Ordering::Relaxed);
    (header.domains_gate).store(keys::slice(domain) + gate::CALL, Ordering::Relaxed);
    (header.direct_entry).store(enter as *const () as u64, Ordering::Release);
}

extern "C" fn report_crash(export: u32, header: &StubHeader) -> u64 {
    let stub = Stub::of(header);
    let (name, function) = &stub.exports[export as usize];
    louver_crossing::say(format_args!("{}: {name}: {CRASHED}", stub.manifest.name));
    stub.refusal(*function)
}

/// # Safety
/// Only the gate of a stub's direct function may jump here, once `install` has filled in the stub's header. RAX must
/// hold that header, and R11 the gate's number, with the caller's arguments and return address untouched.
#[unsafe(naked)]
unsafe extern "C" fn enter() {
    naked_asm!(
        "mov r10, [rax + {slot_word}]",
        "mov r10d, fs:[r10]",
        "test r10, r10",
        "jz {by_message}",
        "push rax", "push r11",
        // The library keeps these registers, as the ABI says, but not if it crashes.
        "push rbx", "push rbp", "push r12", "push r13", "push r14", "push r15",
        "call [rax + {domains_gate}]",
        // One branch serves both errno and the outcome.
        "or r10, r11",
        "jnz 2f",
        "add rsp, 64",
        "ret",
        "2:",
        "pop r15", "pop r14", "pop r13", "pop r12", "pop rbp", "pop rbx",
        "cmp r11d, {done}",
        "jne 3f",
        "mov rcx, [rip + louver_thread_block@gottpoff]",
        "mov rcx, fs:[rcx]",
        "mov [rcx], r10d",
        "add rsp, 16",
        "ret",
        "3:",
        "cmp r11d, {crashed}",
        "pop r11", "pop rax",
        "jne {by_message}",
        "mov edi, r11d", "mov rsi, rax",
        "jmp {report_crash}",
        slot_word = const offset_of!(StubHeader, slot_word),
        domains_gate = const offset_of!(StubHeader, domains_gate),
        done = const outcome::DONE,
        crashed = const outcome::CRASHED,
        by_message = sym crate::enter,
        report_crash = sym report_crash,
    )
}
