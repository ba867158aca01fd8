//! A *launch* is one run of a guest's command, with all the processes that it starts. This is its ptrace loop.
//!
//! Each launch has one thread of the worker's, which traces every thread of the ghost until the last has ended. It
//! follows forks and execs, passes stopped system calls to `calls`, and holds a signal from the guest back until the
//! ghost's next system call. Between events it gives up cache classes (`seats`) or memory (`swap`), if the daemon has
//! asked.

use std::collections::{HashMap, HashSet};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use louver_protocol::wire::FromHost;
use louver_sys::trace::events::{Event, Events};
use louver_sys::trace::resumer::{Resumer, is_ignored};
use louver_sys::trace::stop::{NO_SYSCALL, bit};
use louver_sys::trace::tracee::{Tracee, Until};

use super::Worker;
use super::blocked::Alarm;
use super::commit::Space;
use super::daemon::Daemon;
use super::farewell::Farewell;
use super::guest::Guest;
use super::pressure::Pressure;
use super::reserve::Reserve;
use super::seats::Seats;
use super::serving::Server;
use super::stand_ins::StandIns;
use super::swap::Swap;
use crate::layout::Layout;
use crate::manifest::{Channel, Use};
use crate::orders::{Note, Report, Start};

const MAX_DENIALS: usize = 32;
const WORKERS_ID: u32 = 1;
const MOMENT: Duration = Duration::from_millis(1);
/// A stop from which a thread only has to be resumed.
const NO_SIGNAL: Event = Event::Signal(0);

pub struct Thread {
    pub space: Rc<Space>,
    /// It has forked or been forked, so its pages are shared.
    pub must_commit: bool,
    pub is_in_vfork: bool,
    pub resumer: Resumer,
    /// The guest's signals, until its next system call.
    held: HashSet<i32>,
}

pub struct Launch<'a> {
    pub id: u64,
    pub worker: &'a Worker,
    pub rules: &'a Use,
    pub layout: Layout<'a>,
    pub guest: Arc<Guest>,
    pub daemon: &'a Daemon,
    pub stand_ins: StandIns,
    pub threads: HashMap<Tracee, Thread>,
    pub reserve: Reserve<'a>,
    pub swap: Swap,
    pub seats: Seats,
    pub alarm: Alarm,
    pub pressure: Arc<Pressure>,
    /// Those that have stopped before their parent has reported them.
    early: HashSet<Tracee>,
    denials: HashSet<String>,
    has_ended: bool,
    /// A call has told the program that a write to a stream has failed.
    pub has_heard_of_loss: bool,
}

impl Thread {
    pub fn new(space: Rc<Space>, must_commit: bool) -> Self {
        Self {
            space,
            must_commit,
            is_in_vfork: false,
            resumer: Resumer::default(),
            held: HashSet::new(),
        }
    }
}

impl Launch<'_> {
    /// Logs a refused call, and returns the error for the ghost. The details may be secret, so a guest that gets none
    /// of the program's standard error gets none of these.
    pub fn deny(&mut self, details: String, errno: i32) -> io::Error {
        if self.denials.len() < MAX_DENIALS && self.denials.insert(details.clone()) {
            self.daemon.note(Note::Denied, &details);
            if self.rules.allows(Channel::Stderr) {
                self.guest.tell(FromHost::Warning(details));
            } else if self.denials.len() == 1 {
                self.guest.tell(FromHost::Warning(
                    "a call was refused; the host's audit log has the details".into(),
                ));
            }
        }
        io::Error::from_raw_os_error(errno)
    }

    /// Whether its proxy has gone while its program was running.
    pub fn is_abandoned(&self) -> bool {
        !self.has_ended && self.guest.failure().is_some()
    }

    pub fn until(&self, tracee: Tracee) -> Until {
        match self
            .threads
            .get(&tracee)
            .is_some_and(|it| it.must_commit || !it.held.is_empty() || it.resumer.is_active())
        {
            true => Until::Syscall,
            false => Until::Event,
        }
    }

    fn adopt(&mut self, events: &mut Events, parent: Tracee, is_vfork: bool) -> io::Result<()> {
        let (child, registers) = (parent.other()?, parent.registers()?);
        let shares_memory = is_vfork && registers.orig_rax == libc::SYS_vfork as u64
            || registers.orig_rax == libc::SYS_clone as u64
                && registers.rdi & libc::CLONE_VM as u64 != 0;
        let Some(thread) = self.threads.get_mut(&parent) else {
            return Ok(());
        };
        (thread.is_in_vfork, thread.must_commit) = (is_vfork, !shares_memory);
        let mut space = thread.space.clone();
        if !shares_memory {
            space = Rc::new(space.forked(self.next_party(space.party)));
        }
        self.threads
            .insert(child, Thread::new(space, !shares_memory));
        if self.early.remove(&child) {
            events.keep(child, Event::Pause);
        }
        Ok(())
    }

    /// Returns the signal to deliver now. A handler that the guest could start at any instruction would
    /// show it how far the program has come.
    fn screen(&mut self, tracee: Tracee, signal: i32) -> io::Result<i32> {
        let about = tracee.signal_info()?;
        let is_workers = about.code <= libc::SI_USER && about.address as u32 == WORKERS_ID;
        let [caught, ignored] =
            ["SigCgt:", "SigIgn:"].map(|it| self.worker.jail.status(tracee, it, 16));
        let (caught, ignored) = (caught?, ignored?);
        if is_workers && signal == libc::SIGSTOP || is_ignored(signal, caught, ignored) {
            if signal != libc::SIGPIPE {
                self.let_carry_on(tracee, Event::Pause)?;
            }
            return Ok(0);
        }
        self.let_carry_on(tracee, Event::Signal(signal))?;
        let is_guests = is_workers && about.code == libc::SI_USER;
        if is_guests && tracee.registers()?.orig_rax == NO_SYSCALL && caught & bit(signal) != 0 {
            self.threads
                .get_mut(&tracee)
                .map(|thread| thread.held.insert(signal));
            return Ok(0);
        }
        Ok(signal)
    }

    /// Returns what is left to do about it, once its thread may run.
    fn take_note(
        &mut self,
        events: &mut Events,
        tracee: Tracee,
        event: Event,
    ) -> io::Result<Option<Event>> {
        match event {
            Event::Gone => {
                self.threads.remove(&tracee);
                self.seats.forget(tracee);
                for (thread, was_killed) in events.deaths.iter_mut().flat_map(std::mem::take) {
                    self.worker.vault.iter().for_each(|it| {
                        it.hold_still()
                            .drafts
                            .note_death(self.id, thread, was_killed)
                    });
                }
                self.settle_files();
                self.reserve.trim(self.pages());
                return Ok(None);
            }
            Event::Exec => {
                let former = self
                    .threads
                    .remove(&tracee.other()?)
                    .map(|it| it.space)
                    .unwrap_or_default();
                // A child of a vfork has no memory of its own until now.
                let party = if Rc::strong_count(&former) > 1 {
                    self.next_party(former.party)
                } else {
                    former.party
                };
                self.threads.insert(
                    tracee,
                    Thread::new(Rc::new(Space::default().forked(party)), false),
                );
                self.settle_files();
            }
            Event::Clone { is_vfork } => self.adopt(events, tracee, is_vfork)?,
            Event::Pause if !self.threads.contains_key(&tracee) => {
                self.early.insert(tracee);
                return Ok(None);
            }
            other => return Ok(Some(other)),
        }
        Ok(Some(NO_SIGNAL))
    }

    fn handle(&mut self, events: &mut Events, tracee: Tracee, event: Event) -> io::Result<()> {
        let Some(event) = self
            .take_note(events, tracee, event)?
            .filter(|event| !self.park(tracee, *event))
        else {
            return Ok(());
        };
        let mut signal = 0;
        match (event, self.threads.get_mut(&tracee)) {
            (Event::Trap, _) => return self.decide(events, tracee),
            (Event::Pause | Event::Syscall, Some(thread)) => {
                if event == Event::Syscall {
                    thread.held.drain().for_each(|signal| tracee.signal(signal));
                }
                thread.is_in_vfork = false;
                if std::mem::take(&mut thread.must_commit) {
                    return self.commit_after_fork(events, tracee, event);
                }
                self.let_carry_on(tracee, event)?;
            }
            (Event::Signal(sent @ 1..), _) => signal = self.screen(tracee, sent)?,
            (Event::GroupStop, _) => return tracee.resume(Until::Continued, 0),
            _ => {}
        }
        tracee.resume(self.until(tracee), signal)
    }

    fn step(&mut self, events: &mut Events, next: Option<(Tracee, Event)>) -> io::Result<()> {
        next.into_iter()
            .try_for_each(|(tracee, event)| self.handle(events, tracee, event))?;
        let bell = self.threads.iter().find(|(_, it)| !it.is_in_vfork);
        self.pressure.bell.store(
            bell.map_or(0, |(tracee, _)| tracee.0),
            std::sync::atomic::Ordering::SeqCst,
        );
        self.keep_time()?;
        self.tend_seats(events)?;
        self.relieve(events)
    }

    /// What outlives the first process, such as an agent, is traced while another thread takes leave.
    fn trace(&mut self, first: Tracee, mut input: Option<UnixStream>) {
        let mut events = Events::default();
        events.watched = Some(first);
        events.deaths = Some(Vec::new());
        let (guest, uid) = (self.guest.clone(), self.worker.user.uid);
        let server =
            (self.rules.serves.as_ref()).map(|it| Server::new(it, uid, &guest, self.daemon));
        thread::scope(|scope| {
            server
                .iter()
                .for_each(|server| _ = scope.spawn(|| server.run()));
            while let Ok(next) = events.next(self.seats.is_waiting().then_some(MOMENT)) {
                // ESRCH is a thread that has been killed, which says so itself.
                if let Some(error) = self
                    .step(&mut events, next)
                    .err()
                    .filter(|it| it.raw_os_error() != Some(libc::ESRCH))
                {
                    self.abort(format!("the program cannot go on: {error}"));
                }
                if let Some(status) = events.end_of_watched.take() {
                    self.has_ended = true;
                    self.guest.set_group(None);
                    let farewell = Farewell {
                        worker: self.worker,
                        daemon: self.daemon,
                        guest: self.guest.clone(),
                        input: input.take(),
                        status,
                        is_upkeep: self.rules.is_upkeep,
                    };
                    scope.spawn(|| farewell.say());
                }
            }
        });
    }

    pub fn abort(&mut self, reason: String) {
        self.guest.fail(reason);
        self.threads
            .keys()
            .for_each(|tracee| tracee.signal(libc::SIGKILL));
    }
}

pub fn attend(worker: &Worker, start: Start, [line, swap]: [OwnedFd; 2], pressure: Arc<Pressure>) {
    let daemon = &Daemon::new(line);
    let mut launch = Launch {
        worker,
        rules: worker.manifest.use_at(start.use_index),
        layout: worker.layout(),
        guest: pressure.guest.clone(),
        daemon,
        stand_ins: StandIns::default(),
        threads: HashMap::new(),
        reserve: Reserve::new(daemon, worker.manifest.demand_paging),
        swap: Swap::new(swap.into()),
        alarm: Alarm::default(),
        seats: Seats::new(start.needs_seat),
        pressure,
        early: HashSet::new(),
        denials: HashSet::new(),
        has_ended: false,
        has_heard_of_loss: false,
        id: start.id,
    };
    match launch.start(&start) {
        Ok((first, input)) => launch.trace(first, input),
        Err(error) => {
            daemon.note(Note::Failed, &error.to_string());
            let _ = daemon.ask::<()>(Report::Ended(None), &[]);
            launch.guest.part(FromHost::Refused(error.to_string()));
        }
    }
}
