//! The runtime's `pthread_atfork` handlers. When the program forks, so does its *instance* of each protected library
//! (the copy that serves this process), so that the child has the library's state as it would without Louver.
//!
//! An instance in another process is asked to fork first, and the child connects to the copy. One in this process is
//! copied by the fork itself, and is only asked to come to rest. The handlers also hold each of the runtime's locks
//! across the fork, so that the child finds none taken.

use std::cell::{Cell, RefCell};
use std::os::fd::OwnedFd;
use std::sync::{Mutex, MutexGuard};
use std::{hint, io, mem};

use crate::link::{Connection, Link, SignalsBlocked};
use crate::references::Kept;
use crate::{Stub, is_called_back_by, keyed, lines, lock};
use louver_crossing::channel::Channel;
use louver_crossing::control;
use louver_crossing::keys::MAX_DOMAINS;
use louver_crossing::stub::Place;
use louver_marshal::wire::tag;

pub(super) struct Known {
    pub stubs: Vec<&'static Stub>,
    pub links: Vec<&'static Link>,
}

pub(super) static KNOWN: Mutex<Known> = Mutex::new(Known {
    stubs: Vec::new(),
    links: Vec::new(),
});

/// Threads fork one at a time.
static FORKING: Mutex<()> = Mutex::new(());

impl Known {
    /// The link for a stub of a library in another process. A stub that is loaded anew gets a new instance, as the
    /// library would start anew, for as long as there are lines that no library of the launch needs.
    pub fn link_for(&mut self, place: Place, index: usize, library_count: usize) -> &'static Link {
        let at = |index| self.links.iter().copied().find(|it| it.index == index);
        let unused = [index]
            .into_iter()
            .chain(library_count..MAX_DOMAINS)
            .find(|it| at(*it).is_none());
        if let (None, Some(first)) = (unused, at(index)) {
            return first;
        }
        self.links.push(Box::leak(Box::new(Link::new(
            place,
            unused.unwrap_or(index),
        ))));
        self.links[self.links.len() - 1]
    }
}

struct Prepared {
    link: &'static Link,
    connection: MutexGuard<'static, Connection>,
    /// The socket to the copy of the instance, if there was one in another process.
    socket: Option<io::Result<OwnedFd>>,
}

/// Every lock of the runtime's, so that the child finds none taken.
struct Held {
    prepared: Vec<Prepared>,
    kept: Vec<crate::owned::Guard<'static, Kept>>,
    _known: MutexGuard<'static, Known>,
    _forking: MutexGuard<'static, ()>,
    _blocked: SignalsBlocked,
}

thread_local! {
    // With no destructor, it is still there when an `atexit` handler forks.
    static HELD: RefCell<mem::ManuallyDrop<Option<Held>>> = const { RefCell::new(mem::ManuallyDrop::new(None)) };
    /// A bit for each link whose connection this thread holds for a fork.
    static AT_REST: Cell<u64> = const { Cell::new(0) };
}

/// Whether this thread has brought that library to rest for a fork. A fork handler cannot be introduced to it then.
pub fn is_at_rest(link: &Link) -> bool {
    AT_REST.get() & 1 << link.index != 0
}

pub fn links() -> Vec<&'static Link> {
    lock(&KNOWN).links.clone()
}

fn fork_instance(link: &Link, connection: &mut Connection) -> io::Result<OwnedFd> {
    let channel = lines::take(link.index).map_or_else(|| link.open_channel(connection), Ok)?;
    let asked = link.exchange_on(&channel, &mut vec![tag::FORK]);
    lines::put(link.index, channel);
    asked.map_err(io::Error::other)?;
    match connection {
        Connection::Open(socket) => control::take_answer(socket),
        _ => Err(io::ErrorKind::NotConnected.into()),
    }
}

fn prepare_link(link: &'static Link) -> Prepared {
    let mut connection = lock(&link.connection);
    AT_REST.set(AT_REST.get() | 1 << link.index);
    if let (Connection::Keyed(first), Place::Keyed(domain)) = (&*connection, &link.place)
        && !link.has_ended_here()
    {
        let _ = keyed::ask(first, &[tag::FORK, is_called_back_by(*domain).into()]);
    }
    let is_open = matches!(*connection, Connection::Open(_));
    Prepared {
        link,
        socket: is_open.then(|| fork_instance(link, &mut connection)),
        connection,
    }
}

impl Known {
    /// The links that have yet to come to rest. Those of libraries with callbacks come first, since a callback may call
    /// another library.
    fn restless(&self) -> Vec<&'static Link> {
        let mut links = Vec::from_iter(self.links.iter().copied().filter(|it| !is_at_rest(it)));
        links.sort_by_key(|link| {
            !(self.stubs.iter())
                .any(|it| it.link.index == link.index && !it.manifest.callbacks.is_empty())
        });
        links
    }
}

extern "C" fn prepare() {
    let (blocked, forking) = (SignalsBlocked::new(), lock(&FORKING));
    let mut prepared = Vec::new();
    // Other threads need `KNOWN` and each `kept` to finish their calls, so those are held only once all is at rest.
    let known = loop {
        let known = lock(&KNOWN);
        let restless = known.restless();
        if restless.is_empty() {
            break known;
        }
        drop(known);
        prepared.extend(keyed::callers_first(restless).into_iter().map(prepare_link));
    };
    let held = Held {
        prepared,
        kept: (known.stubs.iter())
            .filter(|stub| !stub.kept.is_held_by_this_thread())
            .map(|stub| stub.kept.lock())
            .collect(),
        _known: known,
        _forking: forking,
        _blocked: blocked,
    };
    HELD.with_borrow_mut(|slot| **slot = Some(held));
}

extern "C" fn in_parent() {
    let mut held = HELD.with_borrow_mut(|slot| slot.take());
    for each in held
        .iter_mut()
        .flat_map(|held| held.prepared.drain(..).rev())
    {
        if let Connection::Keyed(first) = &*each.connection
            && !each.link.has_ended_here()
        {
            let _ = keyed::ask(first, &[tag::FORKED]);
        }
        AT_REST.set(AT_REST.get() & !(1 << each.link.index));
    }
}

/// A domain in this very process learns of the fork by itself.
extern "C" fn in_child() {
    AT_REST.set(0);
    let mut held = HELD.with_borrow_mut(|slot| slot.take());
    (held.iter_mut().flat_map(|held| &mut held.kept)).for_each(|kept| kept.after_fork());
    for each in held.iter_mut().flat_map(|held| &mut held.prepared) {
        let (link, Some(socket)) = (each.link, each.socket.take()) else {
            continue;
        };
        lines::forget_channels(link.index);
        let joined = socket.and_then(|socket| {
            lines::put(
                link.index,
                Box::new(Channel::open(control::take_answer(&socket)?)?),
            );
            Ok(link.adopt(socket))
        });
        *each.connection = joined.unwrap_or_else(|error| link.lose(&error));
    }
}

pub extern "C" fn follow_forks() {
    // This copy of the runtime is inside a library's domain, and needs no handlers. A domain agrees to a fork only at
    // rest, and its child goes on in another slot than the one that prepared.
    if keyed::home().is_some() {
        return;
    }
    // Our handlers use the heap, so an allocator must have registered its own first. Allocating makes it do so.
    drop(hint::black_box(Box::new(0u8)));
    // SAFETY: the handlers must stay valid for as long as the process may fork. They are in the runtime, which is
    // linked with `-z nodelete`, and so is never unloaded.
    unsafe { libc::pthread_atfork(Some(prepare), Some(in_parent), Some(in_child)) };
}
