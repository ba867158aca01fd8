//! The life cycle of a *domain*, the part of a process that holds one protected library. It is the same under `pku`
//! and in a cell, whose monitors differ only in how they stop a thread, change its registers, and wait.
//!
//! A domain is closed until the program's runtime asks for it. Its library then makes a *slot*, a stack and TLS, for
//! each thread that calls, and those threads go in and out by the gate with no help. The monitor steps in when a slot
//! exits, when a signal cannot wait for a call, when the library crashes, and when the process forks or ends.

use std::io::Result;
use std::mem::offset_of;
use std::net::Shutdown;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use libc::*;
use louver_crossing::keys::{self, Books, outcome, probe, request};
use louver_sys::errno;
use louver_sys::memory::Memory;

use crate::broker::Broker;
use crate::files;
use crate::kernel::ARCH_SET_FS;
use crate::memory::Reach;
use crate::slots::Seen;
use crate::{Briefing, PATIENCE_TO_END, gate};

/// What a monitor knows of one domain of one process. A cell's threads share it.
#[derive(Default)]
pub struct Life {
    broker: Mutex<Option<Broker>>,
    /// 0 until the domain is open.
    slots_used: AtomicUsize,
    crashed: AtomicBool,
    /// How many threads the library has started for itself, where they could outlast a crash.
    pub own_threads: AtomicUsize,
}

/// The registers with which a thread goes on in the gate, outside its domain. All others must be cleared.
pub struct Outside {
    pub rip: u64,
    pub rsp: u64,
    pub fs_base: u64,
    pub r11: u64,
}

/// What the back end must still do about a system call of a domain's.
pub enum Served {
    Answer(Result<u64>),
    /// Make the call again in a moment, since it would have waited.
    Later,
    /// Carry the call out for real. It sets the first TLS, or starts or ends a thread of the library's own.
    Passed,
    Crashed,
    /// Nothing: the thread has been taken out.
    Left,
}

/// For how long a signal waits for its thread's call to return.
pub fn patience(is_fatal: bool) -> Duration {
    if is_fatal {
        PATIENCE_TO_END
    } else {
        Duration::from_secs(1)
    }
}

impl Life {
    /// The line to the process that makes the domain's file calls.
    pub fn broker(&self) -> MutexGuard<'_, Option<Broker>> {
        louver_sys::lock(&self.broker)
    }

    pub fn with_broker<T>(&self, work: impl FnOnce(&mut Broker) -> Result<T>) -> Result<T> {
        work(self.broker().as_mut().ok_or(errno(EIO))?)
    }

    fn slots_used(&self) -> usize {
        self.slots_used.load(SeqCst)
    }

    pub fn mark_open(&self) {
        self.slots_used.store(1, SeqCst);
    }

    pub fn is_open(&self) -> bool {
        self.slots_used() > 0
    }

    pub fn has_crashed(&self) -> bool {
        self.crashed.load(SeqCst)
    }

    /// Makes this the child's copy of the open domain `parent`, which may be the same record. Without a `broker` of
    /// its own, the child finds the library crashed, so give none if `parent` has.
    pub fn inherit(
        &self,
        parent: &Self,
        broker: Option<Broker>,
        child: Reach,
        briefing: &Briefing,
    ) -> Result<()> {
        let is_alive = broker.is_some();
        *self.broker() = broker;
        self.slots_used.store(parent.slots_used(), SeqCst);
        self.crashed.store(!is_alive, SeqCst);
        self.own_threads.store(0, SeqCst);
        child.after_fork(self.slots_used(), is_alive, briefing.counts_calls)
    }
}

/// A thread of the program that its monitor has stopped. A back end writes the first nine methods.
pub trait Stopped {
    fn briefing(&self) -> &Briefing;
    fn lives(&self) -> &[Life];
    fn reach(&self, domain: usize) -> Reach;
    /// Its RIP and its FS base.
    fn place(&self) -> (u64, u64);
    /// Whether a library has started it, so that it has no caller to go back to.
    fn is_librarys(&self) -> bool;
    fn go_on(&mut self, outside: Outside) -> Result<()>;
    /// Has the thread go on at another address with the rights that it has, and with that word in R9.
    fn jump(&mut self, rip: u64, r9: u64);
    /// Ends a thread that a library has started.
    fn end_thread(&mut self);
    /// Stops the other threads of a domain that has just crashed, to evict them, until `hang_up_if_empty` is true.
    fn clear_out(&mut self, domain: usize) -> Result<()>;

    fn open_domains(&self) -> Vec<usize> {
        Vec::from_iter((0..self.lives().len()).filter(|domain| self.lives()[*domain].is_open()))
    }

    /// The first step in opening a domain. The back end then maps it, and the loader starts when the program first
    /// resumes slot 0.
    fn connect(&self, domain: usize) -> Result<Broker> {
        let library = self.briefing().libraries.get(domain).ok_or(errno(EINVAL))?;
        if self.lives()[domain].is_open() {
            return Err(errno(EEXIST));
        }
        Broker::connect(&library.address)
    }

    /// The last step in opening a domain, but for placing its gate.
    fn acquaint(&self, domain: usize) -> Result<()> {
        let mut others = self.open_domains().into_iter().filter(|it| *it != domain);
        others.try_for_each(|other| self.reach(domain).acquaint(self.reach(other)))
    }

    /// In the gate a slot may be half taken, so a thread there is always left to go on, in or out.
    fn is_in_gate(&self, domain: usize) -> bool {
        self.reach(domain).is_in_gate(self.place().0)
    }

    /// Has the thread go on at that `entry` of the gate, as its caller. Returns the slot that it was lent to. A guest
    /// whose call is over goes home instead.
    fn take_out(&mut self, domain: usize, entry: u64, outcome: u64) -> Result<Seen> {
        let (rip, tls) = self.place();
        let slot = self
            .reach(domain)
            .slot_of(self.lives()[domain].slots_used(), rip, tls)?;
        if entry == gate::RETURN && slot.guest() != 0 {
            self.jump(
                keys::slice(domain) + keys::GATE + gate::SEND_HOME,
                slot.guest(),
            );
            return Ok(slot);
        }
        let [rsp, fs_base] = slot.caller();

        let gap = if entry == gate::GO_BACK {
            gate::STACK_GAP
        } else {
            0
        };
        let rip = keys::slice(domain) + keys::GATE + entry;
        self.go_on(Outside {
            rip,
            rsp: rsp.wrapping_sub(gap),
            fs_base,
            r11: outcome,
        })
        .map(|()| slot)
    }

    /// Takes the thread out to handle a signal, after which the gate asks to go back. Save its registers first.
    fn leave_for_signal(&mut self, domain: usize) -> Result<()> {
        self.take_out(domain, gate::GO_BACK, 0).map(drop)
    }

    /// Whether a fault has come from the domain's probe of its own memory, which then fails.
    fn survives_fault(&mut self, domain: usize) -> Result<bool> {
        let reach = self.reach(domain);
        let [start] = reach.words(reach.at(keys::BOOKS + offset_of!(Books, probe) as u64))?;
        let is_probe = start != 0 && self.place().0.wrapping_sub(start) < probe::SIZE;
        if is_probe {
            self.jump(start + probe::FAILURE, 0);
        }
        Ok(is_probe)
    }

    /// Lets no call enter the domain again. Returns whether that is news.
    fn mark_crashed(&self, domain: usize) -> Result<bool> {
        let is_new = !self.lives()[domain].crashed.swap(true, SeqCst);
        self.reach(domain)
            .set_bar(outcome::CRASHED)
            .map(|()| is_new)
    }

    /// For a thread whose library has crashed on it.
    fn crash(&mut self, domain: usize) -> Result<()> {
        let is_new = self.mark_crashed(domain)?;
        self.evict(domain)?;
        if is_new {
            self.clear_out(domain)?;
        }
        self.hang_up_if_empty(domain).map(drop)
    }

    /// Ends each library that is calling this crashed one back. It would keep its locks, and wait for ever.
    fn crash_hosts(&mut self, domain: usize) -> Result<()> {
        for host in self.open_domains() {
            let used = self.lives()[host].slots_used();
            if self.reach(host).awaits(used, domain)? && self.mark_crashed(host)? {
                self.clear_out(host)?;
                self.crash_hosts(host)?;
            }
        }
        Ok(())
    }

    fn must_be_evicted(&self, domain: usize) -> bool {
        self.lives()[domain].has_crashed() && !self.is_in_gate(domain)
    }

    /// Takes the thread out of a domain that has crashed. Its call fails.
    fn evict(&mut self, domain: usize) -> Result<()> {
        if self.is_librarys() {
            self.end_thread();
            return self.crash_hosts(domain);
        }
        self.take_out(domain, gate::RETURN, outcome::CRASHED)?
            .lose()?;
        self.crash_hosts(domain)
    }

    /// Hanging up on a crashed domain's broker releases its locks on files, so nothing may still be running in it.
    fn hang_up_if_empty(&self, domain: usize) -> Result<bool> {
        let life = &self.lives()[domain];
        let is_empty = life.own_threads.load(SeqCst) == 0
            && !self.reach(domain).has_thread(life.slots_used())?;
        if is_empty && let Some(broker) = life.broker().as_ref() {
            let _ = broker.0.shutdown(Shutdown::Both);
        }
        Ok(is_empty)
    }

    /// Whether new calls may start. They may not before an exit or an exec, which would cut them short.
    fn admit_calls(&self, is_admitting: bool) -> Result<()> {
        for domain in self.open_domains() {
            let (life, reach) = (&self.lives()[domain], self.reach(domain));
            if !life.has_crashed() {
                reach.set_bar(if is_admitting { 0 } else { outcome::DECLINED })?;
            }
            // Another thread may have crashed it meanwhile, and that has the last word.
            if life.has_crashed() {
                reach.set_bar(outcome::CRASHED)?;
            }
        }
        Ok(())
    }

    /// Whether the end of the process would cut a call short.
    fn has_calls(&self) -> Result<bool> {
        for domain in self.open_domains() {
            let life = &self.lives()[domain];
            if !life.has_crashed() && self.reach(domain).has_call(life.slots_used())? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Says how many calls each library has served, if the launcher was asked to.
    fn report_calls(&self) -> Result<()> {
        for domain in self
            .open_domains()
            .into_iter()
            .filter(|_| self.briefing().counts_calls)
        {
            let calls = self.reach(domain).take_calls()?;
            if calls > 0 {
                let name = &self.briefing().libraries[domain].name;
                louver_crossing::say(format_args!("{name}: served {calls} calls"));
            }
        }
        Ok(())
    }

    /// Serves a system call that the thread has made in a domain. The back end has dealt with those on memory.
    #[allow(non_upper_case_globals)]
    fn serve_domain(&mut self, domain: usize, number: i64, arguments: [u64; 6]) -> Result<Served> {
        let (life, reach, (rip, tls)) = (&self.lives()[domain], self.reach(domain), self.place());
        Ok(Served::Answer(match number {
            _ if number == request::HAS_STARTED as i64 => life.with_broker(Broker::end_start),
            SYS_arch_prctl if arguments[0] == ARCH_SET_FS && life.slots_used() == 1 => {
                return reach.set_first_tls(arguments[1]).map(|()| Served::Passed);
            }
            SYS_arch_prctl => Err(errno(EINVAL)),
            SYS_clone => {
                let Some(slot) = reach.expected_slot(tls)? else {
                    return Ok(Served::Passed);
                };
                life.slots_used.fetch_max(slot + 1, SeqCst);
                reach.give_birth(slot, rip, arguments)
            }
            SYS_exit if self.is_librarys() => return Ok(Served::Passed),
            // A slot has ended, and the thread that was lent to it goes back.
            SYS_exit => {
                let slot = self.take_out(domain, gate::RETURN, outcome::BUSY)?;
                return slot.retire().map(|()| Served::Left);
            }
            SYS_exit_group | SYS_tgkill => return Ok(Served::Crashed),
            _ => match reach.humour(number, arguments) {
                Some(outcome) => outcome,
                None => {
                    let mut broker = life.broker();
                    return Ok(files::serve(
                        reach,
                        broker.as_mut().filter(|_| !life.has_crashed()),
                        number,
                        arguments,
                    ));
                }
            },
        }))
    }
}
