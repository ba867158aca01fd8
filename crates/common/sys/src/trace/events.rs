//! Waits for traced threads, and decodes each wait status into an [`Event`].
//!
//! A tracer often has to wait for one particular thread, as when it makes a system call with it. What the other threads
//! report meanwhile is queued here, and handed out later in order. "The monitor" in this module is the tracer: that of
//! `louver lib`'s pku back end, or a ghost's worker.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io::{self, Result};
use std::time::Duration;
use std::{mem, ptr};

use super::tracee::{Tracee, Until};
use crate::errno;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Gone,
    /// The filter has trapped a system call.
    Trap,
    Syscall,
    Signal(i32),
    Clone {
        is_vfork: bool,
    },
    Exec,
    GroupStop,
    /// It was interrupted, is new, or has its memory back from a vfork.
    Pause,
}

/// The events of the threads that the calling thread traces.
#[derive(Default)]
pub struct Events {
    queue: VecDeque<(Tracee, Event)>,
    /// The thread whose final wait status is to be kept in `end_of_watched`.
    pub watched: Option<Tracee>,
    pub end_of_watched: Option<i32>,
    /// If this is Some, each thread that ends is added, with whether a signal has ended it.
    pub deaths: Option<Vec<(Tracee, bool)>>,
}

fn decode(tracee: Tracee, status: i32) -> Event {
    use libc::*;
    match (status >> 16, WSTOPSIG(status)) {
        _ if !WIFSTOPPED(status) => Event::Gone,
        (0, signal) if signal == SIGTRAP | 0x80 => Event::Syscall,
        (0, signal) => Event::Signal(signal),
        (PTRACE_EVENT_SECCOMP, _) => Event::Trap,
        (PTRACE_EVENT_CLONE | PTRACE_EVENT_FORK, _) => Event::Clone { is_vfork: false },
        (PTRACE_EVENT_VFORK, _) => Event::Clone { is_vfork: true },
        (PTRACE_EVENT_EXEC, _) => Event::Exec,
        // An exec waits for it, and the monitor may be waiting for that.
        (PTRACE_EVENT_EXIT, _) => {
            let _ = tracee.resume(Until::Event, 0);
            Event::Gone
        }
        (_, SIGTRAP) => Event::Pause,
        _ => Event::GroupStop,
    }
}

fn child_signal() -> libc::sigset_t {
    // SAFETY: a `sigset_t` is an array of integers, so all zeroes is a valid value, and on Linux the empty set.
    // `sigaddset` writes only within that local.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigaddset(&mut set, libc::SIGCHLD);
        set
    }
}

impl Events {
    /// For a tracer that will call `next` with a `patience`. This blocks SIGCHLD, so that `sigtimedwait` can wait for
    /// it.
    pub fn with_timeouts() -> Self {
        // SAFETY: `SIG_DFL` installs no code of ours as a handler. (It is set because the launcher may have had SIGCHLD
        // ignored.) `sigprocmask` reads a set that lives through the call, and accepts a null for the old mask.
        unsafe {
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            libc::sigprocmask(libc::SIG_BLOCK, &child_signal(), ptr::null_mut());
        };
        Self::default()
    }

    fn pull(&mut self, options: i32) -> Result<Option<(Tracee, Event)>> {
        let (mut status, ours) = (0, libc::__WALL | libc::__WNOTHREAD);
        // SAFETY: `waitpid` writes one `int`, to the local `status`.
        let tracee = match unsafe { libc::waitpid(-1, &mut status, ours | options) } {
            -1 => return Err(io::Error::last_os_error()),
            0 => return Ok(None),
            id => Tracee(id),
        };
        if !libc::WIFSTOPPED(status) && self.watched.take_if(|it| *it == tracee).is_some() {
            self.end_of_watched = Some(status);
        }
        if let Some(deaths) = &mut self.deaths {
            // The stop on its way out comes before its files are closed, and has the status that it will end with.
            let last_words = (status >> 16 == libc::PTRACE_EVENT_EXIT)
                .then(|| tracee.other().ok())
                .flatten();
            let ending = last_words
                .map(|it| it.0)
                .or((!libc::WIFSTOPPED(status)).then_some(status));
            deaths.extend(ending.map(|it| (tracee, libc::WIFSIGNALED(it))));
        }
        Ok(Some((tracee, decode(tracee, status))))
    }

    /// The next event, with queued ones first. If there is none, it returns None within `patience`.
    pub fn next(&mut self, patience: Option<Duration>) -> Result<Option<(Tracee, Event)>> {
        if let Some(kept) = self.queue.pop_front() {
            return Ok(Some(kept));
        }
        let found = self.pull(patience.map_or(0, |_| libc::WNOHANG))?;
        if let (None, Some(patience)) = (found, patience) {
            let time = libc::timespec {
                tv_sec: patience.as_secs().cast_signed(),
                tv_nsec: patience.subsec_nanos().into(),
            };
            // SAFETY: `sigtimedwait` only reads the set and the timeout, which both live through the call, and accepts
            // a null for the signal's details.
            unsafe { libc::sigtimedwait(&child_signal(), ptr::null_mut(), &time) };
        }
        Ok(found)
    }

    pub fn keep(&mut self, tracee: Tracee, event: Event) {
        self.queue.push_back((tracee, event));
    }

    pub fn next_of(&mut self, wanted: Tracee) -> Result<Event> {
        // Only its end can have been kept, and the id may be another thread's after an exec.
        while !self.has(wanted) {
            match self.pull(0)? {
                Some((tracee, event))
                    if tracee == wanted && !matches!(event, Event::Gone | Event::Exec) =>
                {
                    return Ok(event);
                }
                other => self.queue.extend(other),
            }
        }
        Err(errno(libc::ESRCH))
    }

    /// This thread's first queued event, which stays queued.
    pub fn peek(&self, tracee: Tracee) -> Option<Event> {
        self.queue
            .iter()
            .find(|(each, _)| *each == tracee)
            .map(|(_, event)| *event)
    }

    pub fn take(&mut self, tracee: Tracee) -> Option<Event> {
        let index = self.queue.iter().position(|(each, _)| *each == tracee)?;
        self.queue.remove(index).map(|(_, event)| event)
    }

    pub fn is_drained(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn has(&self, wanted: Tracee) -> bool {
        self.peek(wanted).is_some()
    }

    /// Stops these threads, and queues their events. None of them runs again before the monitor has returned to its
    /// loop.
    pub fn halt(&mut self, threads: impl Iterator<Item = Tracee>) -> Result<()> {
        let mut awaited = Vec::from_iter(
            threads.filter(|tracee| !self.has(*tracee) && tracee.interrupt().is_ok()),
        );
        while !awaited.is_empty() {
            let next = self.pull(0)?;
            awaited.retain(|each| next.is_none_or(|(tracee, _)| tracee != *each));
            self.queue.extend(next);
        }
        Ok(())
    }
}
