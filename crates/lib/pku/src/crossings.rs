//! Takes threads out of a *domain*, a protected library's memory, when they cannot leave by its *gate*, the code that
//! switches rights: after a crash, or for a signal that can wait no longer. Also keeps them out while the process ends,
//! and copies the domains' records at a fork. `louver_monitor::life` has the rules, and this is their ptrace side.

use std::io::{self, Result};
use std::time::Instant;

use louver_crossing::keys::PROGRAM_RIGHTS;
use louver_monitor::broker::Broker;
use louver_monitor::life::{Life, Outside, Stopped};
use louver_monitor::memory::Reach;
use louver_monitor::{Briefing, PATIENCE_TO_END};
use louver_sys::trace::events::Event;
use louver_sys::trace::stop::NO_SYSCALL;
use louver_sys::trace::tracee::{Registers, Tracee};

use crate::GADGET;
use crate::space::{Setup, Space, Turn, Verdict, Whose};

/// The kernel's own numbers for a system call that a signal has interrupted.
const RESTARTS: std::ops::RangeInclusive<i64> = -514..=-512;
const RESTART_BLOCK: i64 = -516;

impl Space {
    /// For the child of a fork.
    pub fn copy_for(&self, child: Tracee, setup: &Setup) -> Result<Self> {
        let copy = Self {
            is_guarded: self.is_guarded,
            was_dumpable: self.was_dumpable,
            code: self.code.clone(),
            free: self.free.clone(),
            ..Self::default()
        };
        for (domain, life) in self
            .domains
            .iter()
            .enumerate()
            .filter(|(_, it)| it.is_open())
        {
            let broker = (!life.has_crashed())
                .then(|| life.with_broker(Broker::fork).ok())
                .flatten();
            copy.domains[domain].inherit(
                life,
                broker,
                setup.reach(child, domain),
                &setup.briefing,
            )?;
        }
        Ok(copy)
    }
}

impl Stopped for Turn<'_> {
    fn briefing(&self) -> &Briefing {
        &self.setup.briefing
    }

    fn lives(&self) -> &[Life] {
        &self.space.domains
    }

    fn reach(&self, domain: usize) -> Reach {
        self.setup.reach(self.stop.tracee, domain)
    }

    fn place(&self) -> (u64, u64) {
        (self.stop.registers.rip, self.stop.registers.fs_base)
    }

    fn is_librarys(&self) -> bool {
        self.thread.is_librarys
    }

    fn go_on(
        &mut self,
        Outside {
            rip,
            rsp,
            fs_base,
            r11,
        }: Outside,
    ) -> Result<()> {
        let Registers {
            cs, ss, gs_base, ..
        } = self.stop.registers;
        self.stop.registers = Registers {
            rip,
            rsp,
            fs_base,
            r11,
            orig_rax: NO_SYSCALL,
            cs,
            ss,
            gs_base,
            ..louver_sys::trace::tracee::no_registers()
        };
        (self.stop.tracee).set_extended(self.stop.tracee.extended()?.cleared(PROGRAM_RIGHTS))?;
        self.end_deferral()
    }

    fn jump(&mut self, rip: u64, r9: u64) {
        let registers = &mut self.stop.registers;
        (
            registers.rip,
            registers.r9,
            registers.orig_rax,
            registers.eflags,
        ) = (rip, r9, NO_SYSCALL, 0);
    }

    fn end_thread(&mut self) {
        self.stop.answer(libc::SYS_exit as u64);
        self.stop.registers.rip = GADGET;
    }

    /// They are evicted at their next stops.
    fn clear_out(&mut self, _: usize) -> Result<()> {
        self.space.sweeps_until = Some(Instant::now() + PATIENCE_TO_END);
        self.halt_others()
    }
}

impl Turn<'_> {
    /// Hangs up on the broker of each crashed domain that is empty. Returns whether to look again, since a
    /// thread that was in the gate at the crash has gone on, in or out.
    pub fn sweep(&mut self) -> Result<bool> {
        let Some(until) = self.space.sweeps_until else {
            return Ok(false);
        };
        let mut is_left = false;
        for domain in self.open_domains() {
            is_left |=
                self.space.domains[domain].has_crashed() && !self.hang_up_if_empty(domain)?;
        }
        self.space.sweeps_until = is_left.then_some(until);
        Ok(is_left && Instant::now() < until)
    }

    /// Whether `end_thread` has already sent this thread to its exit.
    pub fn is_exiting(&self) -> bool {
        self.thread.is_librarys && self.stop.registers.rip.wrapping_sub(GADGET) <= 2
    }

    /// Takes a thread out of its call, since its signals have waited long enough. It handles them, and asks to go back.
    fn suspend(&mut self, domain: usize) -> Result<()> {
        let mut inside = self.stop.registers;
        let result = inside.rax.cast_signed();
        if inside.orig_rax != NO_SYSCALL && (RESTARTS.contains(&result) || result == RESTART_BLOCK)
        {
            // The kernel forgets what is left of a sleep when a handler returns.
            (inside.rip, inside.rax) = match result {
                RESTART_BLOCK => (inside.rip, -libc::EINTR as u64),
                _ => (inside.rip - 2, inside.orig_rax),
            };
        }
        inside.orig_rax = NO_SYSCALL;
        self.thread
            .suspended
            .push((domain, inside, self.stop.tracee.extended()?));
        self.leave_for_signal(domain)
    }

    pub fn go_back(&mut self) -> Result<Verdict> {
        let (domain, registers, extended) = (self.thread.suspended.pop())
            .ok_or_else(|| io::Error::other("it has no call to go back to"))?;
        // It is about to have the domain's rights, and must not get the registers of a call of the program's.
        self.thread.resumer = Default::default();
        self.stop.registers = registers;
        self.stop.tracee.set_extended(extended)?;
        if self.space.domains[domain].has_crashed() {
            self.evict(domain)?;
        }
        Ok(Verdict::Go)
    }

    pub fn on_pause(&mut self, event: Event, whose: Whose) -> Result<Verdict> {
        self.carry_on(event, whose)?;
        if std::mem::take(&mut self.thread.expects_to_die) {
            self.live_on()?;
        }
        if self
            .thread
            .deferral
            .as_ref()
            .is_some_and(|it| it.until <= Instant::now())
        {
            match whose {
                Whose::Domain(domain) if self.is_in_gate(domain) => {}
                Whose::Domain(domain) => self.suspend(domain)?,
                Whose::Program => self.end_deferral()?,
            }
        }
        Ok(Verdict::Go)
    }

    /// Before something that ends all threads: whether no call would be cut short, or it is too late.
    pub fn may_end(&mut self) -> Result<bool> {
        if self.thread.is_vforked {
            return Ok(true);
        }
        let deadline = *self
            .space
            .ends_by
            .get_or_insert_with(|| Instant::now() + PATIENCE_TO_END);
        let must_wait = self.space.threads.len() > 1
            && self.thread.suspended.is_empty()
            && Instant::now() < deadline;
        self.admit_calls(false)?;
        if must_wait && self.has_calls()? {
            return Ok(false);
        }
        self.report_calls().map(|()| true)
    }

    /// An exec has failed, or a signal was not fatal after all.
    pub fn live_on(&mut self) -> Result<Verdict> {
        if !self.thread.is_vforked {
            self.space.ends_by = None;
            self.admit_calls(true)?;
        }
        Ok(Verdict::Go)
    }
}
