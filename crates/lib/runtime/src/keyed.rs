//! How the runtime reaches a library in a *domain*: a part of this address space that the program cannot reach, as
//! under every back end but `process`.
//!
//! The monitor, which supervises the program, sets a domain up when `open` asks. Each thread then gets a *slot* there,
//! a stack and TLS with a channel, by asking slot 0, which also hears of forks and of the program's end.
//!
//! When one protected library calls another, a second copy of this runtime runs in the first one's domain. It cannot
//! enter the other, so it *relays* the message: `through_relay` hands it out to the program, whose `receive` carries
//! it.

use std::io;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use louver_crossing::channel::{Channel, Party};
use louver_crossing::keys::{MAX_DOMAINS, request};
use louver_crossing::stub::Place;
use louver_crossing::{Answer, PATIENCE_TO_END};
use louver_marshal::wire::{MALFORMED, Reader, Result, tag};

use crate::is_called_back_by;
use crate::link::{CRASHED, Connection, Link};

/// The type of `louver_relay`, which `louver-host` exports in a domain. It sends a message to the domain of that
/// number, and gives the answer, or else the problem, to the callback.
pub type Relay = unsafe extern "C" fn(u8, *const u8, usize, Answer, &mut Result<Vec<u8>>);

/// A link for each possible domain, since one library may call another whose stub the program has not loaded.
pub fn links() -> &'static [Link] {
    static LINKS: OnceLock<Vec<Link>> = OnceLock::new();
    LINKS.get_or_init(|| {
        (0..MAX_DOMAINS)
            .map(|domain| Link::new(Place::Keyed(domain), domain))
            .collect()
    })
}

/// Finds `louver_relay`, which is there only if this code runs in a domain, behind the stub of another library.
pub fn relay() -> Option<Relay> {
    // SAFETY: the name is a C string. Only `louver-host` defines that symbol, as a function of the type `Relay`, and
    // null becomes None. `dlerror` has no precondition.
    unsafe {
        let symbol = libc::dlsym(libc::RTLD_DEFAULT, c"louver_relay".as_ptr());
        // Clears the error, which the program would take for one of its own.
        libc::dlerror();
        std::mem::transmute::<*mut libc::c_void, Option<Relay>>(symbol)
    }
}

pub fn through_relay(relay: Relay, domain: usize, message: &mut Vec<u8>) -> Result<()> {
    /// # Safety
    /// `bytes` must point to `size` readable bytes.
    unsafe extern "C" fn take(
        answer: &mut Result<Vec<u8>>,
        is_ok: bool,
        bytes: *const u8,
        size: usize,
    ) {
        // SAFETY: only `louver_relay` calls this, with the address and length of a slice that outlives the call.
        let bytes = unsafe { std::slice::from_raw_parts(bytes, size) };
        *answer = if is_ok {
            Ok(bytes.into())
        } else {
            Err(String::from_utf8_lossy(bytes).into())
        };
    }
    let mut answer = Err(MALFORMED.into());
    // SAFETY: `louver_relay` needs readable bytes, which are `message`, and a callback that takes the last argument, as
    // `take` does. Both outlive the call.
    unsafe {
        relay(
            domain as u8,
            message.as_ptr(),
            message.len(),
            take,
            &mut answer,
        )
    };
    answer.map(|answer| *message = answer)
}

/// Takes the library's next message, after carrying what it has to say to others.
pub fn receive(channel: &Channel, message: &mut Vec<u8>) -> Result<()> {
    loop {
        (channel.receive(Party::Program, message, None)).map_err(|_| CRASHED)?;
        let [tag::RELAY, domain, ..] = message[..] else {
            return Ok(());
        };
        let link = links().get(usize::from(domain)).ok_or(MALFORMED)?;
        message.drain(..2);
        match link.exchange(message) {
            Ok(()) => message.insert(0, tag::RETURN),
            Err(problem) => *message = [&[tag::REFUSAL], problem.as_bytes()].concat(),
        }
        (channel.send(Party::Program, message, None)).map_err(|_| CRASHED)?;
    }
}

/// Makes a request of a domain's slot 0, whose channel is `first`, and returns the number that it answers.
pub fn ask(first: &Channel, question: &[u8]) -> Result<u64> {
    let mut message = Vec::new();
    (first.send(Party::Program, question, None)).map_err(|_| CRASHED)?;
    receive(first, &mut message)?;
    let mut from = Reader(&message);
    match from.byte()? {
        tag::RETURN => from.word(),
        _ => Err(String::from_utf8_lossy(from.0).into()),
    }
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

/// Runs the libraries' destructors, after those of all that depends on their stubs.
pub extern "C" fn end_domains() {
    let mut links = crate::fork::links();
    // The destructors of a library may call the others that it uses.
    links.sort_by_cached_key(|link| !ask_link(link, &[tag::CALLS_ANOTHER]));
    for link in links {
        if let Place::Keyed(domain) = link.place
            && ask_link(link, &[tag::END, is_called_back_by(domain).into()])
        {
            link.note_end();
        }
    }
}
