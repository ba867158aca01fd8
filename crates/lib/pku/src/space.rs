//! What pku's monitor knows of each traced `Thread`, and of each address `Space` that threads share. A `Turn` joins the
//! two while the monitor deals with one stop, and most of this crate is its methods. A *domain* is one protected
//! library's part of a space, and a thread is in it whenever its PKRU is that domain's.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::io::Result;
use std::rc::Rc;
use std::time::Instant;

use louver_crossing::keys::{self, KEYED_DOMAINS, REGION};
use louver_monitor::Briefing;
use louver_monitor::life::Life;
use louver_monitor::memory::{MARGIN, Reach, heap};
use louver_monitor::ranges::Ranges;
use louver_sys::trace::resumer::Resumer;
use louver_sys::trace::stop::Stop;
use louver_sys::trace::tracee::{Extended, Registers, Tracee};

use crate::patches::Patch;

pub struct Setup {
    pub briefing: Briefing,
    /// Each domain's PKRU.
    pub rights: Vec<u32>,
}

#[derive(Clone, Default)]
pub struct Code {
    /// What was asked to be writable and executable. Each page is one of those at a time.
    pub changing: Ranges,
    /// Pages with a stray sequence, which are executable only as rewritten, or for a step at a time.
    pub vetted: BTreeSet<u64>,
    /// Those of them that have been run, and how many pages of detours those have needed.
    pub patches: BTreeMap<u64, Rc<Patch>>,
    pub detours: usize,
    /// The code of whose readers among system calls the monitor hears.
    pub watched: Ranges,
    pub is_known_to_be_slow: bool,
}

#[derive(Default)]
pub struct Space {
    /// Whether the image was prepared for domains. If not, it has no keys, so its memory is its own affair.
    pub is_guarded: bool,
    /// Whether this image or an earlier one was dumpable. An inode of /proc's from then would still lead to its memory.
    pub was_dumpable: bool,
    /// Set while a turn needs the other threads halted. If that is cut short, none of them may go on.
    pub is_unsafe: bool,
    pub threads: HashSet<Tracee>,
    /// Those that will stop before they run any more of the program.
    pub still: HashSet<Tracee>,
    pub deferring: HashSet<Tracee>,
    /// Those that have been halted, and have not had their turns since.
    pub halted: HashSet<Tracee>,
    pub code: Code,
    pub domains: [Life; KEYED_DOMAINS],
    /// What is unused of each domain's heap.
    pub free: [Ranges; KEYED_DOMAINS],
    /// After a crash, its threads are looked at until then, or until that domain is empty.
    pub sweeps_until: Option<Instant>,
    /// When the process may end, whatever is still in a domain.
    pub ends_by: Option<Instant>,
}

pub struct Deferral {
    pub mask: u64,
    pub until: Instant,
}

#[derive(Default)]
pub struct Thread {
    /// A library has started it, so it never leaves that domain.
    pub is_librarys: bool,
    /// It only borrows its parent's memory, until it execs or exits.
    pub is_vforked: bool,
    /// It has barred the domains, for a signal that seemed fatal.
    pub expects_to_die: bool,
    pub clone_flags: u64,
    /// The rewritten pages that its system call may fail on.
    pub suspects: Vec<u64>,
    pub deferral: Option<Deferral>,
    pub resumer: Resumer,
    /// Where it was in a domain, when signals could wait no longer.
    pub suspended: Vec<(usize, Registers, Extended)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Whose {
    Program,
    Domain(usize),
}

/// One thread's stop, while the monitor deals with it.
pub struct Turn<'a> {
    pub stop: Stop<'a>,
    pub thread: &'a mut Thread,
    pub space: &'a mut Space,
    pub setup: &'a Setup,
}

/// How a turn ends.
pub enum Verdict {
    Go,
    Deliver(i32),
    /// It is heard of again when its system call returns, or when it is halted in that.
    Follow,
    /// The same for an exec or an exit, in which it cannot be halted.
    FollowToEnd,
    /// It stays as it is, and gets the same turn a moment later.
    Wait,
    /// It waits a moment, and then makes its system call anew.
    Retry,
}

pub fn is_near_region(start: u64, length: u64) -> bool {
    start
        .checked_add(length)
        .is_none_or(|end| start < REGION.end + MARGIN && end > REGION.start - MARGIN)
}

pub fn domain_at(address: u64) -> Option<usize> {
    (0..KEYED_DOMAINS).find(|domain| heap(*domain).contains(&address))
}

pub fn key_at(address: u64) -> u32 {
    domain_at(address).map_or(0, keys::own_key)
}

impl Setup {
    pub fn reach(&self, tracee: Tracee, domain: usize) -> Reach {
        let is_callers: fn(u64, u64) -> bool = |start, size| !is_near_region(start, size);
        Reach {
            thread: tracee.0,
            domain,
            is_callers: (self.rights[domain] == keys::domain_rights(domain, true))
                .then_some(is_callers),
        }
    }
}

impl Turn<'_> {
    /// Whether the thread runs as the program or in a domain. Only PKRU tells, since any thread can jump to any code.
    pub fn whose(&self) -> Result<Whose> {
        const PRIVATE_KEYS: u32 = keys::PROGRAM_RIGHTS;
        if !self.space.is_guarded {
            return Ok(Whose::Program);
        }
        let rights = self.stop.tracee.extended()?.rights();
        match self.setup.rights.iter().position(|each| *each == rights) {
            Some(domain) if self.space.domains[domain].is_open() => Ok(Whose::Domain(domain)),
            _ if rights & PRIVATE_KEYS == PRIVATE_KEYS => Ok(Whose::Program),
            _ => Err(std::io::Error::other(
                "it has tried to change its own rights",
            )),
        }
    }

    pub fn set_rights(&self, rights: u32) -> Result<()> {
        (self.stop.tracee).set_extended(self.stop.tracee.extended()?.with_rights(rights))
    }

    /// Stops the other threads of this address space, until this turn ends.
    pub fn halt_others(&mut self) -> Result<()> {
        let own = self.stop.tracee;
        self.space.is_unsafe = true;
        let running = self.space.threads.difference(&self.space.still).copied();
        let others = running.filter(|each| *each != own);
        self.space.halted.extend(others.clone());
        self.stop.events.halt(others)
    }

    /// Lets the thread have an errno. Any other error ends its process.
    pub fn answer(&mut self, outcome: Result<u64>) -> Result<Verdict> {
        let value = outcome.or_else(|error| {
            error
                .raw_os_error()
                .map(|it| -i64::from(it) as u64)
                .ok_or(error)
        })?;
        self.stop.answer(value);
        Ok(Verdict::Go)
    }
}
