//! An instance that is a process of its own: how it gains threads, forks and ends.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::{io, mem};

use louver_crossing::channel::Channel;
use louver_crossing::{PATIENCE_TO_END, control};
use louver_marshal::wire::{Put, tag};

use crate::instance::{BeforeReply, Instance, PATIENCE_TO_FORK, Shared, Worker, die};
use crate::{Library, threads};

const MAX_THREADS: usize = 4096;

static CALLS: AtomicU64 = AtomicU64::new(0);
static COUNTS_CALLS: AtomicBool = AtomicBool::new(false);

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

    /// Until the caller has gone, in whatever way. Then it gives up what that one has left open.
    fn attend(&'static self, socket: &OwnedFd) -> ! {
        while control::receive(socket).is_ok()
            && control::answer(socket, self.start_worker()).is_ok()
        {}

        let mut shared = self.lock();
        shared.is_ending = true;
        shared.channels.values().for_each(|channel| channel.close());
        self.notify(&shared);
        let (mut shared, is_idle) =
            self.wait_until(shared, PATIENCE_TO_END, |now| now.channels.is_empty());
        if !is_idle {
            die("a call has not returned ten seconds after its caller's end, and is cut short");
        }
        if COUNTS_CALLS.load(Relaxed) {
            let (name, calls) = (&self.library.manifest.name, CALLS.load(Relaxed));
            louver_crossing::say(format_args!("{name}: served {calls} calls"));
        }
        let abandoned = shared.handles.take_abandoned(None);
        drop(shared);
        self.library.close(abandoned);
        // SAFETY: no other thread is in the library, whose destructors now run.
        unsafe { libc::exit(0) }
    }

    /// The caller is about to fork. Its child gets a copy of this instance, with this thread alone.
    pub(super) fn fork(&'static self, worker: &Worker, reply: &mut Vec<u8>) {
        let own_calls = usize::from(worker.depth.get() > 0);
        let mut shared = self.lock();
        shared.is_held = true;
        let (mut shared, is_idle) =
            self.wait_until(shared, PATIENCE_TO_FORK, |now| now.running == own_calls);
        shared.is_held = false;
        self.notify(&shared);
        reply.restart(tag::RETURN);

        let busy = || io::Error::other("another thread was in a call when this process was forked");
        let sockets = if is_idle {
            control::pair()
        } else {
            Err(busy())
        };
        // SAFETY: no other thread is in the library, or holds our lock. glibc sees to its own.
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
        mem::forget(worker.adopt(channel.clone()));
        mem::forget(mem::replace(
            &mut shared.channels,
            [(worker.id.get(), channel)].into(),
        ));
        let socket = Arc::new(socket);
        let inherited = shared.control.replace(socket.clone());
        // SAFETY: its other owner is a thread that this process does not have.
        unsafe { libc::close(inherited.as_ref().map_or(-1, AsRawFd::as_raw_fd)) };
        mem::forget(inherited);
        shared.waiting = 0;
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
    counts_calls: bool,
    before_reply: Option<BeforeReply>,
) -> ! {
    COUNTS_CALLS.store(counts_calls, Relaxed);
    let instance = Instance::install(library, Some(caller), &CALLS);
    before_reply.map(|work| instance.before_reply.set(work));
    let socket = instance.lock().control.clone();
    instance.attend(&socket.expect("it was just stored"))
}
