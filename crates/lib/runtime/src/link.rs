//! A `Link` is this process's connection to its *instance* of a protected library: the copy that serves this process,
//! in another process or in a domain of this one (see `keyed`).
//!
//! The first call opens the connection. Each thread then asks over it for a *channel* of its own, the shared memory
//! that carries its messages, and keeps that in `lines` until it ends. So later calls take no lock here.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64, Ordering};
use std::{io, mem, ptr};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{Shutdown, shutdown};

use crate::{keyed, lines, lock};
use louver_crossing::channel::{Channel, Party};
use louver_crossing::control;
use louver_crossing::stub::Place;
use louver_marshal::wire::{Result, tag};

pub const CRASHED: &str = "the library has crashed, or was killed";
pub const ENDED: &str = "the program is ending, and the library's destructors have run";
/// Above the descriptors that programs choose for themselves, and below the usual limit.
pub const LOWEST_DESCRIPTOR: i32 = 900;

pub enum Connection {
    NotYet,
    Open(OwnedFd),
    /// To slot 0 of a domain.
    Keyed(Channel),
    Lost(String),
}

pub struct Link {
    pub place: Place,
    /// Which of each thread's lines it has. For a domain, that is the domain's number.
    pub index: usize,
    /// Set if this copy of the runtime is in a domain itself.
    pub home: Option<keyed::Home>,
    /// A bit for each domain that has been introduced to this one.
    pub guests: AtomicU64,
    /// The number that tells this side's callbacks from those of other callers of the same instance.
    pub origin: u64,
    /// Held for each request on the socket, and across a fork.
    pub connection: Mutex<Connection>,
    /// The socket's number, for a thread that waits. It is closed only in a child of a fork.
    descriptor: AtomicI32,
    is_severed: AtomicBool,
    /// The thread that has run the library's destructors as it exits, or 0. Any other that calls then waits for the
    /// process's end.
    ender: AtomicU64,
}

/// Blocks signals until it is dropped. A handler that called a library would wait for a lock that its own thread holds.
pub struct SignalsBlocked(libc::sigset_t);

impl SignalsBlocked {
    pub fn new() -> Self {
        // SAFETY: zeros are a valid `sigset_t`, and each call gets pointers only to these two locals.
        unsafe {
            let (mut all, mut before) = (mem::zeroed(), mem::zeroed());
            libc::sigfillset(&mut all);
            // A fault while SIGSEGV is blocked would reset its handler, and pku's monitor causes some faults.
            libc::sigdelset(&mut all, libc::SIGSEGV);
            libc::pthread_sigmask(libc::SIG_BLOCK, &all, &mut before);
            Self(before)
        }
    }
}

impl Drop for SignalsBlocked {
    fn drop(&mut self) {
        // SAFETY: the pointer is to the set that `new` has saved, and null asks for no old set.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, ptr::null_mut()) };
    }
}

fn this_thread() -> libc::pthread_t {
    // SAFETY: `pthread_self` has no precondition. It only reads the thread pointer.
    unsafe { libc::pthread_self() }
}

impl Link {
    pub fn new(place: Place, index: usize) -> Self {
        let home = keyed::home();
        Self {
            place,
            index,
            home,
            origin: home.map_or(0, |it| (it.domain() as u64 + 1) << 32),
            guests: AtomicU64::new(0),
            connection: Mutex::new(Connection::NotYet),
            descriptor: AtomicI32::new(-1),
            is_severed: AtomicBool::new(false),
            ender: AtomicU64::new(0),
        }
    }

    pub fn adopt(&self, socket: OwnedFd) -> Connection {
        let socket = rustix::io::fcntl_dupfd_cloexec(&socket, LOWEST_DESCRIPTOR).unwrap_or(socket);
        self.descriptor.store(socket.as_raw_fd(), Ordering::Relaxed);
        Connection::Open(socket)
    }

    /// In the child of a fork, which has no instance. The socket is about to be closed, and its number may be reused.
    pub fn lose(&self, why: &io::Error) -> Connection {
        self.descriptor.store(-1, Ordering::Relaxed);
        Connection::Lost(why.to_string())
    }

    pub fn open_channel(&self, connection: &mut Connection) -> io::Result<Box<Channel>> {
        match connection {
            Connection::NotYet => {
                *connection = match &self.place {
                    Place::Process(address) => self.adopt(address.connect()?),
                    Place::Keyed(domain) => keyed::open(*domain)?,
                };
                self.open_channel(connection)
            }
            Connection::Keyed(first) => keyed::open_channel(first).map(Box::new),
            Connection::Open(socket) => {
                control::send(&socket, b"+", None)?;
                Ok(Box::new(Channel::open(control::take_answer(&socket)?)?))
            }
            Connection::Lost(why) => Err(io::Error::other(why.clone())),
        }
    }

    /// Replaces the message with the library's next, for which the channel is waiting.
    fn receive_on(&self, channel: &Channel, message: &mut Vec<u8>) -> Result<()> {
        if matches!(self.place, Place::Keyed(_)) {
            return keyed::receive(channel, message);
        }
        (channel.receive(Party::Program, message, Some(&|| self.is_alive())))
            .map_err(|_| self.crashed())
    }

    /// Severs a link to another process, whose end it has noticed.
    pub fn crashed(&self) -> String {
        if matches!(self.place, Place::Process(_)) {
            self.sever();
        }
        CRASHED.into()
    }

    pub fn exchange_on(&self, channel: &Channel, message: &mut Vec<u8>) -> Result<()> {
        (channel.send(Party::Program, message, Some(&|| self.is_alive())))
            .map_err(|_| self.crashed())?;
        self.receive_on(channel, message)
    }

    /// Frees the line of a compiled call, after taking the library's next message from it if there is to be one.
    pub fn take_over(&self, message: Option<&mut Vec<u8>>) -> Result<()> {
        let channel = lines::take_over(self.index).ok_or(CRASHED)?;
        let received = message.map_or(Ok(()), |message| self.receive_on(&channel, message));
        lines::put(self.index, channel);
        received
    }

    pub fn is_severed(&self) -> bool {
        self.is_severed.load(Ordering::Relaxed)
    }

    /// Replaces the message with the library's next.
    pub fn exchange(&self, message: &mut Vec<u8>) -> Result<()> {
        if self.is_severed() {
            return Err(CRASHED.into());
        }
        if self.has_ended_here() {
            return Err(ENDED.into());
        }
        if message.first() == Some(&tag::CALL) {
            lines::line(self.index).forget_surroundings();
        }
        let channel = match lines::take(self.index) {
            Some(channel) => channel,
            None => {
                let _blocked = SignalsBlocked::new();
                let opened = match self.home {
                    Some(home) => home.open_channel(self.index).map(Box::new),
                    None => self
                        .open_channel(&mut lock(&self.connection))
                        .map_err(|it| it.to_string()),
                };
                opened.map_err(|error| format!("cannot reach the library: {error}"))?
            }
        };
        let mut done = self.exchange_on(&channel, message);
        // This is a signal's handler, and the call that it has interrupted has the slot.
        if done.is_err() && channel.is_taken() {
            channel.reset();
            done = self.exchange(message);
        }
        lines::put(self.index, channel);
        done
    }

    pub fn note_end(&self) {
        self.ender.store(this_thread(), Ordering::Relaxed);
    }

    pub fn has_ended_here(&self) -> bool {
        self.ender.load(Ordering::Relaxed) == this_thread()
    }

    fn socket(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor must be open. Only a thread that has had a channel to another process comes here, so
        // `adopt` has stored it. The runtime closes it only in the child of a fork, which then adopts another or has
        // lost the library.
        unsafe { BorrowedFd::borrow_raw(self.descriptor.load(Ordering::Relaxed)) }
    }

    pub fn is_alive(&self) -> bool {
        let socket = self.socket();
        let mut watched = [PollFd::new(&socket, PollFlags::empty())];
        poll(&mut watched, Some(&Timespec::default())) != Ok(1)
    }

    /// No later call reaches the library, and its instance ends.
    pub fn sever(&self) {
        // Compiled calls do not look at the flag. A domain ends when a callback of its own has no answer.
        if matches!(self.place, Place::Keyed(_)) {
            let _ = self.exchange(&mut vec![tag::REFUSAL]);
        }
        self.is_severed.store(true, Ordering::Relaxed);
        if self.descriptor.load(Ordering::Relaxed) >= 0 {
            let _ = shutdown(self.socket(), Shutdown::Both);
        }
    }
}
