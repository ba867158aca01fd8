//! Takes threads out of a domain when its gate cannot, and keeps their signals until they are out.

use std::io::{self, Result};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use louver_crossing::keys::{self, outcome};
use louver_monitor::slots::Seen;
use louver_monitor::{PATIENCE_OF_A_HANDLER, PATIENCE_TO_END, gate, vital};

use crate::interrupts::{Alarm, KICK};
use crate::lock;
use crate::stub::Frame;
use crate::thread::Thread;
use crate::vcpu::Extended;

/// While a signal waits, the domain's gate tells the monitor of each thread that leaves.
struct Deferral {
    domain: usize,
    until: Instant,
    _alarm: Alarm,
}

/// Where a thread was in a domain, when its signal could wait no longer.
struct Suspended {
    frame: Frame,
    extended: Extended,
    sleep: Option<[u64; 2]>,
}

#[derive(Default)]
pub struct Visit {
    deferral: Option<Deferral>,
    suspended: Vec<Suspended>,
    /// What is left of one that was interrupted.
    pub sleep: Option<[u64; 2]>,
}

#[allow(unsafe_code)]
fn notice(domain: usize) -> &'static AtomicU32 {
    // SAFETY: an open domain has that page for good, since neither side may unmap it.
    unsafe { &*std::ptr::with_exposed_provenance((keys::slice(domain) + keys::NOTICE) as usize) }
}

impl Drop for Deferral {
    fn drop(&mut self) {
        notice(self.domain).fetch_sub(1, SeqCst);
    }
}

impl Visit {
    pub fn has_suspended_call(&self) -> bool {
        !self.suspended.is_empty()
    }
}

impl Thread {
    fn own_slot(&self, domain: usize) -> Result<Seen> {
        let Frame { rip, fs_base, .. } = self.task.frame;
        self.reach(domain)
            .slot_of(self.cell.domains[domain].slots_used(), rip, fs_base)
    }

    /// It goes on in the gate, as its caller, with no register of the domain's.
    fn take_out(&mut self, domain: usize, entry: u64, outcome: u64) -> Result<Seen> {
        let slot = self.own_slot(domain)?;
        let [rsp, fs_base] = slot.caller();
        let (rip, gs_base) = (
            keys::slice(domain) + keys::GATE + entry,
            self.task.frame.gs_base,
        );
        self.task.frame = Frame {
            rip,
            rsp,
            fs_base,
            gs_base,
            ..Frame::default()
        };
        *self.task.frame.register(libc::REG_R11) = outcome;
        self.visit.sleep = None;
        vital(
            self.vcpu.set_extended(&Extended::cleared()),
            "clear its registers",
        )
        .map(|()| slot)
    }

    /// A slot's thread has exited, and the thread that was lent to it goes back.
    pub fn retire(&mut self, domain: usize) -> Result<()> {
        self.take_out(domain, gate::RETURN, outcome::BUSY)?.retire()
    }

    fn evict(&mut self, domain: usize) -> Result<()> {
        if self.task.is_librarys {
            self.leave_threads();
        } else {
            self.take_out(domain, gate::RETURN, outcome::CRASHED)?
                .lose()?;
        }
        self.hang_up_if_empty(domain).map(drop)
    }

    /// That releases its locks, so nothing may run in it any more.
    fn hang_up_if_empty(&self, domain: usize) -> Result<bool> {
        let record = &self.cell.domains[domain];
        let is_empty = record.own_threads.load(SeqCst) == 0
            && !self.reach(domain).has_call(record.slots_used())?;
        if is_empty {
            record.hang_up();
        }
        Ok(is_empty)
    }

    /// A crash has the last word, whichever comes first.
    pub fn bar(&self, domain: usize, bar: u64) -> Result<()> {
        self.reach(domain).set_bar(bar)?;
        match self.cell.domains[domain].has_crashed() {
            true => self.reach(domain).set_bar(outcome::CRASHED),
            false => Ok(()),
        }
    }

    /// No call enters it again, and the other threads in it are evicted.
    pub fn crash(&mut self, domain: usize) -> Result<()> {
        let is_new = !self.cell.domains[domain].crashed.swap(true, SeqCst);
        self.bar(domain, outcome::CRASHED)?;
        self.evict(domain)?;
        // A kick may find a thread in the gate, which then goes on, in or out.
        let deadline = Instant::now() + PATIENCE_TO_END;
        while is_new && !self.hang_up_if_empty(domain)? && Instant::now() < deadline {
            (lock(&self.cell.threads).iter()).for_each(|thread| thread.send(KICK));
            if self.visit.has_suspended_call() {
                break;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    /// It takes its signal outside, and then asks to go back.
    fn suspend(&mut self, domain: usize) -> Result<()> {
        let inside = Suspended {
            frame: self.task.frame,
            extended: self.vcpu.extended()?,
            sleep: self.visit.sleep,
        };
        self.take_out(domain, gate::GO_BACK, 0)?;
        self.task.frame.rsp = self.task.frame.rsp.wrapping_sub(gate::STACK_GAP);
        self.visit.suspended.push(inside);
        Ok(())
    }

    pub fn go_back(&mut self) -> Result<()> {
        let inside = (self.visit.suspended.pop())
            .ok_or_else(|| io::Error::other("it has no call to go back to"))?;
        (self.task.frame, self.visit.sleep) = (inside.frame, inside.sleep);
        self.vcpu.set_extended(&inside.extended)
    }

    fn defer(&mut self, domain: usize, signal: i32) -> Result<Instant> {
        if let Some(deferral) = &self.visit.deferral {
            return Ok(deferral.until);
        }
        let is_fatal = lock(&self.task.actions).is_fatal(signal);
        let patience = if is_fatal {
            PATIENCE_TO_END
        } else {
            PATIENCE_OF_A_HANDLER
        };
        let (until, alarm) = (
            Instant::now() + patience,
            Alarm::new(&self.control, patience)?,
        );
        notice(domain).fetch_add(1, SeqCst);
        self.visit.deferral = Some(Deferral {
            domain,
            until,
            _alarm: alarm,
        });
        Ok(until)
    }

    /// Before each entry. In a gate, a slot may be half taken, so that is left to finish.
    pub fn attend_to_domain(&mut self) -> Result<()> {
        if let Some(domain) = self.domain() {
            let is_in_gate = self.reach(domain).is_in_gate(self.task.frame.rip);
            if self.cell.domains[domain].has_crashed() && !is_in_gate {
                self.evict(domain)?;
            } else if let Some(signal) = self.control.caught_signal()
                && self.defer(domain, signal)? <= Instant::now()
                && !is_in_gate
            {
                self.suspend(domain)?;
            }
        }
        if self.domain().is_none() {
            self.visit.deferral = None;
        }
        Ok(())
    }
}
