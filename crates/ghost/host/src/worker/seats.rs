//! The worker's side of dividing the last-level cache. The daemon's side is `crate::cache`.
//!
//! A *party* is those processes of a launch that share a cache class, and a *seat* is the daemon's grant of a class to
//! a party. A thread whose party has no seat is *parked*: it stays stopped while the worker asks for one. When the
//! daemon wants a seat back, the worker pauses the launch and flushes the party's lines, so that the class's next
//! holder learns nothing from them.

use std::collections::HashSet;
use std::io::Result;
use std::rc::Rc;
use std::time::{Duration, Instant};

use louver_protocol::line::lock;
use louver_protocol::wire::FromHost;
use louver_sys::memory::Memory;
use louver_sys::trace::events::{Event, Events};
use louver_sys::trace::stop::{Gadget, Stop};
use louver_sys::trace::tracee::Tracee;

use super::commit::{Area, Space};
use super::launch::Launch;
use crate::PAGE;
use crate::manifest::{Children, Need};
use crate::orders::{Note, Report, Seating};

const ASK_EVERY: Duration = Duration::from_millis(3);
/// `1: clflush (%rdi); add $64, %rdi; cmp %rsi, %rdi; jb 1b; mfence; syscall`
const FLUSH: [u8; 24] = *b"\x0f\xae\x3f\x48\x83\xc7\x40\x48\x39\xf7\x72\xf4\x0f\xae\xf0\x0f\x05\xcc\xcc\xcc\xcc\xcc\xcc\xcc";
/// The same with CLFLUSHOPT, which does not wait for each line.
const FLUSH_AT_ONCE: [u8; 24] = *b"\x66\x0f\xae\x3f\x48\x83\xc7\x40\x48\x39\xf7\x72\xf3\x0f\xae\xf0\x0f\x05\xcc\xcc\xcc\xcc\xcc\xcc";
const HAS_CLFLUSHOPT: u32 = 1 << 23;

#[derive(Default)]
pub struct Seats {
    is_used: bool,
    seated: HashSet<u64>,
    last_party: u64,
    /// Events of threads that may not run yet.
    parked: Vec<(Tracee, Event)>,
    last_asked: Option<Instant>,
}

impl Seats {
    pub fn new(is_used: bool) -> Self {
        Self {
            is_used,
            ..Self::default()
        }
    }

    pub fn has_any(&self) -> bool {
        self.is_used && !self.seated.is_empty()
    }

    pub fn is_waiting(&self) -> bool {
        !self.parked.is_empty()
    }

    pub fn unpark(&mut self, events: &mut Events) {
        self.parked
            .drain(..)
            .for_each(|(tracee, event)| events.keep(tracee, event));
    }

    pub fn forget(&mut self, tracee: Tracee) {
        self.parked.retain(|(it, _)| *it != tracee);
    }
}

/// CLFLUSH takes a linear address, so the ghost runs it: from one of its own pages of code, for a moment.
fn flush(stop: &mut Stop, gadget: u64, areas: &[Area]) -> Result<()> {
    let (tracee, place) = (stop.tracee, gadget / PAGE * PAGE);
    let put = |words: [u64; 3]| {
        (place..)
            .step_by(8)
            .zip(words)
            .try_for_each(|(address, word)| tracee.poke(address, word))
    };
    // This takes the place of any call that it was about to make.
    stop.call(libc::SYS_getpid, &[])?;
    let own = tracee.words(place)?;
    let code = match louver_sys::cpuid(7, 0).ebx & HAS_CLFLUSHOPT {
        0 => FLUSH,
        _ => FLUSH_AT_ONCE,
    };
    put(std::array::from_fn(|index| {
        u64::from_le_bytes(code.as_chunks().0[index])
    }))?;
    stop.gadget = Gadget::Plain(place);
    areas.iter().try_for_each(|area| {
        stop.call(libc::SYS_getpid, &[area.range.start, area.range.end])
            .map(drop)
    })?;
    put(own)
}

impl Launch<'_> {
    /// The party for a new process whose parent is in the party `parents`.
    pub fn next_party(&mut self, parents: u64) -> u64 {
        if self.worker.manifest.children == Children::Share {
            return parents;
        }
        self.seats.last_party += 1;
        self.seats.last_party
    }

    /// Holds an event back if its thread's party has no seat, and returns whether it has done so.
    pub fn park(&mut self, tracee: Tracee, event: Event) -> bool {
        let party = self.threads.get(&tracee).map(|it| it.space.party);
        let must_wait =
            self.seats.is_used && party.is_some_and(|it| !self.seats.seated.contains(&it));
        self.seats
            .parked
            .extend(must_wait.then_some((tracee, event)));
        must_wait
    }

    /// Flushes the cache lines of a paused process, by way of its thread `tracee`.
    pub fn flush(&mut self, events: &mut Events, tracee: Tracee) -> Result<()> {
        if !self.seats.is_used {
            return Ok(());
        }
        let (areas, gadget) = (
            self.worker.jail.resident(tracee)?,
            self.threads[&tracee].space.gadget.get().unwrap_or(0),
        );
        self.borrow(events, tracee, |stop| flush(stop, gadget, &areas))
    }

    /// For a paused launch. A party stays seated if one of its processes cannot lend a thread just now.
    pub fn leave_seats(
        &mut self,
        events: &mut Events,
        lenders: &[Tracee],
        parties: Option<HashSet<u64>>,
    ) -> Result<()> {
        for party in Vec::from_iter(
            self.seats
                .seated
                .iter()
                .copied()
                .filter(|it| parties.as_ref().is_none_or(|all| all.contains(it))),
        ) {
            let space = |tracee: &Tracee| self.threads[tracee].space.clone();
            let lenders = Vec::from_iter(lenders.iter().filter(|it| space(it).party == party));
            let is_lent =
                |wanted: &Rc<Space>| lenders.iter().any(|it| Rc::ptr_eq(&space(it), wanted));
            if self
                .threads
                .values()
                .any(|it| it.space.party == party && !is_lent(&it.space))
            {
                continue;
            }
            for tracee in lenders {
                self.flush(events, *tracee)?;
            }
            self.seats.seated.remove(&party);
            self.daemon.tell(Report::Vacate {
                party,
                will_return: parties.is_some(),
            });
        }
        Ok(())
    }

    fn ask_for_seat(&mut self, events: &mut Events, party: u64) {
        let threads = self
            .threads
            .iter()
            .filter(|(_, it)| it.space.party == party)
            .map(|(tracee, _)| tracee.0)
            .collect();
        let answer = self
            .daemon
            .ask::<Seating>(Report::Seat { party, threads }, &[]);
        match answer.map_or_else(|error| Err(error.to_string()), |(seating, _)| seating) {
            Ok(false) => return,
            Ok(true) => _ = self.seats.seated.insert(party),
            Err(problem) => {
                let news = format!("the cache is no longer divided: {problem}");
                self.seats.is_used = false;
                if self.worker.manifest.cache == Need::Required {
                    self.abort(news);
                } else {
                    self.daemon.note(Note::Failed, &news);
                    self.guest.tell(FromHost::Warning(news));
                }
            }
        }
        self.seats.unpark(events);
    }

    /// Gives up the seats that are unused or wanted back, and asks for those that parked threads need. The launch calls
    /// this between any two events.
    pub fn tend_seats(&mut self, events: &mut Events) -> Result<()> {
        let alive = HashSet::<_>::from_iter(self.threads.values().map(|it| it.space.party));
        for party in self.seats.seated.extract_if(|party| !alive.contains(party)) {
            self.daemon.tell(Report::Vacate {
                party,
                will_return: false,
            });
        }
        // Until then, a new thread may be unknown.
        if !events.is_drained() {
            return Ok(());
        }
        let wanted = std::mem::take(&mut *lock(&self.pressure.parties));
        if !wanted.is_disjoint(&self.seats.seated) {
            let lenders = self.pause(events)?;
            return self.leave_seats(events, &lenders, Some(wanted));
        }
        if self.seats.is_waiting()
            && self
                .seats
                .last_asked
                .is_none_or(|it| it.elapsed() > ASK_EVERY)
        {
            let waiting = HashSet::<_>::from_iter(
                self.seats
                    .parked
                    .iter()
                    .filter_map(|(it, _)| Some(self.threads.get(it)?.space.party)),
            );
            for party in waiting {
                if self.seats.is_used {
                    self.ask_for_seat(events, party);
                }
            }
            self.seats.last_asked = Some(Instant::now());
        }
        Ok(())
    }
}
