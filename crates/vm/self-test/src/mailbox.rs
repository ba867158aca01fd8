//! The page through which the host tells one vCPU of the self-test's guest what to do, and reads what it has seen.
//! `guest.s` takes its offsets from here.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use zerocopy::{FromBytes, IntoBytes};

const MAX_RECORDS: usize = 16;
const RECORD_WORDS: usize = size_of::<Record>() / 8;
/// The status flags, TF, IF and DF. Whether a frame has RF depends on who has delivered the event.
const TELLING_FLAGS: u64 = 0xfd5;

/// The guest's registers at an entry to its kernel, or just after a return.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Record {
    /// The stack of whoever has logged this.
    pub own_stack: u64,
    pub rax: u64,
    pub rcx: u64,
    pub caller: u64,
    /// A vector, or `guest::SYSCALL` and its like.
    pub kind: u64,
    pub error_code: u64,
    pub rip: u64,
    pub cs: u64,
    pub flags: u64,
    pub rsp: u64,
    pub ss: u64,
}

#[derive(FromBytes)]
#[repr(C, align(4096))]
pub struct Mailbox {
    /// The process's routine to run next, and its RDI, RSI and RDX.
    pub routine: AtomicU64,
    pub arguments: [AtomicU64; 3],
    pub result: AtomicU64,
    /// The process sets this, and spins until the host has cleared it.
    pub is_waiting: AtomicU64,
    pub nmis: AtomicU64,
    pub interrupts: AtomicU64,
    /// An address outside the kernel's code at which one of those has found the kernel, or zero.
    pub stray: AtomicU64,
    /// The process's address for the next record.
    pub log_end: AtomicU64,
    pub log: [[AtomicU64; RECORD_WORDS]; MAX_RECORDS],
}

impl Mailbox {
    /// Empties the log. The process sees this mailbox at `address`.
    pub fn start_log(&self, address: u64) {
        let start = address + std::mem::offset_of!(Self, log) as u64;
        self.log_end.store(start, SeqCst);
    }

    pub fn records(&self, address: u64) -> Vec<Record> {
        let start = address + std::mem::offset_of!(Self, log) as u64;
        let count = self.log_end.load(SeqCst).wrapping_sub(start) as usize / size_of::<Record>();
        let read = |words: &[AtomicU64; RECORD_WORDS]| {
            let record: Record = zerocopy::transmute!(words.each_ref().map(|it| it.load(SeqCst)));
            Record {
                flags: record.flags & TELLING_FLAGS,
                ..record
            }
        };
        self.log.iter().take(count).map(read).collect()
    }
}
