//! Takes a thread through a domain's gate, in either direction.

use std::arch::asm;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::keys::{self, gate};

pub static HAS_KEYS: AtomicBool = AtomicBool::new(false);

/// Returns the gate's outcome, when this side next runs. No register survives it.
///
/// # Safety
/// The monitor must have set the domain up. Only its own code may suspend a slot.
pub unsafe fn through(domain: usize, entry: u64, slot: usize) -> u64 {
    let outcome;
    // SAFETY: the gate comes back on this stack, and all that it may change is declared or saved.
    unsafe {
        asm!(
            "push rbx", "push rbp", "call rax", "pop rbp", "pop rbx",
            in("rax") keys::slice(domain) + entry,
            in("r10") keys::slot_offset(slot),
            lateout("r11") outcome,
            lateout("r12") _, lateout("r13") _, lateout("r14") _, lateout("r15") _,
            clobber_abi("C"),
        );
    }
    outcome
}

/// For the program, before it touches a channel.
///
/// # Safety
/// As for `through`.
pub unsafe fn regain_rights(domain: usize) {
    if !HAS_KEYS.load(Ordering::Relaxed) {
        return;
    }
    let rights: u32;
    // SAFETY: the processor has the instruction, then.
    unsafe {
        asm!("rdpkru", in("ecx") 0, out("eax") rights, out("edx") _, options(nomem, nostack))
    };
    if rights != keys::PROGRAM_RIGHTS {
        // SAFETY: by our caller.
        unsafe { through(domain, gate::RESET, 0) };
    }
}
