//! The addresses, structures and numbers that a program, its libraries and their monitor agree on, under the back ends
//! that keep a library in its caller's address space: `pku`, and the two that run the program in a *cell*, which is a
//! VM without a kernel. docs/lib/pku.md has the design.
//!
//! - A *domain* is one library with a libc of its own, in a *slice* of addresses that the program cannot reach.
//! - Its *gate* is the page of code that switches a thread between the program's rights and the domain's.
//! - A *slot* is a stack and TLS in the domain, on which a thread of the program runs while it is inside.
//! - The *door* says whether a thread may enter, and the *books* hold what else the gate and the monitor need.
//! - A *guest* is a thread that comes from another domain, in place of the program. Its slot takes no other.
//! - The *monitor* supervises the program, and sets each domain up.
//! - A *broker* is the process that makes a domain's system calls on files.

use std::ops::Range;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

/// As many domains as protection keys allow. A cell can have more.
pub const KEYED_DOMAINS: usize = 7;
pub const MAX_DOMAINS: usize = 64;
pub const MAX_SLOTS: usize = 4095;
const SLICE: u64 = 1 << 41;
/// The size of the slice of each domain that only a cell can have. Those slices follow `REGION`.
pub const SMALL_SLICE: u64 = 1 << 38;
/// The slice of pku's monitor, and then that of each domain. The kernel puts nothing here by itself.
pub const REGION: Range<u64> = 0x3000 << 32..0x4000 << 32;

/// Offsets in a domain's slice. The first two, and the channels, are open to the program too.
pub const GATE: u64 = 0;
/// A word whose upper half is not 0 while the monitor wants to hear of each thread that leaves.
pub const NOTICE: u64 = 0x1000;
/// The `Door`. A fork wipes its page, which makes its state `FORKED`.
pub const DOOR: u64 = 0x2000;
pub const BOOKS: u64 = 0x3000;
/// It is a multiple of the size of all slots, so that a gate takes a slot's address for its offset too.
pub const SLOTS: u64 = 1 << 19;
pub const CHANNELS: u64 = 1 << 20;
pub const CHANNELS_SIZE: u64 = (MAX_SLOTS * crate::channel::SIZE) as u64;
/// The blocks that a library allocates for its caller. They are open to the program too, if the library sees its
/// caller's memory. No system call reaches across the gap after them.
pub const EXPOSED: Range<u64> = 1 << 29..1 << 33;
pub const HEAP: u64 = 1 << 34;

/// Offsets in a gate. A thread comes back from one with an outcome in R11, and with the zero flag set only if that is
/// `DONE` and R10 is 0. R10 has a call's errno in its lower half, and the `NOTICE` in its upper.
pub mod gate {
    /// Makes a *direct* call: runs the compiled code at the offset R11 of the domain's table, on the slot R10. That
    /// gives back a word in RSI. RAX, RCX and RDX do not reach it. The lower half of the slot's address comes back too:
    /// in R9 if the call is done, and in R10 if it is declined or the slot is busy.
    pub const CALL: u64 = 0;
    /// Resumes the slot R10.
    pub const RESUME: u64 = 0x200;
    /// For the domain: suspends the slot R10.
    pub const SUSPEND: u64 = 0x300;
    /// Gives a thread the program's rights, which a signal handler starts without.
    pub const RESET: u64 = 0x380;
    /// Tells the monitor that this thread has left, if R10 has a notice. It changes only the flags.
    pub const NOTIFY: u64 = 0x3a0;
    /// For the domain: takes the thread from its slot R10 to the slot R14 of the domain RDI, as a guest. It comes back
    /// with `SUSPENDED`, or `CRASHED` if that slot has gone. Of the registers, only RSI and YMM0 to YMM15 cross.
    pub const CALL_ON: u64 = 0x600;
    /// For the domain: suspends the slot R10, and sends its guest home in the same way.
    pub const SEE_OFF: u64 = 0x680;
}

/// Offsets in the code with which a domain tries its own memory. A fault there is no crash, and goes on at `FAILURE`.
pub mod probe {
    pub const FAILURE: u64 = 2;
    pub const SIZE: u64 = 17;
}

/// What a gate leaves in R11.
pub mod outcome {
    /// A direct call has returned.
    pub const DONE: u64 = 0;
    /// Nothing has run. Resuming may work, now or later.
    pub const DECLINED: u64 = 1;
    pub const CRASHED: u64 = 2;
    pub const BUSY: u64 = 3;
    /// The slot waits to be resumed, and may have left a message.
    pub const SUSPENDED: u64 = 4;
}

/// System calls that only the monitor knows.
pub mod request {
    /// Sets up the domain of the first argument. It returns 1 in a cell, which has no keys.
    pub const OPEN: u64 = 0x4c00;
    pub const HAS_LEFT: u64 = 0x4c01;
    pub const GO_BACK: u64 = 0x4c02;
    /// A domain gives up the launcher's privileges.
    pub const HAS_STARTED: u64 = 0x4c03;
    /// The rest are for a domain's broker. It is to map a file too: a start, a length, a descriptor and an offset.
    pub const SHARE: u64 = 0x4c04;
    pub const UNSHARE: u64 = 0x4c05;
    /// A robust mutex's address, and the id of a thread that may come to hold it.
    pub const WATCH: u64 = 0x4c06;
    pub const END_THREAD: u64 = 0x4c07;
    /// Returns the descriptor of a new hatch.
    pub const HATCH: u64 = 0x4c08;
}

/// Values of `Door::state`.
pub mod state {
    pub const FORKED: u8 = 0;
    pub const OPEN: u8 = 1;
    /// No call may start.
    pub const HELD: u8 = 2;
    /// No call may go on.
    pub const FROZEN: u8 = 3;
    /// One thread of a fork's child drops what is its parent's, and nothing else may run.
    pub const PARTING: u8 = 4;
}

#[repr(C)]
pub struct Door {
    /// One of `state`. The domain writes it.
    pub state: AtomicU8,
    /// The monitor writes it: 0, or the outcome of every attempt to enter.
    pub bar: AtomicU8,
}

#[repr(C)]
pub struct Books {
    /// The address of the table of compiled code.
    pub direct: AtomicU64,
    /// The slot that the next thread of slot 0 is to become.
    pub birth: AtomicU64,
    /// For the next slot's thread id. The monitor seeds it.
    pub last_id: AtomicU64,
    pub calls: AtomicU64,
    /// The address of the code that `probe` describes.
    pub probe: AtomicU64,
    /// By its number, each other domain that is open. The monitor writes them.
    pub neighbours: [Neighbour; MAX_DOMAINS],
}

#[repr(C)]
pub struct Neighbour {
    /// Only those two domains know it. The program can jump to any gate, so this shows who has come.
    pub secret: AtomicU64,
    /// The address of its gate, which is written last.
    pub gate: AtomicU64,
}

/// A stack and TLS in a domain, which one thread at a time can run on. Slot 0 makes the others.
#[repr(C, align(128))]
pub struct Slot {
    /// While it is suspended, it is 1 for the program to take, or 2 for its guest.
    pub is_free: AtomicU32,
    /// Its thread is not in this child of a fork, or was taken out by a crash.
    pub is_lost: AtomicU32,
    pub stack: AtomicU64,
    /// It is 0 while the slot is unused.
    pub tls: AtomicU64,
    pub caller_stack: AtomicU64,
    /// Only resuming records it, since one thread makes all of a slot's calls.
    pub caller_tls: AtomicU64,
    /// The size of the table of compiled code, less one entry, while the slot takes direct calls. Otherwise it is 0.
    pub direct_mask: AtomicU64,
    /// libc reuses its stack once this word is 0.
    pub tid_address: AtomicU64,
    /// 0 for a slot of the program's, or else `guest_word`.
    pub guest: AtomicU64,
    /// While its thread is a guest elsewhere: one more than that domain's number, and the stack to come back to.
    pub host: AtomicU64,
    pub away_stack: AtomicU64,
    /// How many of its calls wait for an answer from their caller, as in a callback.
    pub talks: AtomicU64,
}

pub const fn slice(domain: usize) -> u64 {
    match domain.checked_sub(KEYED_DOMAINS) {
        None => REGION.start + (domain as u64 + 1) * SLICE,
        Some(beyond) => REGION.end + beyond as u64 * SMALL_SLICE,
    }
}

/// No slot lies at 0, so a gate finds that one busy. A thread that has no slot yet tries it, and must not keep another
/// from slot 0 meanwhile.
pub const fn slot_offset(slot: usize) -> u64 {
    ((slot + 1) * size_of::<Slot>()) as u64
}

/// Names the slot of another domain's from which a guest comes.
pub const fn guest_word(domain: usize, slot: usize) -> u64 {
    slot_offset(slot % MAX_SLOTS) + (domain % MAX_DOMAINS) as u64 + 1
}

pub const MONITOR_KEY: u32 = 1;

pub const fn own_key(domain: usize) -> u32 {
    2 + 2 * domain as u32
}

/// For what the program and that domain both use.
pub const fn shared_key(domain: usize) -> u32 {
    own_key(domain) + 1
}

pub const fn with_key(rights: u32, key: u32) -> u32 {
    rights & !(3 << (2 * key))
}

/// PKRU with key 0 and each shared key open.
pub const PROGRAM_RIGHTS: u32 = 0x1111_1114;

pub const fn domain_rights(domain: usize, sees_caller: bool) -> u32 {
    let own = with_key(with_key(0x5555_5555, own_key(domain)), shared_key(domain));
    if sees_caller { with_key(own, 0) } else { own }
}
