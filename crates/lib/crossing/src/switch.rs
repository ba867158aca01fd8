//! Takes a thread into or out of a *domain*, a protected library's part of this address space, by calling the domain's
//! *gate*: the code that changes the thread's rights, stack and TLS. The program uses it to resume the library's side
//! of a channel, and that side to give the thread back. `keys` has the gate's entries and outcomes.

use std::arch::asm;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::keys::{self, gate};

pub static HAS_KEYS: AtomicBool = AtomicBool::new(false);

/// How a thread has come back from a gate.
pub struct Exit {
    pub outcome: u64,
    /// These two mean something only if a direct call is done.
    pub result: u64,
    pub errno: u32,
}

/// Calls the gate at `entry` for that slot, and returns when this side next runs. The gate keeps no register, so this
/// saves those that the compiler needs.
///
/// # Safety
/// The monitor must have set the domain up, and `entry` must be RESUME, SUSPEND or RESET of `keys::gate`. Only the
/// domain's own code may suspend a slot, and only the one that it runs on.
pub unsafe fn through(domain: usize, entry: u64, slot: usize) -> Exit {
    let (outcome, result, errno): (u64, u64, u64);
    // SAFETY: this function's contract says that a gate's entry is at that address. The gate comes back on this stack.
    // RBX and RBP, which cannot be operands, are saved on it, and every other register is declared as clobbered.
    unsafe {
        asm!(
            "push rbx", "push rbp",
            // A direct call runs below this frame of a suspended slot, and finds the slot here again when it returns.
            "push rcx", "push r10", "call rax", "pop rcx", "pop rcx",
            "test rcx, rcx", "jz 2f", "call rcx", "2:",
            "pop rbp", "pop rbx",
            in("rax") keys::slice(domain) + entry,
            in("rcx") if entry == gate::RESUME { keys::slice(domain) + gate::NOTIFY } else { 0 },
            inlateout("r10") keys::slice(domain) + keys::SLOTS + keys::slot_offset(slot) => errno,
            lateout("r11") outcome,
            lateout("rsi") result,
            lateout("r12") _, lateout("r13") _, lateout("r14") _, lateout("r15") _,
            clobber_abi("C"),
        );
    }
    Exit {
        outcome,
        result,
        errno: errno as u32,
    }
}

/// Gives this thread the program's usual rights, which a signal handler starts without. The program calls it before it
/// touches a channel.
///
/// # Safety
/// The monitor must have set the domain up, and this must be the program's code, not the domain's.
pub unsafe fn regain_rights(domain: usize) {
    if !HAS_KEYS.load(Ordering::Relaxed) {
        return;
    }
    let rights: u32;
    // SAFETY: RDPKRU faults unless protection keys are on. `HAS_KEYS` is set only once pku's monitor has answered, and
    // that runs only where they are. ECX is 0, as the instruction requires.
    unsafe {
        asm!("rdpkru", in("ecx") 0, out("eax") rights, out("edx") _, options(nomem, nostack))
    };
    if rights != keys::PROGRAM_RIGHTS {
        // SAFETY: this function's contract says that the domain is set up. RESET suspends no slot.
        unsafe { through(domain, gate::RESET, 0) };
    }
}
