//! Carries a channel's messages from one *domain*, a protected library's part of this address space, to another. Two
//! domains share no memory that the program lacks. So each keeps a copy of the channel in its own, and the thread takes
//! what has been written along in its vector registers, a *load* at a time, from gate to gate.
//!
//! The thread is a *guest* in the domain that is called, its *host*. Neither side trusts the other.

use std::arch::asm;
use std::io;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use louver_sys::mapping::Mapping;

use crate::channel::{Closed, HEADER, SIZE};
use crate::keys::{self, gate, outcome};

const LOAD: usize = 512;
/// The offset of a load that holds nothing. It asks for the next one, or says that there is no message yet.
const EMPTY: usize = SIZE;

/// A domain's number, and one of its slots.
pub type Seat = (usize, usize);

pub enum Role {
    Guest {
        host: Seat,
    },
    /// With a test of whether its slot may run now.
    Host {
        may_run: fn(usize) -> bool,
    },
}

pub struct Passage {
    pub own: Seat,
    role: Role,
    copy: Mapping,
    /// How many bytes from the header on have been written since the other side last ran.
    unsent: AtomicUsize,
}

impl Passage {
    /// # Safety
    /// It may be used only in the domain and on the slot that are `own`. A host's slot must be one for a guest.
    pub unsafe fn new(own: Seat, role: Role) -> io::Result<Self> {
        Ok(Self {
            own,
            role,
            copy: Mapping::of_memory(HEADER + EMPTY + LOAD)?,
            unsent: AtomicUsize::new(0),
        })
    }

    pub fn start(&self) -> *mut u8 {
        self.copy.start()
    }

    pub fn is_guests(&self) -> bool {
        matches!(self.role, Role::Guest { .. })
    }

    #[inline]
    pub fn note_written(&self, size: usize) {
        self.unsent.store(size.min(SIZE), Relaxed);
    }

    /// Crosses with the load at that offset. Returns the offset of the one that the thread has brought back.
    #[inline]
    fn carry(&self, offset: usize) -> Result<usize, Closed> {
        let (entry, (host, hosts_slot)) = match self.role {
            Role::Guest { host } => (gate::CALL_ON, host),
            Role::Host { .. } => (gate::SEE_OFF, (0, 0)),
        };
        let (outcome, brought): (u64, usize);
        // SAFETY: `new`'s contract says that this domain's gate is there, and that this is the slot. The gate comes
        // back on this stack, which keeps what must not come from the other side. The offset that does is brought
        // within the copy, as the one that is passed is. Every other register is declared as clobbered.
        unsafe {
            asm!(
                "push rbx", "push rbp", "push rcx",
                ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
                "vmovdqa ymm\\n, [rcx + rsi + 32 * \\n]",
                ".endr",
                "call rax",
                "pop rcx", "pop rbp", "pop rbx",
                "mov eax, {empty}", "cmp rsi, rax", "cmova rsi, rax", "and rsi, -{load}",
                ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
                "vmovdqa [rcx + rsi + 32 * \\n], ymm\\n",
                ".endr",
                "vzeroupper",
                empty = const EMPTY,
                load = const LOAD,
                in("rax") keys::slice(self.own.0) + entry,
                in("rcx") self.start().wrapping_add(HEADER),
                in("r10") keys::slot_offset(self.own.1),
                in("rdi") host,
                inlateout("r14") keys::slot_offset(hosts_slot) => _,
                inlateout("rsi") offset => brought,
                lateout("r11") outcome,
                lateout("r12") _, lateout("r13") _, lateout("r15") _,
                clobber_abi("C"),
            );
        }
        (outcome == outcome::SUSPENDED || !self.is_guests())
            .then_some(brought)
            .ok_or(Closed)
    }

    /// Sends what has been written, and returns when this side may run again. The header goes last, since it passes the
    /// turn.
    #[inline]
    pub fn let_other_run(&self) -> Result<(), Closed> {
        let loads = self.unsent.load(Relaxed).div_ceil(LOAD);
        self.unsent.store(0, Relaxed);
        (1..loads).try_for_each(|index| self.carry(index * LOAD).map(drop))?;
        let mut brought = self.carry(if loads == 0 { EMPTY } else { 0 })?;
        loop {
            let is_whole = brought == 0 || brought == EMPTY;
            match self.role {
                Role::Guest { .. } if is_whole => return Ok(()),
                Role::Host { may_run } if is_whole && may_run(self.own.1) => return Ok(()),
                _ => brought = self.carry(EMPTY)?,
            }
        }
    }
}
