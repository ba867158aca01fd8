//! Passes the signals that the proxy gets, such as Ctrl-C, on to the ghost on the host.
//!
//! They are blocked in every thread and read from a signalfd, so they can be sent in order with the streams' data. If
//! the ghost dies of a signal, the proxy raises the same one, so that its shell sees the program's own status.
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
    // SAFETY: a `sigset_t` is an array of integers, so all zeroes is a valid value, and on Linux the empty set.
    // `sigaddset` checks the signal's number, and writes only within that local.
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
    // SAFETY: `pthread_sigmask` only reads `set`, and accepts a null for the old mask.
    unsafe { libc::pthread_sigmask(how, &set, ptr::null_mut()) };
}

/// Whether the proxy was started with this signal ignored, as under nohup.
fn is_ignored(signal: c_int) -> bool {
    // SAFETY: all zeroes is a valid `sigaction`. With a null for the new action, the call changes nothing, and only
    // writes the present action to that local.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// Blocks the forwarded signals in the calling thread. Each thread but the main one calls this as it starts.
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
            // SAFETY: `pthread_kill` needs the id of a thread that has not ended. `server` is the main thread, which
            // called `forward`, and which lives as long as the process.
            unsafe { libc::pthread_kill(forwarder.server, NUDGE) };
        }
    }
    Ok(())
}

/// Starts to forward signals to the host. Call it once, in the main thread.
pub fn forward(line: Arc<Line>) -> Result<()> {
    extern "C" fn do_nothing(_: c_int) {}
    let heard = set_of(SIGNALS.into_iter().filter(|it| !is_ignored(*it)));

    // SAFETY: all zeroes is a valid `sigaction`, with no flags. So its handler takes one `int`, as `do_nothing` does,
    // and an empty function is async-signal-safe. `signalfd` only reads `heard`, and returns a new descriptor, of which
    // the `File` is the only owner. `pthread_self` has no requirement.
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

/// Ends the proxy by this signal. It returns if the signal's default action does not end a process.
pub fn die_of(signal: c_int) {
    // The proxy's core would say nothing of the program.
    let _ = rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable);
    // SAFETY: neither call takes a pointer, and with `SIG_DFL` the raised signal runs no code of ours.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
    mask(SIG_UNBLOCK, set_of([signal]));
}
