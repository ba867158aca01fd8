//! The *board*: the part of the table of handles that compiled calls use without the instance's lock.
//!
//! `handles` keeps the whole truth under that lock, and copies into each handle's `Latch` what a call needs in the
//! usual case. A compiled call first claims the handle, by its tree's `Turn` or by counting itself among its `sharers`.
//! It then checks that there is no `hindrance`, and that the handle's `pass` is still the same. If anything is amiss it
//! lets go, and its caller tries again by the general path.
//!
//! The general path takes the same turns. For what a turn does not cover it raises a hindrance, and then looks for
//! claims. Each side writes before it reads, with a locked instruction, so at least one of them sees the other.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};
use std::{io, ptr};

use louver_manifest::{Action, Handle};

pub type Thread = usize;
pub type Index = usize;

pub const MAX_HANDLES: usize = 1 << 20;
/// Where a token has its handle's index, and a pass the index of the latch whose turn guards the handle.
pub const INDEX_MASK: u64 = (MAX_HANDLES as u64 - 1) << INDEX_SHIFT;
pub const INDEX_SHIFT: u32 = 4;
/// Added to the kind of a new handle that starts marked.
pub const MARKED: usize = 1 << 8;
/// Set in a thread's number if it serves another library whose handles are its own. The third byte then names that one.
pub const OWNING: Thread = 1 << 31;

/// Whose handles a thread makes. With 0 they are everyone's.
#[inline]
pub fn owner_of(thread: Thread) -> u8 {
    if thread & OWNING == 0 {
        0
    } else {
        (thread >> 16) as u8
    }
}

/// A token's upper 16 bits. No address has these, so a program that follows a token faults at once.
pub const fn mark_of(kind: usize) -> u16 {
    0x4c00 | kind as u16
}

/// The kind of a handle that a call returns, with `MARKED` if it is new and starts so.
pub fn kind_of_new(handle: &Handle) -> usize {
    let is_marked = matches!(
        handle.action,
        Action::Makes {
            is_marked: true,
            ..
        }
    );
    handle.kinds[0] | if is_marked { MARKED } else { 0 }
}

pub fn index_of(token: u64) -> Index {
    ((token & INDEX_MASK) >> INDEX_SHIFT) as Index
}

/// A lock that one thread has for the length of a call. It is 0 while it is free. Otherwise it has the thread's number
/// in its upper half, and for a compiled call the index of the handle, where a token has it.
#[repr(transparent)]
pub struct Turn(AtomicU64);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Claim {
    Taken,
    /// An outer call of the same thread has it.
    Own,
    /// Another thread has it, and will wake the waiting threads when it is done.
    Wait,
}

impl Turn {
    pub const HAS_WAITER: u64 = 1;
    const GENERAL: u64 = 2;
    const COMPILED: u64 = 4;

    /// What a compiled call of that thread stores, beside its handle's index.
    pub fn of_compiled(thread: Thread) -> u64 {
        (thread as u64) << 32 | Self::COMPILED
    }

    pub fn thread_of(held: u64) -> Thread {
        (held >> 32) as Thread
    }

    /// Whether another thread has it, which is then asked to wake the waiting threads.
    pub fn is_anothers(&self, thread: Thread) -> bool {
        let ask = |held| {
            (held != 0 && Self::thread_of(held) != thread).then_some(held | Self::HAS_WAITER)
        };
        self.0.fetch_update(SeqCst, SeqCst, ask).is_ok()
    }

    pub fn take(&self, thread: Thread) -> Claim {
        loop {
            match (self.0).compare_exchange(
                0,
                (thread as u64) << 32 | Self::GENERAL,
                SeqCst,
                SeqCst,
            ) {
                Ok(_) => return Claim::Taken,
                Err(held) if Self::thread_of(held) == thread => return Claim::Own,
                Err(_) if self.is_anothers(thread) => return Claim::Wait,
                Err(_) => {}
            }
        }
    }

    /// Undoes a `take`. Whoever calls this must wake the waiting threads.
    pub fn give_up(&self, claim: Claim) {
        if claim == Claim::Taken {
            self.0.store(0, SeqCst);
        }
    }

    pub fn is_free(&self) -> bool {
        self.0.load(SeqCst) == 0
    }

    /// Whether a compiled call has it, for a use of this handle.
    pub fn is_for(&self, index: Index) -> bool {
        let held = self.0.load(SeqCst);
        held & Self::COMPILED != 0 && index_of(held) == index
    }
}

/// `turn` and `sharers` are never reset when an index is reused, since a call with a stale token claims them for a
/// moment.
#[repr(C, align(64))]
pub struct Latch {
    /// The handle's token, but with the index of the latch whose turn guards it. So one load gives both, of the same
    /// handle. It is written last, and is 0 once a call has begun to free the handle. Its mark is spoilt if compiled
    /// calls must not use the handle.
    pub pass: AtomicU64,
    pub turn: Turn,
    pub address: AtomicU64,
    /// The token of the handle for whose life the caller keeps what a call on this one lends.
    pub lender: AtomicU64,
    /// For the argument of a callback, `Turn::of_compiled` of the only thread that may use it. Otherwise it is 0.
    pub borrower: AtomicU64,
    /// How many compiled calls use a handle of a `concurrent` kind.
    pub sharers: AtomicU32,
    pub has_children: AtomicBool,
    pub has_loans: AtomicBool,
    pub is_marked: AtomicBool,
    /// `owner_of` the thread that has made it.
    pub owner: AtomicU8,
}

#[repr(C)]
pub struct Board {
    /// How many reasons there are now for all calls to take the general path.
    pub hindrances: AtomicU32,
    /// For a `serial` library.
    pub turn: Turn,
    pub latches: [Latch; MAX_HANDLES],
}

impl Board {
    /// It takes 64 MiB of addresses, but memory only for the latches that are used.
    pub fn new() -> io::Result<&'static Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        let (access, size) = (libc::PROT_READ | libc::PROT_WRITE, size_of::<Self>());
        // SAFETY: the kernel chooses the address, so nothing is replaced, and the mapping is never undone. A board
        // holds only atomics, for which zeros are valid. The advice changes no byte.
        unsafe {
            match libc::mmap(ptr::null_mut(), size, access, flags, -1, 0) {
                libc::MAP_FAILED => Err(io::Error::last_os_error()),
                start => {
                    libc::madvise(start, size, libc::MADV_NOHUGEPAGE);
                    Ok(&*start.cast())
                }
            }
        }
    }

    pub fn hinder(&self, change: i32) {
        self.hindrances.fetch_add(change.cast_unsigned(), SeqCst);
    }
}
