//! A `Link` is this process's connection to its *instance* of a protected library: the copy that serves this process,
//! in another process or in a domain of this one (see `keyed`).
//!
//! The first call opens the connection. Each thread then asks over it for a *channel* of its own, the shared memory
//! that carries its messages, and keeps that until it ends. So later calls take no lock here.

use std::ffi::c_void;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64, Ordering};
use std::{io, mem, ptr};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{Shutdown, shutdown};

use crate::{direct, keyed, lock};
use louver_crossing::channel::{Channel, Party};
use louver_crossing::control;
use louver_crossing::stub::Place;
use louver_marshal::wire::Result;

pub const CRASHED: &str = "the library has crashed, or was killed";
/// For the socket: above the descriptors that programs choose for themselves, and below the usual limit.
const LOWEST_DESCRIPTOR: i32 = 900;

pub enum Connection {
    NotYet,
    Open(OwnedFd),
    /// To slot 0 of a domain.
    Keyed(Channel),
    Lost(String),
}

pub struct Link {
    pub place: Place,
    relay: Option<keyed::Relay>,
    /// Held for each request on the socket, and across a fork.
    pub connection: Mutex<Connection>,
    /// The socket's number, for a thread that waits. It is closed only in a child of a fork.
    descriptor: AtomicI32,
    is_severed: AtomicBool,
    /// The thread that has run the library's destructors as it exits, or 0. Any other that calls then waits for the
    /// process's end.
    ender: AtomicU64,
    /// Holds each thread's channel. Rust's own thread-locals are gone when `atexit` handlers call a library.
    key: libc::pthread_key_t,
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

/// The destructor of a link's key, which drops a thread's channel when that thread ends.
///
/// # Safety
/// `channel` must be a pointer that `Link::put` has stored, and must not be used again.
unsafe extern "C" fn drop_channel(channel: *mut c_void) {
    // SAFETY: libc passes the key's value, which is not null, after clearing it. Only `put` stores such a value, from
    // `Box::into_raw`, so this is the box's one owner.
    let channel = unsafe { Box::from_raw(channel.cast::<Channel>()) };
    channel
        .keyed()
        .inspect(|keyed| direct::set_slot(keyed.domain, 0));
}

impl Link {
    pub fn new(place: Place) -> io::Result<Self> {
        let mut key = 0;
        // SAFETY: `key` is a local to write to. The destructor must stay valid for as long as threads may end, and the
        // runtime is never unloaded.
        match unsafe { libc::pthread_key_create(&mut key, Some(drop_channel)) } {
            0 => Ok(Self {
                place,
                relay: keyed::relay(),
                connection: Mutex::new(Connection::NotYet),
                descriptor: AtomicI32::new(-1),
                is_severed: AtomicBool::new(false),
                ender: AtomicU64::new(0),
                key,
            }),
            error => Err(io::Error::from_raw_os_error(error)),
        }
    }

    /// Takes this thread's channel, if it has one. While it is taken, a signal handler that calls the library gets
    /// another.
    pub fn take(&self) -> Option<Box<Channel>> {
        // SAFETY: `new` has made the key, which is never deleted. It holds null or a box from `put`, and is cleared
        // before the box is rebuilt, so that the box has one owner.
        unsafe {
            let channel = libc::pthread_getspecific(self.key).cast::<Channel>();
            libc::pthread_setspecific(self.key, ptr::null());
            (!channel.is_null()).then(|| Box::from_raw(channel))
        }
    }

    pub fn put(&self, channel: Box<Channel>) {
        drop(self.take());
        channel
            .keyed()
            .inspect(|keyed| direct::set_slot(keyed.domain, keyed.slot));
        // SAFETY: `new` has made the key, which is never deleted. It now owns the box, which is what `take` and
        // `drop_channel` expect to find there.
        unsafe { libc::pthread_setspecific(self.key, Box::into_raw(channel).cast()) };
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

    /// The number that tells this side's callbacks from those of other callers of the same instance.
    pub fn origin(&self) -> u64 {
        self.relay.map_or(0, |relay| {
            (relay as usize as u64 / louver_crossing::keys::SMALL_SLICE) << 32
        })
    }

    pub fn exchange_on(&self, channel: &Channel, message: &mut Vec<u8>) -> Result<()> {
        if channel.keyed().is_some() {
            return keyed::exchange(channel, message);
        }
        (channel.exchange(Party::Program, message, Some(&|| self.is_alive()))).map_err(|_| {
            self.sever();
            CRASHED.into()
        })
    }

    /// Replaces the message with the library's next.
    pub fn exchange(&self, message: &mut Vec<u8>) -> Result<()> {
        if self.is_severed.load(Ordering::Relaxed) {
            return Err(CRASHED.into());
        }
        if self.has_ended_here() {
            return Err("the program is ending, and the library's destructors have run".into());
        }
        if let (Some(relay), Place::Keyed(domain)) = (self.relay, &self.place) {
            return keyed::through_relay(relay, *domain, message);
        }
        let channel = match self.take() {
            Some(channel) => channel,
            None => {
                let _blocked = SignalsBlocked::new();
                (self.open_channel(&mut lock(&self.connection)))
                    .map_err(|error| format!("cannot reach the library: {error}"))?
            }
        };
        let mut done = self.exchange_on(&channel, message);
        // This is a signal's handler, and the call that it has interrupted has the slot.
        if done.is_err() && channel.is_taken() {
            channel.reset();
            done = self.exchange(message);
        }
        self.put(channel);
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
        self.is_severed.store(true, Ordering::Relaxed);
        if self.descriptor.load(Ordering::Relaxed) >= 0 {
            let _ = shutdown(self.socket(), Shutdown::Both);
        }
    }
}
