//! Keeps the monitor's stops from showing in the program's blocking calls, by way of `louver_sys::trace::resumer`.
//! That rewrites a thread's registers with what it reads of its memory. So it is used only while the thread has the
//! program's rights, and reads nothing in the region that holds the protected libraries.

use std::io::Result;

use louver_sys::blocking::{Caller, File};
use louver_sys::memory::Memory;
use louver_sys::trace::events::Event;
use louver_sys::trace::resumer::Resumer;
use louver_sys::trace::stop::hide_interruption;
use louver_sys::trace::tracee::Tracee;

use crate::heap::descriptor;
use crate::space::{Turn, Whose, domain_at, is_near_region};

/// A thread, with the memory that it may read.
pub struct Rights(pub Tracee, pub Whose);

impl Caller for Rights {
    fn own_bytes(&self, address: u64, count: usize) -> Vec<u8> {
        let is_in = |domain| {
            [address, address.saturating_add(count as u64)].map(domain_at) == [Some(domain); 2]
        };
        match self.1 {
            Whose::Domain(domain) if is_in(domain) => {}
            _ if is_near_region(address, count as u64) => return Vec::new(),
            _ => {}
        }
        self.0.read_some(address, count)
    }

    fn file(&self, number: u64) -> Option<File> {
        File::of(descriptor(self.0, number).ok()?)
    }
}

impl Turn<'_> {
    /// At each stop, before anything else.
    pub fn note_halt(&mut self, whose: Whose) {
        self.thread.resumer.is_disturbed |= self.space.halted.remove(&self.stop.tracee);
        if whose != Whose::Program {
            self.thread.resumer = Resumer::default();
        }
    }

    /// At a stop that the program must not notice.
    pub fn carry_on(&mut self, event: Event, whose: Whose) -> Result<()> {
        let (resumer, registers) = (&mut self.thread.resumer, &mut self.stop.registers);
        let caller = Rights(self.stop.tracee, whose);
        match (event, whose) {
            (_, Whose::Domain(_)) => hide_interruption(registers),
            (Event::Syscall, _) if caller.0.is_leaving_syscall()? => {
                resumer.on_return(registers, &caller);
            }
            (Event::Syscall, _) => resumer.on_entry(registers),
            (Event::Signal(libc::SIGPIPE), _) => {}
            _ => resumer.on_pause(registers, &caller),
        }
        Ok(())
    }
}
