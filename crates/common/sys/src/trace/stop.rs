//! A traced thread that has stopped, and that its tracer ("the monitor") can make system calls with.
//!
//! Calls such as `mmap` act only on the process that makes them. So [`Stop::call`] loads the thread's registers with a
//! call, points it at a `syscall` instruction (the *gadget*), and runs it until the call returns. Signals are held back
//! meanwhile. [`Stop::resume`] restores the registers and the signal mask.

use std::io::{self, Result};

use super::events::{Event, Events};
use super::tracee::{Registers, Tracee, Until};
use crate::outcome;

pub const SYSCALL_INSTRUCTION: u64 = 0x050f;
pub const NO_SYSCALL: u64 = u64::MAX;
pub const FAULTS: [i32; 6] = [
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGILL,
    libc::SIGFPE,
    libc::SIGTRAP,
    libc::SIGSYS,
];

pub fn bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

pub fn is_fatal_by_default(signal: i32) -> bool {
    use libc::{SIGCHLD, SIGCONT, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH};
    ![
        SIGCHLD, SIGCONT, SIGURG, SIGWINCH, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU,
    ]
    .contains(&signal)
}

/// The mask of every signal but those of faults. The kernel resets the handler of a fault whose signal is blocked.
pub fn all_but_faults() -> u64 {
    FAULTS
        .iter()
        .fold(u64::MAX, |mask, signal| mask & !bit(*signal))
}

/// A system call that would fail with EINTR starts again, unless a handler runs.
pub fn hide_interruption(registers: &mut Registers) {
    const RESTART_UNLESS_HANDLED: i64 = -514;
    // Linux has freed the descriptor whatever `close` returns.
    let may_restart = ![NO_SYSCALL, libc::SYS_close as u64].contains(&registers.orig_rax);
    if may_restart && registers.rax == -libc::EINTR as u64 {
        registers.rax = RESTART_UNLESS_HANDLED as u64;
    }
}

/// The address of a `syscall` instruction.
#[derive(Clone, Copy)]
pub enum Gadget {
    /// The filter traps every call from there, which saves a stop.
    Trapped(u64),
    Plain(u64),
}

pub struct Stop<'a> {
    pub tracee: Tracee,
    /// The registers that the thread gets when it is resumed.
    pub registers: Registers,
    pub events: &'a mut Events,
    pub gadget: Gadget,
    /// Its own system call has not run, and another can take its place.
    is_at_trap: bool,
    own_mask: Option<u64>,
    /// What could not be blocked, and has to be sent again.
    swallowed: Vec<i32>,
}

impl<'a> Stop<'a> {
    pub fn new(
        tracee: Tracee,
        event: Event,
        gadget: Gadget,
        events: &'a mut Events,
    ) -> Result<Self> {
        Ok(Self {
            tracee,
            registers: tracee.registers()?,
            events,
            gadget,
            is_at_trap: event == Event::Trap,
            own_mask: None,
            swallowed: Vec::new(),
        })
    }

    pub fn arguments(&self) -> [u64; 6] {
        super::resumer::call_of(&self.registers).arguments
    }

    /// Whether the thread's own system call is still to run when it is resumed.
    pub fn has_call_ahead(&self) -> bool {
        self.is_at_trap && self.registers.orig_rax != NO_SYSCALL
    }

    pub fn block_signals(&mut self) -> Result<()> {
        if self.own_mask.is_none() {
            let mask = self.tracee.mask()?;
            self.tracee.set_mask(mask | all_but_faults())?;
            self.own_mask = Some(mask);
        }
        Ok(())
    }

    pub fn swallow(&mut self, signal: i32) {
        // It cannot be blocked, and may come any number of times.
        if signal != libc::SIGSTOP || !self.swallowed.contains(&signal) {
            self.swallowed.push(signal);
        }
    }

    fn run_to_exit(&mut self, mut until: Until) -> Result<Registers> {
        self.is_at_trap = false;
        loop {
            self.tracee.resume(until, 0)?;
            match self.events.next_of(self.tracee)? {
                Event::Syscall if self.tracee.is_leaving_syscall()? => {
                    return self.tracee.registers();
                }
                Event::Trap => until = Until::Syscall,
                Event::Signal(_) if self.swallowed.len() > 64 => {
                    return Err(io::Error::other("it faults in the monitor's calls"));
                }
                Event::Signal(signal) => self.swallow(signal),
                _ => {}
            }
        }
    }

    /// Lets the call that it is in run to its end.
    pub fn complete(&mut self) -> Result<()> {
        self.run_to_exit(Until::Syscall)
            .map(|after| self.registers = after)
    }

    pub fn call(&mut self, number: i64, arguments: &[u64]) -> Result<u64> {
        let mut with = self.registers;
        let places = [
            &mut with.rdi,
            &mut with.rsi,
            &mut with.rdx,
            &mut with.r10,
            &mut with.r8,
            &mut with.r9,
        ];
        (places.into_iter().zip(arguments.iter().chain(&[0; 6])))
            .for_each(|(place, value)| *place = *value);
        let mut until = Until::Syscall;
        if self.is_at_trap {
            with.orig_rax = number as u64;
        } else {
            self.block_signals()?;
            let gadget;
            (gadget, until) = match self.gadget {
                Gadget::Trapped(address) => (address, Until::Event),
                Gadget::Plain(address) => (address, Until::Syscall),
            };
            // With the program's own code segment or trap flag, it would not get there.
            (with.rip, with.rax, with.orig_rax, with.cs, with.eflags) =
                (gadget, number as u64, NO_SYSCALL, 0x33, 0);
        }
        self.tracee.set_registers(&with)?;
        outcome(self.run_to_exit(until)?.rax)
    }

    /// Makes the thread's own system call return `value` without running.
    pub fn answer(&mut self, value: u64) {
        (self.registers.rax, self.registers.orig_rax) = (value, NO_SYSCALL);
    }

    /// Makes the thread start its own system call again when it is resumed.
    pub fn rewind(&mut self) {
        self.registers.rip -= 2;
        self.answer(self.registers.orig_rax);
    }

    pub fn unblock_signals(&mut self) -> Result<()> {
        self.own_mask
            .take()
            .map_or(Ok(()), |mask| self.tracee.set_mask(mask))
    }

    pub fn resume(mut self, until: Until, signal: i32) -> Result<()> {
        self.unblock_signals()?;
        self.swallowed
            .iter()
            .for_each(|signal| self.tracee.signal(*signal));
        self.tracee.set_registers(&self.registers)?;
        self.tracee.resume(until, signal)
    }
}
