//! ptrace, and a traced thread's memory. The monitor's reads and writes ignore protection keys.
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
/// Of the XSAVE area, and PKRU's place in it. CPUID is slow in a VM.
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
    /// # Safety
    /// If the request takes `data` as an address of ours, it must be valid for that.
    unsafe fn request(self, request: u32, address: u64, data: u64) -> Result<()> {
        // SAFETY: by our caller.
        checked(unsafe { libc::syscall(libc::SYS_ptrace, request, self.0, address, data) } as isize)
            .map(drop)
    }

    fn tell(self, request: u32, address: u64, number: u64) -> Result<()> {
        // SAFETY: each caller's request takes a plain number.
        unsafe { self.request(request, address, number) }
    }

    /// # Safety
    /// The request must fill in a `T`, which is plain data.
    unsafe fn ask<T>(self, request: u32, address: u64) -> Result<T> {
        // SAFETY: by our caller.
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
        // SAFETY: it takes numbers. The id is not reused while we trace it.
        unsafe { libc::syscall(libc::SYS_tkill, self.0, signal) };
    }

    pub fn registers(self) -> Result<Registers> {
        // SAFETY: that is its type.
        unsafe { self.ask(libc::PTRACE_GETREGS, 0) }
    }

    pub fn set_registers(self, registers: &Registers) -> Result<()> {
        // SAFETY: it reads such a struct.
        unsafe { self.request(libc::PTRACE_SETREGS, 0, exposed(registers)) }
    }

    fn transfer(self, request: u32, area: &mut [u8]) -> Result<usize> {
        let mut vector = vector(exposed(&raw mut *area), area.len());
        // SAFETY: it uses the vector's bytes, and shortens it.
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
        // SAFETY: it gives a word.
        unsafe { self.ask::<u64>(libc::PTRACE_GETEVENTMSG, 0) }.map(|id| Self(id as i32))
    }

    pub fn is_leaving_syscall(self) -> Result<bool> {
        // SAFETY: it is asked for one byte.
        Ok(unsafe { self.ask::<u8>(libc::PTRACE_GET_SYSCALL_INFO, 1) }?
            == libc::PTRACE_SYSCALL_INFO_EXIT)
    }

    pub fn signal_info(self) -> Result<SignalInfo> {
        // SAFETY: a siginfo_t has 128 bytes.
        let words = unsafe { self.ask::<[u64; 16]>(libc::PTRACE_GETSIGINFO, 0) }?;
        Ok(SignalInfo {
            code: words[1] as i32,
            address: words[2],
        })
    }

    pub fn mask(self) -> Result<u64> {
        // SAFETY: it is asked for 8 bytes.
        unsafe { self.ask(PTRACE_GETSIGMASK, 8) }
    }

    pub fn set_mask(self, mask: u64) -> Result<()> {
        // SAFETY: it reads 8 bytes.
        unsafe { self.request(PTRACE_SETSIGMASK, 8, exposed(&mask)) }
    }

    /// Even into code.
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
    // SAFETY: they are numbers.
    unsafe { mem::zeroed() }
}
