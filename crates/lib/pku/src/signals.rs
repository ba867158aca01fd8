//! Sees to it that no signal handler runs, and no frame is written, with a protected library's rights or in its memory.
//! A signal for a thread that is in a library is *deferred*: blocked until the thread leaves, or until `crossings`
//! takes it out. A signal's frame holds PKRU and the program can forge one, so PKRU is set anew after each `sigreturn`.

use std::io::{self, Result};
use std::time::Instant;

use louver_crossing::keys::{self, MONITOR_KEY, PROGRAM_RIGHTS};
use louver_sys::memory::Memory;
use louver_sys::trace::events::Event;
use louver_sys::trace::resumer::is_ignored;
use louver_sys::trace::stop::{FAULTS, all_but_faults, bit, is_fatal_by_default};
use louver_sys::{PAGE, errno};

use crate::GADGET;
use crate::faults::Fault;
use crate::space::{Deferral, Turn, Verdict, Whose, is_near_region};
use louver_monitor::life::{Stopped, patience};
use louver_monitor::vital;

/// A page for results that the program must not forge. It has the monitor's key.
pub const SCRATCH: u64 = GADGET + PAGE;

fn is_stack_near_region([start, flags, size]: [u64; 3]) -> bool {
    flags as i32 & libc::SS_DISABLE == 0 && is_near_region(start, size)
}

/// Whether the signal would end the process. A wrong answer costs only time, or a call that is cut short.
fn is_fatal(signal: i32, dispositions: Option<[u64; 2]>) -> bool {
    let [caught, ignored] = dispositions.unwrap_or_default();
    (caught | ignored) & bit(signal) == 0 && is_fatal_by_default(signal)
}

impl Turn<'_> {
    /// The masks of the signals that the process catches, and of those that it ignores.
    fn dispositions(&self) -> Option<[u64; 2]> {
        let status = std::fs::read(format!("/proc/{}/status", self.stop.tracee.0)).ok()?;
        let status = String::from_utf8_lossy(&status);
        let mask = |label: &str| {
            let digits = status.lines().find_map(|line| line.strip_prefix(label))?;
            u64::from_str_radix(digits.trim(), 16).ok()
        };
        Some([mask("SigCgt:")?, mask("SigIgn:")?])
    }

    pub fn post_notices(&self) -> Result<()> {
        let is_wanted = !self.space.deferring.is_empty();
        (self.open_domains().into_iter()).try_for_each(|domain| {
            self.stop.tracee.write_words(
                keys::slice(domain) + keys::NOTICE,
                &[u64::from(is_wanted) << 32],
            )
        })
    }

    /// The kernel queues a signal anew if its thread turns out to block it.
    fn defer(&mut self, signal: i32) -> Result<Verdict> {
        let mask = self.stop.tracee.mask()?;
        self.stop
            .tracee
            .set_mask(mask | all_but_faults() | bit(signal))?;
        if self.thread.deferral.is_none() && !self.thread.is_librarys {
            let until = Instant::now() + patience(is_fatal(signal, self.dispositions()));
            self.thread.deferral = Some(Deferral { mask, until });
            self.space.deferring.insert(self.stop.tracee);
            self.post_notices()?;
        }
        Ok(Verdict::Deliver(signal))
    }

    pub fn end_deferral(&mut self) -> Result<()> {
        if let Some(Deferral { mask, .. }) = self.thread.deferral.take() {
            self.stop.unblock_signals()?;
            self.stop.tracee.set_mask(mask)?;
            self.space.deferring.remove(&self.stop.tracee);
        }
        self.post_notices()
    }

    fn deliver(&mut self, signal: i32) -> Result<Verdict> {
        // The kernel opens every key to write the frame.
        if self.space.is_guarded && is_near_region(self.stop.registers.rsp, 0) {
            return Err(io::Error::other("its stack points into a domain"));
        }
        let dispositions = self.dispositions();
        if dispositions.is_some_and(|[caught, ignored]| is_ignored(signal, caught, ignored)) {
            return self.on_pause(Event::Signal(signal), Whose::Program);
        }
        self.thread.resumer.on_signal(&mut self.stop.registers);
        if !self.open_domains().is_empty() && is_fatal(signal, dispositions) {
            self.thread.expects_to_die = true;
            if !self.may_end()? {
                return Ok(Verdict::Wait);
            }
        }
        if self.thread.expects_to_die {
            self.stop.tracee.interrupt()?;
        }
        Ok(Verdict::Deliver(signal))
    }

    pub fn is_fault(&self, signal: i32) -> Result<bool> {
        Ok(FAULTS.contains(&signal) && self.stop.tracee.signal_info()?.code > 0)
    }

    pub fn on_signal(&mut self, whose: Whose, signal: i32) -> Result<Verdict> {
        let info = self.stop.tracee.signal_info()?;
        let is_fault = self.is_fault(signal)?;
        let fault = match signal {
            libc::SIGSEGV if is_fault => self.mend(&info)?,
            libc::SIGTRAP if info.code == libc::SI_KERNEL => {
                vital(self.on_trap(), "run an instruction that has stray bytes")?
            }
            _ => Fault::Foreign,
        };
        match (fault, whose) {
            (Fault::Mended, _) => Ok(Verdict::Go),
            (Fault::Met(signal), Whose::Program) => {
                self.stop.swallow(signal);
                Ok(Verdict::Go)
            }
            (_, Whose::Program) => self.deliver(signal),
            (_, Whose::Domain(domain)) if is_fault && self.survives_fault(domain)? => {
                Ok(Verdict::Go)
            }
            (_, Whose::Domain(domain)) if is_fault => self.crash(domain).map(|()| Verdict::Go),
            // It can have no handler.
            _ if signal == libc::SIGSTOP => Ok(Verdict::Deliver(signal)),
            _ => self.defer(signal),
        }
    }

    /// sigreturn and sigaltstack. Other threads can change what they read, so their effect is checked.
    pub fn on_signal_call(&mut self, number: i64) -> Result<Verdict> {
        let input = if number == libc::SYS_sigaltstack {
            self.stop.registers.rdi
        } else {
            self.stop.registers.rsp
        };
        let asks_for_region = || {
            number == libc::SYS_sigaltstack
                && self
                    .stop
                    .tracee
                    .words(input)
                    .is_ok_and(is_stack_near_region)
        };
        if is_near_region(input, 0) || asks_for_region() {
            return self.answer(Err(errno(libc::EPERM)));
        }
        vital(self.complete_signal_call(), "check its signal stack").map(|()| Verdict::Go)
    }

    fn complete_signal_call(&mut self) -> Result<()> {
        self.stop.complete()?;
        self.set_rights(keys::with_key(PROGRAM_RIGHTS, MONITOR_KEY))?;
        self.stop.call(libc::SYS_sigaltstack, &[0, SCRATCH])?;
        // Whatever PKRU the frame held is gone with this.
        self.set_rights(PROGRAM_RIGHTS)?;
        if is_stack_near_region(self.stop.tracee.words(SCRATCH)?) {
            return Err(io::Error::other("its signal stack lies in a domain"));
        }
        Ok(())
    }
}
