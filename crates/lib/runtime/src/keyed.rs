//! How the runtime reaches a library in a *domain*: a part of this address space that the program cannot reach, as
//! under every back end but `process`.
//!
//! The monitor, which supervises the program, sets a domain up when `open` asks. Each thread then gets a *slot* there,
//! a stack and TLS with a channel, by asking slot 0, which also hears of forks and of the program's end.
//!
//! When one protected library calls another, a second copy of this runtime runs in the first one's domain. The program
//! only *introduces* each of its threads to the other domain, and never sees their calls.

use std::ffi::c_void;
use std::io;
use std::iter::successors;
use std::mem::transmute;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use louver_crossing::channel::{Channel, Party};
use louver_crossing::keys::{self, MAX_DOMAINS, MAX_SLOTS, request};
use louver_crossing::passage::{Passage, Role};
use louver_crossing::stub::Place;
use louver_crossing::{Answer, PATIENCE_TO_END};
use louver_marshal::wire::{MALFORMED, Reader, Result, tag};

use crate::link::{CRASHED, Connection, ENDED, Link, SignalsBlocked};
use crate::{is_called_back_by, lock};

/// What `louver-host` exports to a copy of the runtime in its domain.
#[derive(Clone, Copy)]
pub struct Home {
    seat: extern "C" fn() -> i64,
    /// Sends a request to the thread's caller, and gives the answer, or else the problem, to the callback.
    ask: unsafe extern "C" fn(*const u8, usize, Answer, &mut Result<Vec<u8>>),
}

/// A link for each possible domain, since one library may call another whose stub the program has not loaded.
pub fn links() -> &'static [Link] {
    static LINKS: OnceLock<Vec<Link>> = OnceLock::new();
    LINKS.get_or_init(|| {
        (0..MAX_DOMAINS)
            .map(|domain| Link::new(Place::Keyed(domain), domain))
            .collect()
    })
}

/// There is one only if this code runs in a domain, behind the stub of another library.
pub fn home() -> Option<Home> {
    static HOME: OnceLock<Option<Home>> = OnceLock::new();
    // SAFETY: the names are C strings. Only `louver-host` defines those symbols, as functions of these types, and null
    // becomes None. `dlerror` has no precondition.
    *HOME.get_or_init(|| unsafe {
        let [seat, ask] =
            [c"louver_seat", c"louver_ask"].map(|it| libc::dlsym(libc::RTLD_DEFAULT, it.as_ptr()));
        // Clears the error, which the program would take for one of its own.
        libc::dlerror();
        Some(Home {
            seat: transmute::<*mut c_void, Option<_>>(seat)?,
            ask: transmute::<*mut c_void, Option<_>>(ask)?,
        })
    })
}

/// The number in an answer.
fn number_in(message: &[u8]) -> Result<u64> {
    let mut from = Reader(message);
    match from.byte()? {
        tag::RETURN => from.word(),
        _ => Err(String::from_utf8_lossy(from.0).into()),
    }
}

impl Home {
    pub fn domain(self) -> usize {
        (0..MAX_DOMAINS)
            .take_while(|it| keys::slice(it + 1) <= self.ask as usize as u64)
            .count()
    }

    fn ask(self, request: &[u8]) -> Result<u64> {
        /// # Safety
        /// `bytes` must point to `size` readable bytes.
        unsafe extern "C" fn take(
            answer: &mut Result<Vec<u8>>,
            is_ok: bool,
            bytes: *const u8,
            size: usize,
        ) {
            // SAFETY: only `louver_ask` calls this, with the address and length of a slice that outlives the call.
            let bytes = unsafe { std::slice::from_raw_parts(bytes, size) };
            *answer = if is_ok {
                Ok(bytes.into())
            } else {
                Err(String::from_utf8_lossy(bytes).into())
            };
        }
        let mut answer = Err(MALFORMED.into());
        // SAFETY: `louver_ask` needs readable bytes, which are `request`, and a callback that takes the last argument,
        // as `take` does. Both outlive the call.
        unsafe { (self.ask)(request.as_ptr(), request.len(), take, &mut answer) };
        number_in(&answer?)
    }

    /// This thread's channel to the library in the domain `host`.
    pub fn open_channel(self, host: usize) -> Result<Channel> {
        let seat = usize::try_from((self.seat)())
            .map_err(|_| "only a thread that the program has lent can call another library")?;
        let (own, [low, high, ..]) = ((seat >> 32, seat as u32 as usize), seat.to_le_bytes());
        let slot = self.ask(&[
            tag::INTRODUCE,
            host as u8,
            tag::THREAD,
            own.0 as u8,
            low,
            high,
        ])?;
        // SAFETY: the channel goes into this thread's own lines, and a thread of a domain never changes its slot.
        let passage = unsafe {
            Passage::new(
                own,
                Role::Guest {
                    host: (host, slot as usize % MAX_SLOTS),
                },
            )
        };
        Channel::by_passage(passage.map_err(|error| error.to_string())?).map_err(|_| CRASHED.into())
    }
}

/// Gets a slot for a library's thread in another's domain. In a domain, the request is passed on to the caller.
fn introduce(request: &[u8]) -> Result<u64> {
    let [_, host, tag::THREAD, guest, ..] = *request else {
        return Err(MALFORMED.into());
    };
    let link = links().get(usize::from(host)).ok_or(MALFORMED)?;
    if let Some(home) = link.home {
        return home.ask(request);
    }
    if crate::fork::is_at_rest(link) {
        return Err("a fork handler cannot make its thread's first call to it".into());
    }
    link.guests
        .fetch_or(1 << (usize::from(guest) % MAX_DOMAINS), Relaxed);
    let (_blocked, mut connection) = (SignalsBlocked::new(), lock(&link.connection));
    if matches!(*connection, Connection::NotYet) {
        *connection = open(link.index).map_err(|error| error.to_string())?;
    }
    match &*connection {
        Connection::Keyed(first) if !link.has_ended_here() => ask(first, &request[2..]),
        _ => Err(ENDED.into()),
    }
}

/// Takes the library's next message, after introducing it to the others that it asks for.
pub fn receive(channel: &Channel, message: &mut Vec<u8>) -> Result<()> {
    loop {
        (channel.receive(Party::Program, message, None)).map_err(|_| CRASHED)?;
        if message.first() != Some(&tag::INTRODUCE) {
            return Ok(());
        }
        let answer = match introduce(message) {
            Ok(slot) => [&[tag::RETURN][..], &slot.to_le_bytes()].concat(),
            Err(problem) => [&[tag::REFUSAL], problem.as_bytes()].concat(),
        };
        (channel.send(Party::Program, &answer, None)).map_err(|_| CRASHED)?;
    }
}

/// Makes a request of a domain's slot 0, whose channel is `first`, and returns the number that it answers.
pub fn ask(first: &Channel, question: &[u8]) -> Result<u64> {
    let mut message = Vec::new();
    (first.send(Party::Program, question, None)).map_err(|_| CRASHED)?;
    receive(first, &mut message)?;
    number_in(&message)
}

pub fn open(domain: usize) -> io::Result<Connection> {
    // SAFETY: the request takes a number, and the monitor maps only the domain's reserved addresses for it. Without a
    // monitor, the kernel has no such call, and fails it.
    match unsafe { libc::syscall(request::OPEN as i64, domain) } {
        -1 => return Err(io::Error::last_os_error()),
        is_cell => louver_crossing::switch::HAS_KEYS.store(is_cell == 0, Relaxed),
    }
    // SAFETY: `in_slot` needs the domain to be set up, which the request's success says. This is the program's side.
    Ok(Connection::Keyed(unsafe {
        Channel::in_slot(domain, 0, Party::Program, drop)
    }))
}

pub fn open_channel(first: &Channel) -> io::Result<Channel> {
    let domain = first.keyed().ok_or(io::ErrorKind::InvalidInput)?.domain;
    let slot = ask(first, &[tag::THREAD]).map_err(io::Error::other)?;
    // SAFETY: `in_slot` needs the domain to be set up, and it has just answered. This is the program's side.
    Ok(unsafe { Channel::in_slot(domain, slot as usize, Party::Program, drop) })
}

/// Whether a domain that is open answers yes. Another thread may be using its first slot for a moment. In the child of
/// a bare `clone`, that thread is gone and never lets go.
fn ask_link(link: &Link, question: &[u8]) -> bool {
    let started = Instant::now();
    while started.elapsed() < PATIENCE_TO_END {
        match link.connection.try_lock().as_deref() {
            Ok(Connection::Keyed(first)) => {
                return ask(first, question).is_ok_and(|answer| answer != 0);
            }
            Ok(_) => break,
            Err(_) => std::thread::yield_now(),
        }
    }
    false
}

/// Puts each library before those that it calls, which its last calls, fork handlers and destructors may need.
pub fn callers_first(mut all: Vec<&'static Link>) -> Vec<&'static Link> {
    let with_guests = |set: u64| {
        (all.iter().filter(|it| set >> it.index & 1 != 0))
            .fold(set, |set, it| set | it.guests.load(Relaxed))
    };
    let callers = |link: &Link| {
        successors(Some(1 << link.index), |set| {
            Some(with_guests(*set)).filter(|it| it != set)
        })
        .last()
        .map(u64::count_ones)
    };
    let ranks = Vec::from_iter(all.iter().map(|it| {
        (
            it.index,
            (!ask_link(it, &[tag::CALLS_ANOTHER]), callers(it)),
        )
    }));
    all.sort_by_key(|link| ranks.iter().find(|it| it.0 == link.index).map(|it| it.1));
    all
}

/// Runs the libraries' destructors, after those of all that depends on their stubs.
pub extern "C" fn end_domains() {
    for link in callers_first(crate::fork::links()) {
        if let Place::Keyed(domain) = link.place
            && ask_link(link, &[tag::END, is_called_back_by(domain).into()])
        {
            link.note_end();
        }
    }
}
