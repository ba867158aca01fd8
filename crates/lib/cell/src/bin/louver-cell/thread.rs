//! The loop of one thread in a cell: run its vCPU until it stops at a system call, a fault or a signal, serve that, and
//! run again. Each of the program's threads is one `Thread`, on a thread of the monitor's. Its *view*, the page table
//! that it has stopped in, says whether it acts as the program or in a *domain*, as a protected library.

use std::io::{self, Result};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use libc::*;
use louver_cell::handover::Departure;
use louver_monitor::life::Stopped;
use louver_monitor::{EXECUTE, READ, WRITE};
use louver_sys::errno;
use louver_sys::memory::Memory;
use louver_sys::trace::stop::bit;

use crate::crossings::Visit;
use crate::interrupts::{self, Control, KICK, RESTART, set_host_mask};
use crate::signals::{Actions, SignalStack};
use crate::space::is_programs;
use crate::stub::{Frame, vector};
use crate::vcpu::Vcpu;
use crate::{Cell, ends, lock};

/// How often in a row the host must fail to find memory for one instruction, before that is a bus error.
/// Once may be a race with a change of the mapping.
const MISSES_OF_A_BUS_ERROR: u32 = 3;

/// What a child of a vfork has of its own, while it borrows its parent's `Thread`.
#[derive(Clone)]
pub struct Task {
    pub frame: Frame,
    pub id: Id,
    pub actions: Arc<Mutex<Actions>>,
    pub mask: u64,
    pub signal_stack: SignalStack,
    /// It is cleared when the thread exits.
    pub tid_address: u64,
    pub is_vforked: bool,
    /// A library has started it, so it takes no signals.
    pub is_librarys: bool,
}

pub struct Thread {
    pub cell: &'static Cell,
    pub control: Arc<Control>,
    pub vcpu: Vcpu,
    pub task: Task,
    pub visit: Visit,
    pub has_exited: bool,
    /// Here, so that the parent of a vfork can free it.
    pub departure: Option<Departure>,
    misses: (u64, u32),
}

/// A thread's id, as a way to the memory of its process.
#[derive(Clone, Copy)]
pub struct Id(pub i32);

impl Memory for Id {
    fn thread_id(self) -> i32 {
        self.0
    }
}

impl Id {
    pub fn current() -> Self {
        Self(rustix::thread::gettid().as_raw_pid())
    }
}

/// Checks that a pointer starts in the program's memory. No length is needed: the kernel reads or writes on from there
/// until it meets a hole, and a wide one follows all that is the program's.
pub fn pointer(address: u64) -> Result<u64> {
    is_programs(address).then_some(address).ok_or(errno(EFAULT))
}

impl Task {
    pub fn words<const N: usize>(&self, address: u64) -> Result<[u64; N]> {
        self.id.words(pointer(address)?)
    }

    pub fn read(&self, address: u64, size: usize) -> Result<Vec<u8>> {
        self.id.read(pointer(address)?, size)
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        self.id.write(pointer(address)?, bytes)
    }

    /// For a result that the program need not ask for.
    pub fn give(&self, address: u64, words: &[u64]) -> Result<u64> {
        match address {
            0 => Ok(0),
            _ => self.id.write_words(pointer(address)?, words).map(|()| 0),
        }
    }

    /// Without its NUL.
    pub fn text(&self, address: u64, limit: usize) -> Result<Vec<u8>> {
        for size in [256, limit] {
            let mut bytes = self.id.read_some(pointer(address)?, size);
            match bytes.iter().position(|byte| *byte == 0) {
                Some(end) => return Ok(bytes.drain(..end).collect()),
                None if bytes.len() < size => return Err(errno(EFAULT)),
                None => {}
            }
        }
        Err(errno(ENAMETOOLONG))
    }

    pub fn host_mask(&self) -> u64 {
        self.mask & !bit(KICK)
    }
}

impl Thread {
    pub fn new(
        cell: &'static Cell,
        control: Arc<Control>,
        vcpu: Vcpu,
        frame: Frame,
        actions: Arc<Mutex<Actions>>,
        mask: u64,
    ) -> Self {
        let task = Task {
            frame,
            id: Id(control.id.load(SeqCst)),
            actions,
            mask,
            signal_stack: SignalStack::default(),
            tid_address: 0,
            is_vforked: false,
            is_librarys: false,
        };
        Self {
            cell,
            control,
            vcpu,
            task,
            visit: Visit::default(),
            has_exited: false,
            departure: None,
            misses: (0, 0),
        }
    }

    /// The domain that the thread is in, if any. Only the view tells, since any thread can jump to any gate.
    pub fn domain(&self) -> Option<usize> {
        (self.task.frame.view as usize).checked_sub(1)
    }

    /// A system call of the host's, which a signal for the program interrupts as it would have natively.
    ///
    /// # Safety
    /// Each pointer and descriptor must belong to the code that has made the call in the cell, be that the program or a
    /// library. A pointer may also lead to a checked copy of the monitor's, which must outlive the call.
    #[allow(unsafe_code)]
    pub unsafe fn pass(&self, number: i64, arguments: [u64; 6]) -> Result<u64> {
        // SAFETY: `call` must leave the monitor's memory and descriptors intact. This function's contract says that the
        // arguments name none of those, except copies that were made for this call.
        unsafe { self.control.call(number, arguments) }.map_err(|error| {
            let is_programs = self.domain().is_none() && self.control.caught_signal().is_some();
            match error.raw_os_error() {
                Some(EINTR) if !is_programs && number != SYS_close => errno(RESTART),
                _ => error,
            }
        })
    }

    /// Any error but an errno ends the process.
    pub fn answer(&mut self, outcome: Result<u64>) -> Result<()> {
        let frame = &mut self.task.frame;
        match outcome.map_err(|error| error.raw_os_error().ok_or(error)) {
            Ok(value) => *frame.register(REG_RAX) = value,
            Err(Ok(RESTART)) => frame.rip = frame.rip.wrapping_sub(2),
            Err(Ok(number)) => *frame.register(REG_RAX) = -i64::from(number) as u64,
            Err(Err(error)) => return Err(error),
        }
        Ok(())
    }

    fn on_page_fault(&mut self) -> Result<()> {
        let Frame {
            view,
            fault_address,
            error,
            ..
        } = self.task.frame;
        let needed = [(1 << 4, EXECUTE), (1 << 1, WRITE)]
            .into_iter()
            .find(|(cause, _)| error & cause != 0);
        let refusal = lock(&self.cell.space).mend(
            view as usize,
            fault_address,
            needed.map_or(READ, |it| it.1),
        )?;
        refusal.map_or(Ok(()), |code| self.on_fault(SIGSEGV, code, fault_address))
    }

    /// The host had no page for an access, as beyond a file's end. KVM does not say at which address.
    fn on_missing_memory(&mut self) -> Result<()> {
        drop(lock(&self.cell.space));
        let rip = self.task.frame.rip;
        self.misses = (
            rip,
            if self.misses.0 == rip {
                self.misses.1 + 1
            } else {
                1
            },
        );
        match self.misses.1 {
            MISSES_OF_A_BUS_ERROR.. => self.on_fault(SIGBUS, BUS_ADRERR, 0),
            _ => Ok(()),
        }
    }

    fn on_fault(&mut self, signal: i32, code: i32, address: u64) -> Result<()> {
        match self.domain() {
            Some(domain) if self.survives_fault(domain)? => Ok(()),
            Some(domain) => self.crash(domain),
            None => self.force(signal, code, address),
        }
    }

    fn serve(&mut self) -> Result<()> {
        const FPE_INTDIV: i32 = 1;
        const FPE_FLTINV: i32 = 7;
        const ILL_ILLOPN: i32 = 2;
        let Frame { vector, rip, .. } = self.task.frame;
        if vector != vector::NO_MEMORY && vector != vector::ATTENTION {
            self.misses = (0, 0);
        }
        match (vector, self.domain()) {
            (_, Some(domain)) if self.task.is_vforked || !self.cell.domains[domain].is_open() => {
                Err(io::Error::other(
                    "it has entered a domain that it does not have",
                ))
            }
            (vector::SYSCALL, None) => self.on_programs_call(),
            (vector::SYSCALL, Some(domain)) => self.on_domains_call(domain),
            (vector::ATTENTION, _) => Ok(()),
            (vector::PAGE_FAULT, _) => self.on_page_fault(),
            (vector::NO_MEMORY, _) => self.on_missing_memory(),
            (0, _) => self.on_fault(SIGFPE, FPE_INTDIV, rip),
            (1, _) => self.on_fault(SIGTRAP, TRAP_TRACE, rip),
            (vector::BREAKPOINT, _) => self.on_fault(SIGTRAP, SI_KERNEL, 0),
            (6, _) => self.on_fault(SIGILL, ILL_ILLOPN, rip),
            (11 | 12, _) => self.on_fault(SIGBUS, SI_KERNEL, 0),
            (16 | 19, _) => self.on_fault(SIGFPE, FPE_FLTINV, rip),
            _ => self.on_fault(SIGSEGV, SI_KERNEL, 0),
        }
    }

    /// Until the thread exits.
    pub fn run(&mut self) -> Result<()> {
        set_host_mask(self.task.host_mask());
        while !self.has_exited {
            self.control.acknowledge(self.vcpu.exit_flag());
            self.attend_to_domain()?;
            if self.has_exited {
                break;
            }
            if let Some(info) = self
                .domain()
                .is_none()
                .then(|| self.control.take_caught())
                .flatten()
            {
                self.deliver(&info)?;
                set_host_mask(self.task.host_mask());
            }
            self.vcpu.run(&mut self.task.frame)?;
            self.serve()?;
        }
        Ok(())
    }

    pub fn live(mut self) {
        self.run().unwrap_or_else(|error| ends::abandon(error));
        set_host_mask(u64::MAX);
        interrupts::forget_current();
        self.depart();
    }
}
