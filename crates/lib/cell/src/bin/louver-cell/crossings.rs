//! Takes threads out of a *domain*, a protected library's memory, when they cannot leave by its *gate*, the code that
//! switches page tables: after a crash, or for a signal that can wait no longer. Until then, a signal is kept for the
//! thread's return from its call. `louver_monitor::life` has the rules, and this is the cell's side of them.

use std::io::{self, Result};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use louver_crossing::keys;
use louver_monitor::life::{Life, Outside, Stopped, patience};
use louver_monitor::memory::Reach;
use louver_monitor::{Briefing, PATIENCE_TO_END, vital};

use crate::interrupts::{Alarm, KICK};
use crate::lock;
use crate::space::PROGRAM;
use crate::stub::Frame;
use crate::thread::Thread;
use crate::vcpu::Extended;

/// While a signal waits, each gate tells the monitor of each thread that leaves. A guest leaves by another's.
struct Deferral {
    domains: Vec<usize>,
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
    /// What is left of a library's sleep that was interrupted.
    pub sleep: Option<[u64; 2]>,
}

#[allow(unsafe_code)]
fn notice(domain: usize) -> &'static AtomicU32 {
    // SAFETY: the word must stay mapped, and the monitor must use it only atomically. Callers name a domain that is
    // open, so this page is mapped. It lies outside all that the program or the library may unmap.
    unsafe {
        &*std::ptr::with_exposed_provenance((keys::slice(domain) + keys::NOTICE + 4) as usize)
    }
}

impl Drop for Deferral {
    fn drop(&mut self) {
        self.domains
            .iter()
            .for_each(|it| _ = notice(*it).fetch_sub(1, SeqCst));
    }
}

impl Visit {
    pub fn has_suspended_call(&self) -> bool {
        !self.suspended.is_empty()
    }
}

impl Stopped for Thread {
    fn briefing(&self) -> &Briefing {
        &self.cell.briefing
    }

    /// The child of a vfork has none: it only borrows its parent's memory.
    fn lives(&self) -> &[Life] {
        if self.task.is_vforked {
            &[]
        } else {
            &self.cell.domains
        }
    }

    fn reach(&self, domain: usize) -> Reach {
        let is_callers: fn(u64, u64) -> bool =
            |start, size| start.saturating_add(size) <= PROGRAM.end;
        Reach {
            thread: self.task.id.0,
            domain,
            is_callers: self.cell.briefing.libraries[domain]
                .sees_caller
                .then_some(is_callers),
        }
    }

    fn place(&self) -> (u64, u64) {
        (self.task.frame.rip, self.task.frame.fs_base)
    }

    fn is_librarys(&self) -> bool {
        self.task.is_librarys
    }

    fn go_on(&mut self, outside: Outside) -> Result<()> {
        self.task.frame = Frame {
            rip: outside.rip,
            rsp: outside.rsp,
            fs_base: outside.fs_base,
            gs_base: self.task.frame.gs_base,
            ..Frame::default()
        };
        *self.task.frame.register(libc::REG_R11) = outside.r11;
        self.visit.sleep = None;
        vital(
            self.vcpu.set_extended(&Extended::cleared()),
            "clear its registers",
        )
    }

    fn jump(&mut self, rip: u64, r9: u64) {
        (self.task.frame.rip, self.task.frame.flags, self.visit.sleep) = (rip, 0, None);
        *self.task.frame.register(libc::REG_R9) = r9;
    }

    fn end_thread(&mut self) {
        self.leave_threads();
    }

    fn clear_out(&mut self, domain: usize) -> Result<()> {
        // A kick may find a thread in the gate, which then goes on, in or out.
        let deadline = Instant::now() + PATIENCE_TO_END;
        while !self.hang_up_if_empty(domain)? && Instant::now() < deadline {
            (lock(&self.cell.threads).iter()).for_each(|thread| thread.send(KICK));
            if self.visit.has_suspended_call() {
                break;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }
}

impl Thread {
    /// Takes the thread out of its call. It handles its signal outside, and then asks to go back.
    fn suspend(&mut self, domain: usize) -> Result<()> {
        let inside = Suspended {
            frame: self.task.frame,
            extended: self.vcpu.extended()?,
            sleep: self.visit.sleep,
        };
        self.leave_for_signal(domain)?;
        self.visit.suspended.push(inside);
        Ok(())
    }

    pub fn go_back(&mut self) -> Result<()> {
        let inside = (self.visit.suspended.pop())
            .ok_or_else(|| io::Error::other("it has no call to go back to"))?;
        (self.task.frame, self.visit.sleep) = (inside.frame, inside.sleep);
        self.vcpu.set_extended(&inside.extended)
    }

    fn defer(&mut self, signal: i32) -> Result<Instant> {
        if let Some(deferral) = &self.visit.deferral {
            return Ok(deferral.until);
        }
        let patience = patience(lock(&self.task.actions).is_fatal(signal));
        let (until, alarm) = (
            Instant::now() + patience,
            Alarm::new(&self.control, patience)?,
        );
        let domains = self.open_domains();
        domains
            .iter()
            .for_each(|it| _ = notice(*it).fetch_add(1, SeqCst));
        self.visit.deferral = Some(Deferral {
            domains,
            until,
            _alarm: alarm,
        });
        Ok(until)
    }

    /// Runs before each VM entry. Evicts the thread from a crashed domain, or takes it out for a signal that is due.
    pub fn attend_to_domain(&mut self) -> Result<()> {
        if let Some(domain) = self.domain() {
            if self.must_be_evicted(domain) {
                self.evict(domain)?;
                self.hang_up_if_empty(domain)?;
            } else if let Some(signal) = self.control.caught_signal()
                && self.defer(signal)? <= Instant::now()
                && !self.is_in_gate(domain)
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
