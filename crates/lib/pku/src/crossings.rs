//! Takes threads out of a domain when its gate cannot, and keeps them out.

use std::io::{self, Result};
use std::time::Instant;

use louver_crossing::keys::{self, PROGRAM_RIGHTS, outcome};
use louver_monitor::slots::Seen;
use louver_monitor::{PATIENCE_TO_END, gate};
use louver_sys::trace::stop::NO_SYSCALL;
use louver_sys::trace::tracee::{Registers, Tracee};

use crate::GADGET;
use crate::space::{Domain, Setup, Space, Turn, Verdict, Whose};

/// The kernel's own numbers for a system call that a signal has interrupted.
const RESTARTS: std::ops::RangeInclusive<i64> = -514..=-512;
const RESTART_BLOCK: i64 = -516;

impl Space {
    /// For the child of a fork.
    pub fn copy_for(&mut self, child: Tracee, setup: &Setup) -> Result<Self> {
        let mut copy = Self {
            is_guarded: self.is_guarded,
            was_dumpable: self.was_dumpable,
            code: self.code.clone(),
            ..Self::default()
        };
        for (index, domain) in self.domains.iter_mut().enumerate() {
            let Some(domain) = domain else { continue };
            let broker = domain.broker.as_mut().and_then(|broker| broker.fork().ok());
            let reach = setup.reach(child, index);
            reach.after_fork(
                domain.slots_used,
                broker.is_some(),
                setup.briefing.counts_calls,
            )?;
            let free = domain.free.clone();
            copy.domains[index] = Some(Domain {
                broker,
                parting: None,
                free,
                ..*domain
            });
        }
        Ok(copy)
    }
}

impl Turn<'_> {
    fn is_in_gate(&self, domain: usize) -> bool {
        self.reach(domain).is_in_gate(self.stop.registers.rip)
    }

    fn own_slot(&mut self, domain: usize) -> Result<Seen> {
        let Registers { rip, fs_base, .. } = self.stop.registers;
        (self.reach(domain)).slot_of(self.domain(domain).slots_used, rip, fs_base)
    }

    /// It goes on in the gate, as its caller, with no register of the domain's.
    fn take_out(&mut self, domain: usize, slot: &Seen, entry: u64, outcome: u64) -> Result<()> {
        let Registers {
            cs, ss, gs_base, ..
        } = self.stop.registers;
        let [rsp, fs_base] = slot.caller();
        self.stop.registers = Registers {
            rip: keys::slice(domain) + keys::GATE + entry,
            rsp,
            fs_base,
            r11: outcome,
            orig_rax: NO_SYSCALL,
            cs,
            ss,
            gs_base,
            ..louver_sys::trace::tracee::no_registers()
        };
        (self.stop.tracee).set_extended(self.stop.tracee.extended()?.cleared(PROGRAM_RIGHTS))?;
        self.end_deferral()
    }

    /// A slot's thread has exited, and the thread that was lent to it goes back.
    pub fn retire(&mut self, domain: usize) -> Result<Verdict> {
        let slot = self.own_slot(domain)?;
        self.take_out(domain, &slot, gate::RETURN, outcome::BUSY)?;
        slot.retire().map(|()| Verdict::Go)
    }

    pub fn evict(&mut self, domain: usize) -> Result<Verdict> {
        if self.thread.is_librarys {
            self.stop.answer(libc::SYS_exit as u64);
            self.stop.registers.rip = GADGET;
        } else {
            let slot = self.own_slot(domain)?;
            self.take_out(domain, &slot, gate::RETURN, outcome::CRASHED)?;
            slot.lose()?;
        }
        Ok(Verdict::Go)
    }

    /// Hangs up on the broker of each crashed domain that is empty. Returns whether to look again, since a
    /// thread that was in the gate at the crash has gone on, in or out.
    pub fn sweep(&mut self) -> Result<bool> {
        let Some(until) = self.space.sweeps_until else {
            return Ok(false);
        };
        for index in self.space.open_domains() {
            let (reach, domain) = (self.reach(index), self.domain(index));
            if domain.parting.is_some() && !reach.has_call(domain.slots_used)? {
                domain.parting = None;
            }
        }
        let is_left = (self.space.domains.iter().flatten()).any(|it| it.parting.is_some());
        self.space.sweeps_until = is_left.then_some(until);
        Ok(is_left && Instant::now() < until)
    }

    /// No call enters it again. The other threads in it are evicted at their next stops.
    pub fn crash(&mut self, domain: usize) -> Result<Verdict> {
        self.reach(domain).set_bar(outcome::CRASHED)?;
        if let Some(broker) = self.domain(domain).broker.take() {
            self.domain(domain).parting = Some(broker);
            self.space.sweeps_until = Some(Instant::now() + PATIENCE_TO_END);
            self.halt_others()?;
        }
        self.evict(domain)
    }

    pub fn must_be_evicted(&self, domain: usize) -> bool {
        let is_exiting =
            self.thread.is_librarys && self.stop.registers.rip.wrapping_sub(GADGET) <= 2;
        self.space.has_crashed(domain) && !self.is_in_gate(domain) && !is_exiting
    }

    /// Its signals have waited long enough. It takes them outside, and then asks to go back.
    fn suspend(&mut self, domain: usize) -> Result<()> {
        let (slot, mut inside) = (self.own_slot(domain)?, self.stop.registers);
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
        self.take_out(domain, &slot, gate::GO_BACK, 0)?;
        self.stop.registers.rsp = self.stop.registers.rsp.wrapping_sub(gate::STACK_GAP);
        Ok(())
    }

    pub fn go_back(&mut self) -> Result<Verdict> {
        let (domain, registers, extended) = (self.thread.suspended.pop())
            .ok_or_else(|| io::Error::other("it has no call to go back to"))?;
        self.stop.registers = registers;
        self.stop.tracee.set_extended(extended)?;
        if self.space.has_crashed(domain) {
            self.evict(domain)
        } else {
            Ok(Verdict::Go)
        }
    }

    pub fn on_pause(&mut self, whose: Whose) -> Result<Verdict> {
        self.stop.hide_interruption();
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

    fn set_bars(&self, bar: u64) -> Result<()> {
        let mut alive = self
            .space
            .open_domains()
            .into_iter()
            .filter(|domain| !self.space.has_crashed(*domain));
        alive.try_for_each(|domain| self.reach(domain).set_bar(bar))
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
        self.set_bars(outcome::DECLINED)?;
        let open = || {
            self.space
                .domains
                .iter()
                .enumerate()
                .filter_map(|(index, it)| Some((index, it.as_ref()?)))
        };
        for (index, domain) in open().filter(|(_, domain)| must_wait && domain.broker.is_some()) {
            if self.reach(index).has_call(domain.slots_used)? {
                return Ok(false);
            }
        }
        for (index, domain) in open().filter(|_| self.setup.briefing.counts_calls) {
            let name = &self.setup.briefing.libraries[index].name;
            self.reach(index).report_calls(domain.slots_used, name)?;
        }
        Ok(true)
    }

    /// An exec has failed, or a signal was not fatal after all.
    pub fn live_on(&mut self) -> Result<Verdict> {
        if !self.thread.is_vforked {
            self.space.ends_by = None;
            self.set_bars(0)?;
        }
        Ok(Verdict::Go)
    }
}
