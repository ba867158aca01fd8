//! The ptrace requests on one traced thread: to resume or interrupt it, and to get and set its registers, its signal
//! mask and its PKRU (its rights to protection keys).
//!
//! Linux takes a request only from the very thread that traces the tracee, and most requests only while the tracee is
//! stopped. The tracer's reads and writes of its memory ignore protection keys.
#![allow(unsafe_code)]

use std::io::{self, Result};
use std::mem;
use std::sync::LazyLock;

use crate::memory::{Memory, exposed, vector};

pub type Registers = libc::user_regs_struct;

const NT_X86_XSTATE: usize = 0x202;
const PTRACE_GETSIGMASK: u32 = 0x420a;
const PTRACE_SETSIGMASK: u32 = 0x420b;
const PKRU_COMPONENT: u32 = 9;
const COMPONENTS_OFFSET: usize = 512;
/// The size of the XSAVE area, and PKRU's offset in it. They are read once, since CPUID is slow in a VM.
static LAYOUT: LazyLock<(usize, usize)> = LazyLock::new(|| {
    (
        crate::cpuid(0xd, 0).ecx as usize,
        crate::cpuid(0xd, PKRU_COMPONENT).ebx as usize,
    )
});

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tracee(pub i32);

#[derive(Clone, Copy)]
pub enum Until {
    Event = libc::PTRACE_CONT as isize,
    Syscall = libc::PTRACE_SYSCALL as isize,
    /// It stops before a system call, and skips it.
    Step = libc::PTRACE_SYSEMU_SINGLESTEP as isize,
    Continued = libc::PTRACE_LISTEN as isize,
}

/// The vector registers, and PKRU.
#[derive(Clone)]
pub struct Extended(Vec<u8>);

pub struct SignalInfo {
    pub code: i32,
    /// Of a fault. If a process has sent the signal, the low half is its id.
    pub address: u64,
    /// Of a fault that a protection key has caused.
    pub key: u32,
}

impl Extended {
    pub fn rights(&self) -> u32 {
        u32::from_le_bytes(
            *self.0[LAYOUT.1..]
                .first_chunk()
                .expect("the area holds PKRU"),
        )
    }

    pub fn with_rights(mut self, rights: u32) -> Self {
        self.0[LAYOUT.1..][..4].copy_from_slice(&rights.to_le_bytes());
        // Without its bit, the kernel would open every key.
        self.0[COMPONENTS_OFFSET + 1] |= 1 << (PKRU_COMPONENT - 8);
        self
    }

    /// Every other register takes its first value.
    pub fn cleared(&self, rights: u32) -> Self {
        Self(vec![0; self.0.len()]).with_rights(rights)
    }
}

fn checked(result: isize) -> Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

impl Tracee {
    /// Makes a ptrace request on this thread.
    ///
    /// # Safety
    ///
    /// If `request` takes `data` or `address` as a pointer into our memory, that pointer must have exposed provenance,
    /// and be valid for all that the kernel reads or writes through it.
    unsafe fn request(self, request: u32, address: u64, data: u64) -> Result<()> {
        // SAFETY: ptrace touches our memory only through the pointers that `request` takes, and this function's
        // contract says that those are valid.
        checked(unsafe { libc::syscall(libc::SYS_ptrace, request, self.0, address, data) } as isize)
            .map(drop)
    }

    fn tell(self, request: u32, address: u64, number: u64) -> Result<()> {
        // SAFETY: this private function is called only with SEIZE, INTERRUPT, POKEDATA and the requests of `Until`.
        // They take `data` as a plain number, and `address` at most as one in the tracee, so none touches our memory.
        unsafe { self.request(request, address, number) }
    }

    /// Makes a ptrace request that answers through `data`, and returns the answer.
    ///
    /// # Safety
    ///
    /// With this `address`, `request` must write at most `size_of::<T>()` bytes at `data`, and touch no other memory of
    /// ours. Every bit pattern, all zeroes included, must be a valid `T`.
    unsafe fn ask<T>(self, request: u32, address: u64) -> Result<T> {
        // SAFETY: by this function's contract, zeroes and whatever the kernel writes are a valid `T`, and the kernel
        // writes no further than `answer`, which lives through the request.
        unsafe {
            let mut answer = mem::zeroed();
            self.request(request, address, exposed(&raw mut answer))
                .map(|()| answer)
        }
    }

    pub fn seize(self) -> Result<()> {
        use libc::*;
        let children = PTRACE_O_TRACECLONE
            | PTRACE_O_TRACEFORK
            | PTRACE_O_TRACEVFORK
            | PTRACE_O_TRACEVFORKDONE;
        let others =
            PTRACE_O_TRACEEXEC | PTRACE_O_TRACEEXIT | PTRACE_O_TRACESECCOMP | PTRACE_O_TRACESYSGOOD;
        self.tell(
            PTRACE_SEIZE,
            0,
            (PTRACE_O_EXITKILL | children | others) as u64,
        )
    }

    pub fn resume(self, until: Until, signal: i32) -> Result<()> {
        self.tell(until as u32, 0, signal as u64)
    }

    pub fn interrupt(self) -> Result<()> {
        self.tell(libc::PTRACE_INTERRUPT, 0, 0)
    }

    pub fn signal(self, signal: i32) {
        // SAFETY: `tkill` takes two numbers, and touches no memory.
        unsafe { libc::syscall(libc::SYS_tkill, self.0, signal) };
    }

    pub fn registers(self) -> Result<Registers> {
        // SAFETY: PTRACE_GETREGS writes one `user_regs_struct`, which is what `Registers` is, and holds only integers.
        unsafe { self.ask(libc::PTRACE_GETREGS, 0) }
    }

    pub fn set_registers(self, registers: &Registers) -> Result<()> {
        // SAFETY: PTRACE_SETREGS only reads one `user_regs_struct`, and `registers` is a reference to one.
        unsafe { self.request(libc::PTRACE_SETREGS, 0, exposed(registers)) }
    }

    fn transfer(self, request: u32, area: &mut [u8]) -> Result<usize> {
        let mut vector = vector(exposed(&raw mut *area), area.len());
        // SAFETY: both callers pass GETREGSET or SETREGSET, which take an iovec at `data`. The kernel reads or writes
        // at most `iov_len` bytes of `area`, which is borrowed mutably, and stores the count in `vector`.
        unsafe { self.request(request, NT_X86_XSTATE as u64, exposed(&raw mut vector)) }
            .map(|()| vector.iov_len)
    }

    pub fn extended(self) -> Result<Extended> {
        let mut area = vec![0; LAYOUT.0];
        let size = self.transfer(libc::PTRACE_GETREGSET, &mut area)?;
        area.truncate(size);
        Ok(Extended(area))
    }

    pub fn set_extended(self, mut extended: Extended) -> Result<()> {
        self.transfer(libc::PTRACE_SETREGSET, &mut extended.0)
            .map(drop)
    }

    /// The other thread of a clone or an exec. At an exit, its number is the status.
    pub fn other(self) -> Result<Self> {
        // SAFETY: PTRACE_GETEVENTMSG writes one `unsigned long`, which is a `u64`.
        unsafe { self.ask::<u64>(libc::PTRACE_GETEVENTMSG, 0) }.map(|id| Self(id as i32))
    }

    pub fn is_leaving_syscall(self) -> Result<bool> {
        // SAFETY: PTRACE_GET_SYSCALL_INFO writes no more bytes than `address` says. Here that is one, the field `op`.
        Ok(unsafe { self.ask::<u8>(libc::PTRACE_GET_SYSCALL_INFO, 1) }?
            == libc::PTRACE_SYSCALL_INFO_EXIT)
    }

    pub fn signal_info(self) -> Result<SignalInfo> {
        // SAFETY: PTRACE_GETSIGINFO writes one `siginfo_t`, whose 128 bytes are the size of these 16 words.
        let words = unsafe { self.ask::<[u64; 16]>(libc::PTRACE_GETSIGINFO, 0) }?;
        Ok(SignalInfo {
            code: words[1] as i32,
            address: words[2],
            key: words[4] as u32,
        })
    }

    pub fn mask(self) -> Result<u64> {
        // SAFETY: PTRACE_GETSIGMASK writes as many bytes as `address` says, and 8 is the size of the `u64` returned.
        unsafe { self.ask(PTRACE_GETSIGMASK, 8) }
    }

    pub fn set_mask(self, mask: u64) -> Result<()> {
        // SAFETY: PTRACE_SETSIGMASK only reads as many bytes as `address` says, which are the 8 of `mask`.
        unsafe { self.request(PTRACE_SETSIGMASK, 8, exposed(&mask)) }
    }

    /// Writes a word into the tracee's memory, even into read-only code.
    pub fn poke(self, address: u64, word: u64) -> Result<()> {
        self.tell(libc::PTRACE_POKEDATA, address, word)
    }
}

impl Memory for Tracee {
    fn thread_id(self) -> i32 {
        self.0
    }
}

pub fn no_registers() -> Registers {
    // SAFETY: `user_regs_struct` holds only integers, so all zeroes is a valid value.
    unsafe { mem::zeroed() }
}
