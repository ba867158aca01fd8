//! An instance of a library that is a process of its own, as under the `process` back end: how it gains threads, forks
//! and ends.
//!
//! The launcher's helper loads the library, and forks for each process that calls it. The child runs `serve`, whose
//! thread listens on a socket to that caller. For each request there, it starts a worker thread and answers with a
//! *channel*: shared memory that carries the calls of one of the caller's threads. When the socket closes, the instance
//! ends.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::{io, mem};

use louver_crossing::channel::Channel;
use louver_crossing::{PATIENCE_TO_END, Permits, control};
use louver_marshal::wire::{Put, tag};

use crate::instance::{BeforeReply, Instance, PATIENCE_TO_FORK, Shared, die};
use crate::worker::{self, Worker};
use crate::{Library, threads};

const MAX_THREADS: usize = 4096;

static CALLS: AtomicU64 = AtomicU64::new(0);

impl Instance {
    fn start_worker(&'static self) -> io::Result<OwnedFd> {
        let mut shared = self.lock();
        if shared.channels.len() >= MAX_THREADS {
            return Err(io::Error::other(format!(
                "at most {MAX_THREADS} threads may call it"
            )));
        }
        let (channel, file) = Channel::create()?;
        let (channel, id) = (Arc::new(channel), self.next_thread());
        let theirs = channel.clone();
        threads::spawn(move || self.work(id, theirs))?;
        shared.channels.insert(id, channel);
        Ok(file)
    }

    /// Starts a worker for each request on the socket, until the caller has gone in whatever way. Then it closes the
    /// handles that the caller has left open, and exits.
    fn attend(&'static self, socket: &OwnedFd) -> ! {
        while control::receive(socket).is_ok()
            && control::answer(socket, self.start_worker()).is_ok()
        {}

        let mut shared = self.lock();
        shared.is_ending = true;
        self.board.hinder(1);
        shared.channels.values().for_each(|channel| channel.close());
        self.notify(&shared);
        let (mut shared, is_idle) =
            self.wait_until(shared, PATIENCE_TO_END, |now| now.channels.is_empty());
        if !is_idle {
            die("a call has not returned ten seconds after its caller's end, and is cut short");
        }
        if self.permits.counts_calls {
            let (name, calls) = (&self.library.manifest.name, CALLS.load(Relaxed));
            louver_crossing::say(format_args!("{name}: served {calls} calls"));
        }
        let abandoned = shared.handles.take_abandoned(None);
        drop(shared);
        self.library.close(abandoned);
        // SAFETY: `exit` runs the library's destructors, which must not happen under a call. Every worker has finished,
        // since `channels` is empty, and only this thread starts new ones.
        unsafe { libc::exit(0) }
    }

    /// Forks this instance, because the caller is about to fork. The caller's child gets the copy, which has this
    /// worker alone.
    pub(super) fn fork(&'static self, worker: &Worker, reply: &mut Vec<u8>) {
        let own_calls = usize::from(worker::depth() > 0);
        let mut shared = self.lock();
        self.board.hinder(1);
        self.hold(&mut shared, true);
        let (mut shared, is_idle) =
            self.wait_until(shared, PATIENCE_TO_FORK, |now| now.running() == own_calls);
        // From here on the lock keeps general calls out, and the hindrance compiled ones.
        self.hold(&mut shared, false);
        self.notify(&shared);
        reply.restart(tag::RETURN);

        let busy = || io::Error::other("another thread was in a call when this process was forked");
        let sockets = if is_idle {
            control::pair()
        } else {
            Err(busy())
        };
        // SAFETY: the child has only this thread, so it must need no lock that another held. This thread holds the
        // instance's lock, no other is counted in `running`, and glibc sees to its own locks.
        let theirs = sockets.and_then(|(ours, theirs)| match unsafe { libc::fork() } {
            -1 => Err(io::Error::last_os_error()),
            0 => {
                drop(theirs);
                reply.clear();
                self.start_anew(worker, &mut shared, ours)
                    .map(|()| None)
                    .or_else(|error| die(&error.to_string()))
            }
            _ => Ok(Some(theirs)),
        });
        self.board.hinder(-1);
        if let Some((answer, socket)) = theirs.transpose().zip(shared.control.as_ref()) {
            let _ = control::answer(socket, answer);
        }
    }

    fn start_anew(
        &'static self,
        worker: &Worker,
        shared: &mut Shared,
        socket: OwnedFd,
    ) -> io::Result<()> {
        let (channel, file) = Channel::create()?;
        let channel = Arc::new(channel);
        mem::forget(worker.adopt(Some(channel.clone())));
        mem::forget(mem::replace(
            &mut shared.channels,
            [(worker::id(), channel)].into(),
        ));
        let socket = Arc::new(socket);
        let inherited = shared.control.replace(socket.clone());
        // SAFETY: nothing may use or close the descriptor again. One of its owners, `inherited`, is forgotten below.
        // The other is the thread in `attend`, which this child of a fork does not have.
        unsafe { libc::close(inherited.as_ref().map_or(-1, AsRawFd::as_raw_fd)) };
        mem::forget(inherited);
        shared.waiting = 0;
        shared.desks.retain(|id, _| *id == worker::id());
        CALLS.store(0, Relaxed);
        shared.handles.after_fork();
        // The child of the caller may be gone already, which `attend` will see.
        let _ = control::answer(&socket, Ok(file));
        threads::spawn(move || self.attend(&socket))
    }
}

/// Makes this process, which has one thread, the instance for the caller at the other end.
pub fn serve(
    library: &'static Library,
    caller: OwnedFd,
    permits: Permits,
    before_reply: Option<BeforeReply>,
) -> ! {
    assert!(
        !permits.calls_in_registers,
        "no register reaches another process"
    );
    let instance = Instance::install(library, Some(caller), permits, &CALLS);
    before_reply.map(|work| instance.before_reply.set(work));
    let socket = instance.lock().control.clone();
    instance.attend(&socket.expect("it was just stored"))
}
