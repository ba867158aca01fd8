//! Passes the user's signals on to the ghost, and ends the proxy as the ghost has ended.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{Error, Read, Result};
use std::os::fd::FromRawFd;
use std::sync::{Arc, Mutex, OnceLock};
use std::{mem, ptr, thread};

use libc::{SIG_BLOCK, SIG_UNBLOCK, c_int, pthread_t, sigset_t};
use rustix::event::{PollFd, PollFlags, poll};

use louver_protocol::line::{Line, lock};
use louver_protocol::wire::{FromGuest, SIGNALS};

/// Cuts a wait short in the thread that serves requests, as the user's signal would have in the program.
const NUDGE: c_int = libc::SIGURG;

struct Forwarder {
    /// A signalfd.
    pending: File,
    /// Held from taking a signal until it has been sent.
    line: Mutex<Arc<Line>>,
    /// The thread that serves requests. It is the main one, so it never ends before the process.
    server: pthread_t,
}

static FORWARDER: OnceLock<Forwarder> = OnceLock::new();

fn set_of(signals: impl IntoIterator<Item = c_int>) -> sigset_t {
    // SAFETY: the set is plain data.
    unsafe {
        let mut set = mem::zeroed();
        for signal in signals {
            libc::sigaddset(&mut set, signal);
        }
        set
    }
}

/// Changes the calling thread's mask.
fn mask(how: c_int, set: sigset_t) {
    // SAFETY: it only reads the set.
    unsafe { libc::pthread_sigmask(how, &set, ptr::null_mut()) };
}

/// As under nohup.
fn is_ignored(signal: c_int) -> bool {
    // SAFETY: it fills in plain data.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// For each thread but the main one, as it starts.
pub fn block() {
    mask(SIG_BLOCK, set_of(SIGNALS));
}

/// Sends each signal that has come so far. A stream's end must not overtake one: Ctrl-C on a pipeline also ends the
/// pipe, and the ghost would take what it has read for the whole.
pub fn flush() -> Result<()> {
    let Some(forwarder) = FORWARDER.get() else {
        return Ok(());
    };
    let (line, mut about) = (
        lock(&forwarder.line),
        [0; size_of::<libc::signalfd_siginfo>()],
    );
    while (&forwarder.pending).read(&mut about).is_ok() {
        // The signal's number comes first, and fits a byte.
        let signal = c_int::from(about[0]);
        line.send(&FromGuest::Signal(signal))?;
        if signal != libc::SIGWINCH {
            // SAFETY: that thread lives as long as the process.
            unsafe { libc::pthread_kill(forwarder.server, NUDGE) };
        }
    }
    Ok(())
}

/// Call it once, in the main thread.
pub fn forward(line: Arc<Line>) -> Result<()> {
    extern "C" fn do_nothing(_: c_int) {}
    let heard = set_of(SIGNALS.into_iter().filter(|it| !is_ignored(*it)));

    // SAFETY: the handler touches nothing, and the descriptor is new.
    let (pending, server) = unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = do_nothing as extern "C" fn(c_int) as usize;
        libc::sigaction(NUDGE, &action, ptr::null_mut());
        match libc::signalfd(-1, &heard, libc::SFD_NONBLOCK | libc::SFD_CLOEXEC) {
            -1 => return Err(Error::last_os_error()),
            descriptor => (File::from_raw_fd(descriptor), libc::pthread_self()),
        }
    };
    let line = Mutex::new(line);
    let forwarder = FORWARDER.get_or_init(|| Forwarder {
        pending,
        line,
        server,
    });
    mask(SIG_BLOCK, heard);
    mask(SIG_UNBLOCK, set_of([NUDGE]));
    let pass_on = || {
        while flush().is_ok() {
            let _ = poll(&mut [PollFd::new(&forwarder.pending, PollFlags::IN)], None);
        }
    };
    thread::Builder::new().spawn(pass_on).map(drop)
}

/// It returns if the signal ends nothing.
pub fn die_of(signal: c_int) {
    // The proxy's core would say nothing of the program.
    let _ = rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable);
    // SAFETY: they take numbers.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
    mask(SIG_UNBLOCK, set_of([signal]));
}
