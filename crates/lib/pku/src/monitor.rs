//! The main loop of the monitor, the process that traces the program and all that it starts. Each ptrace stop becomes a
//! `Turn`, which ends in a `Verdict` on how the thread goes on. The monitor has one thread, so one stop is dealt with
//! at a time. A thread that must wait stays stopped, and is looked at again about every millisecond.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use louver_crossing::{keys, say};
use louver_monitor::helper::Line;
use louver_monitor::life::Stopped;
use louver_monitor::{Briefing, PATIENCE_TO_END};
use louver_sys::errno;
use louver_sys::trace::events::{Event, Events};
use louver_sys::trace::stop::{Gadget, Stop};
use louver_sys::trace::tracee::{Tracee, Until};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use crate::space::{Setup, Space, Thread, Turn, Verdict, Whose};
use crate::{GADGET, cannot};

const MOMENT: Duration = Duration::from_millis(1);

struct Monitor {
    setup: Setup,
    events: Events,
    threads: HashMap<Tracee, (Thread, Rc<RefCell<Space>>)>,
    /// Those that have stopped before their parents have reported them.
    unclaimed: HashMap<Tracee, (Event, Instant)>,
    /// Each with its turn to come, or None if its system call is to start anew.
    waiting: HashMap<Tracee, Option<Event>>,
    deferring: HashSet<Tracee>,
    /// Those to be stopped again in a moment.
    swept: HashSet<Tracee>,
    /// Those whose calls have a timeout that the monitor keeps.
    timed: HashSet<Tracee>,
}

impl Turn<'_> {
    fn on_call(&mut self, whose: Whose) -> io::Result<Verdict> {
        let verdict = match whose {
            _ if self.before_reader(whose)? => Verdict::Go,
            Whose::Program => self.on_programs_call()?,
            Whose::Domain(domain) => self.on_domains_call(domain)?,
        };
        if whose == Whose::Program && !matches!(verdict, Verdict::Wait | Verdict::Retry) {
            self.thread.resumer.after_trap(&mut self.stop);
        }
        let may_fail = !self.thread.suspects.is_empty() && self.stop.has_call_ahead();
        Ok(if may_fail && matches!(verdict, Verdict::Go) {
            Verdict::Follow
        } else {
            verdict
        })
    }

    /// For a call that has been followed. This stop takes the place of the pause, if the monitor has asked for one.
    fn on_return(&mut self, whose: Whose) -> io::Result<Verdict> {
        if [libc::SYS_execve, libc::SYS_execveat].contains(&(self.stop.registers.orig_rax as i64)) {
            self.live_on()?;
        }
        self.after_reader()?;
        self.on_pause(Event::Syscall, whose)
    }

    fn decide(&mut self, event: Event) -> io::Result<Verdict> {
        if event == Event::Exec {
            return self.on_exec().map(|()| Verdict::Go);
        }
        let whose = self.whose()?;
        self.note_halt(whose);
        match (event, whose) {
            (Event::Clone { .. }, _) => Ok(Verdict::Go),
            (_, Whose::Domain(domain)) if self.must_be_evicted(domain) && !self.is_exiting() => {
                // A fault is the library's, and ends with it.
                if let Event::Signal(signal) = event
                    && !self.is_fault(signal)?
                {
                    self.stop.swallow(signal);
                }
                self.evict(domain).map(|()| Verdict::Go)
            }
            (Event::Trap, whose) => self.on_call(whose),
            (Event::Signal(signal), whose) => self.on_signal(whose, signal),
            (Event::Syscall, whose) => self.on_return(whose),
            (_, whose) => self.on_pause(event, whose),
        }
    }
}

impl Monitor {
    fn add(&mut self, tracee: Tracee, thread: Thread, space: Rc<RefCell<Space>>) {
        space.borrow_mut().threads.insert(tracee);
        self.threads.insert(tracee, (thread, space));
    }

    fn forget(&mut self, tracee: Tracee) {
        if let Some((_, space)) = self.threads.remove(&tracee) {
            let Space {
                threads,
                still,
                deferring,
                halted,
                ..
            } = &mut *space.borrow_mut();
            [threads, still, deferring, halted]
                .into_iter()
                .for_each(|set| _ = set.remove(&tracee));
        }
        self.unclaimed.remove(&tracee);
        self.waiting.remove(&tracee);
        self.swept.remove(&tracee);
    }

    fn claim_child(&mut self, parent: Tracee) -> io::Result<()> {
        let (child, (thread, space)) = (parent.other()?, &self.threads[&parent]);
        let has = |flag: i32| thread.clone_flags & flag as u64 != 0;
        let born = Thread {
            is_librarys: space.borrow().is_guarded
                && self.setup.rights.contains(&parent.extended()?.rights()),
            is_vforked: has(libc::CLONE_VM) && (thread.is_vforked || has(libc::CLONE_VFORK)),
            ..Thread::default()
        };
        // It may have been killed already, and then nothing more would be heard of it.
        if child.interrupt().is_err() {
            return Ok(());
        }
        let space = match has(libc::CLONE_VM) {
            true => Ok(space.clone()),
            false => (space.borrow().copy_for(child, &self.setup))
                .map(|copy| Rc::new(RefCell::new(copy))),
        };
        match space {
            Ok(space) => self.add(child, born, space),
            Err(_) => child.signal(libc::SIGKILL),
        }
        self.unclaimed
            .remove(&child)
            .inspect(|(event, _)| self.events.keep(child, *event));
        Ok(())
    }

    fn take_turn(&mut self, tracee: Tracee, event: Event) -> io::Result<()> {
        let (thread, space) = self.threads.get_mut(&tracee).ok_or(errno(libc::ESRCH))?;
        let space = &mut *space.borrow_mut();
        space.still.remove(&tracee);
        // One that was killed before its turn began has left nothing half done.
        let Ok(stop) = Stop::new(tracee, event, Gadget::Trapped(GADGET), &mut self.events) else {
            return Ok(());
        };
        if space.is_unsafe {
            tracee.signal(libc::SIGKILL);
            return Ok(());
        }
        let setup = &self.setup;
        let mut turn = Turn {
            stop,
            thread,
            space,
            setup,
        };
        let verdict = turn.decide(event)?;
        turn.space.is_unsafe = false;
        if turn.thread.deferral.is_some() {
            self.deferring.insert(tracee);
        }
        if turn.thread.resumer.deadline().is_some() {
            self.timed.insert(tracee);
        }
        if turn.sweep()? {
            self.swept.insert(tracee);
        }
        if event == (Event::Clone { is_vfork: true })
            || matches!(
                verdict,
                Verdict::FollowToEnd | Verdict::Wait | Verdict::Retry
            )
        {
            turn.space.still.insert(tracee);
        }
        match verdict {
            Verdict::Go if turn.thread.resumer.is_active() => {
                return turn.stop.resume(Until::Syscall, 0);
            }
            Verdict::Go => return turn.stop.resume(Until::Event, 0),
            Verdict::Deliver(signal) => return turn.stop.resume(Until::Event, signal),
            Verdict::Follow | Verdict::FollowToEnd => return turn.stop.resume(Until::Syscall, 0),
            Verdict::Wait => self.waiting.insert(tracee, Some(event)),
            Verdict::Retry => self.waiting.insert(tracee, None),
        };
        Ok(())
    }

    fn handle(&mut self, tracee: Tracee, event: Event) -> io::Result<()> {
        match event {
            Event::Gone => {
                self.forget(tracee);
                return Ok(());
            }
            Event::Exec => {
                let former = tracee.other()?;
                let space = Space {
                    was_dumpable: (self.threads.get(&former))
                        .is_none_or(|(_, old)| old.borrow().was_dumpable),
                    ..Space::default()
                };
                [former, tracee]
                    .into_iter()
                    .for_each(|old| self.forget(old));
                self.add(tracee, Thread::default(), Rc::new(space.into()));
            }
            _ if !self.threads.contains_key(&tracee) => {
                return Ok(_ = self.unclaimed.insert(tracee, (event, Instant::now())));
            }
            Event::GroupStop => {
                self.timed.remove(&tracee);
                return tracee.resume(Until::Continued, 0);
            }
            Event::Clone { .. } => self.claim_child(tracee)?,
            _ => {}
        }
        self.take_turn(tracee, event)
    }

    fn retry(&mut self, tracee: Tracee) -> io::Result<()> {
        self.threads
            .get(&tracee)
            .inspect(|(_, space)| _ = space.borrow_mut().still.remove(&tracee));
        let mut stop = Stop::new(
            tracee,
            Event::Trap,
            Gadget::Trapped(GADGET),
            &mut self.events,
        )?;
        stop.rewind();
        stop.resume(Until::Event, 0)
    }

    /// A thread that the monitor has failed with must not go on.
    fn settle(&mut self, tracee: Tracee, outcome: io::Result<()>) {
        let Err(error) = outcome else { return };
        if error.raw_os_error() != Some(libc::ESRCH) && tracee.registers().is_ok() {
            tracee.signal(libc::SIGKILL);
            say(format_args!("process {} is ended, since {error}", tracee.0));
        }
    }

    fn tick(&mut self) {
        for (tracee, event) in std::mem::take(&mut self.waiting) {
            let outcome = match event {
                _ if self.events.has(tracee) => Ok(()),
                Some(event) => self.take_turn(tracee, event),
                None => self.retry(tracee),
            };
            self.settle(tracee, outcome);
        }
        self.swept.drain().for_each(|tracee| _ = tracee.interrupt());
        self.deferring.retain(|tracee| {
            let deferral = self
                .threads
                .get(tracee)
                .and_then(|(thread, _)| thread.deferral.as_ref());
            deferral.is_some_and(|it| Instant::now() < it.until || tracee.interrupt().is_ok())
        });
    }

    /// Interrupts each call whose time is up. Returns how long it is until the next one's.
    fn keep_time(&mut self) -> Option<Duration> {
        let mut deadlines = Vec::new();
        self.timed.retain(|tracee| {
            let Some((Thread { resumer, .. }, _)) = self.threads.get(tracee) else {
                return false;
            };
            if resumer.is_due() {
                _ = tracee.interrupt();
            }
            deadlines.extend(resumer.deadline());
            resumer.deadline().is_some()
        });
        let next = deadlines.into_iter().min()?;
        Some(next.duration_since(Instant::now()).max(MOMENT / 10))
    }

    fn run(&mut self) {
        let mut last_tick = Instant::now();
        loop {
            let is_impatient =
                self.waiting.len() + self.deferring.len() + self.swept.len() + self.unclaimed.len()
                    > 0;
            let times = [self.keep_time(), is_impatient.then_some(MOMENT)];
            match self.events.next(times.into_iter().flatten().min()) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => return,
                Ok(Some((tracee, event))) => {
                    let outcome = self.handle(tracee, event);
                    self.settle(tracee, outcome);
                }
                // Their parents were killed before they could report them.
                _ => (self
                    .unclaimed
                    .iter()
                    .filter(|(_, (_, since))| since.elapsed() > PATIENCE_TO_END))
                .for_each(|(orphan, _)| orphan.signal(libc::SIGKILL)),
            }
            if is_impatient && last_tick.elapsed() >= MOMENT {
                self.tick();
                last_tick = Instant::now();
            }
        }
    }
}

pub fn attend() -> Result<(), String> {
    let (mut launcher, (briefing, pid)) = Line::accept::<(Briefing, i32)>(|_| Vec::new())
        .map_err(cannot("hear from the launcher"))?;
    set_dumpable_behavior(DumpableBehavior::NotDumpable).map_err(cannot("forbid core dumps"))?;
    let all = briefing.libraries.iter().enumerate();
    let rights = all.map(|(domain, library)| keys::domain_rights(domain, library.sees_caller));
    let mut monitor = Monitor {
        setup: Setup {
            rights: rights.collect(),
            briefing,
        },
        events: Events::with_timeouts(),
        threads: HashMap::new(),
        unclaimed: HashMap::new(),
        waiting: HashMap::new(),
        deferring: HashSet::new(),
        swept: HashSet::new(),
        timed: HashSet::new(),
    };
    if launcher.hear("the launcher").is_ok() {
        launcher.say(&Tracee(pid).seize().map_err(cannot("trace the program")));
        drop(launcher);
        monitor.add(Tracee(pid), Thread::default(), Rc::default());
        monitor.run();
    }
    Ok(())
}
