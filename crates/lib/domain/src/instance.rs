//! An *instance*: the state of one copy of the library, which serves one calling process. It has a `Worker` thread for
//! each thread of that process, which receives messages on its channel and passes each call to `call::serve`.
//!
//! This part is the same under every back end. `process` and `keyed` each install the one `Instance` of their copy,
//! start its workers, and see to forks and to its end.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use louver_crossing::PATIENCE_TO_END;
use louver_crossing::channel::{Channel, Closed, Party};
use louver_manifest::Callback;
use louver_marshal::handles::{Handles, Release, Thread};
use louver_marshal::wire::tag;

use crate::stdio::Printed;
use crate::streams::Home;
use crate::surroundings::Surroundings;
use crate::{Library, call};

/// How long a fork waits for the calls of other threads to return.
pub const PATIENCE_TO_FORK: Duration = Duration::from_secs(2);

pub type BeforeReply = Box<dyn Fn() + Send + Sync>;

pub struct Instance {
    pub library: &'static Library,
    pub calls: &'static AtomicU64,
    /// Runs before each message to the caller. The launcher uses it to bring the program's view of the data up to date.
    pub before_reply: OnceLock<BeforeReply>,
    last_thread: AtomicUsize,
    shared: Mutex<Shared>,
    changed: Condvar,
}

/// The state that the workers share. One lock guards it all, so that a fork can hold everything.
pub struct Shared {
    pub handles: Handles<'static>,
    /// By the index of its thunk, the kind of each callback and the caller's number for it.
    pub callbacks: Vec<(usize, u64)>,
    /// A number for each address of scratch memory.
    pub scratch: HashMap<u64, u64>,
    /// The address of the lasting copy of each `retained` buffer, by its bytes.
    pub retained: HashMap<Vec<u8>, u64>,
    /// The library's own copy of each open stream's struct, by its address.
    pub homes: HashMap<u64, Home>,
    pub surroundings: Surroundings,
    /// How many threads are in a call.
    pub running: usize,
    /// One thread needs the library to itself, to fork or to clean up.
    pub is_held: bool,
    pub is_ending: bool,
    pub waiting: usize,
    /// The socket to the caller, and each worker's channel. Both are only for a caller in another process.
    pub control: Option<Arc<OwnedFd>>,
    pub channels: HashMap<Thread, Arc<Channel>>,
}

#[derive(Default)]
pub struct Worker {
    pub id: Cell<Thread>,
    /// Calls that are under way on this thread.
    pub depth: Cell<usize>,
    /// The callbacks that are under way on this thread, between those calls.
    pub callbacks: RefCell<Vec<&'static Callback>>,
    /// The handles whose loans have ended, of which the next message tells the caller.
    pub releases: RefCell<Vec<Release>>,
    /// The locale that this thread was last given.
    pub locale: Cell<Option<usize>>,
    pub printed: RefCell<Printed>,
    channel: RefCell<Option<Arc<Channel>>>,
}

static INSTANCE: OnceLock<Instance> = OnceLock::new();
thread_local! {
    pub static WORKER: Worker = Worker::default();
}

/// None while the library is still being loaded.
pub fn instance() -> Option<&'static Instance> {
    INSTANCE.get()
}

/// Reports the problem, and ends the instance. Other threads may still be in the library, so no destructor runs.
pub fn die(problem: &str) -> ! {
    let name = instance().map_or("a library", |it| &it.library.manifest.name);
    louver_crossing::say(format_args!("{name}: {problem}"));
    // SAFETY: `_exit` has no precondition. It runs no handler that another thread could race with, and does not return.
    unsafe { libc::_exit(1) }
}

impl Worker {
    pub fn has_caller(&self) -> bool {
        self.channel.borrow().is_some()
    }

    pub fn channel(&self) -> Option<Arc<Channel>> {
        self.channel.borrow().clone()
    }

    /// Gives this worker a channel, and returns the one that it had.
    pub fn adopt(&self, channel: Arc<Channel>) -> Option<Arc<Channel>> {
        self.channel.replace(Some(channel))
    }

    /// Sends a message, and serves the caller until it sends one that is not a request.
    pub fn exchange(
        &self,
        instance: &'static Instance,
        message: &mut Vec<u8>,
    ) -> Result<(), Closed> {
        let mut request = Vec::new();
        loop {
            let channel = self.channel.borrow();
            let current = channel.as_ref().ok_or(Closed)?;
            if !message.is_empty() {
                instance.before_reply.get().inspect(|work| work());
                current.send(Party::Library, message, None)?;
            }
            // One large call must not keep its memory for good.
            [&mut *message, &mut request].into_iter().for_each(trim);
            current.receive(Party::Library, &mut request, None)?;
            drop(channel);
            match request.split_first() {
                Some((&tag::CALL, call)) => call::serve(instance, self, call, message),
                Some((&tag::FORK, _)) if instance.lock().control.is_some() => {
                    instance.fork(self, message)
                }
                _ => {
                    *message = request;
                    return Ok(());
                }
            }
        }
    }
}

fn trim(buffer: &mut Vec<u8>) {
    if buffer.capacity() > 1 << 20 {
        *buffer = Vec::new();
    }
}

impl Instance {
    pub fn lock(&self) -> MutexGuard<'_, Shared> {
        louver_sys::lock(&self.shared)
    }

    pub fn wait<'a>(&self, mut shared: MutexGuard<'a, Shared>) -> MutexGuard<'a, Shared> {
        shared.waiting += 1;
        shared = self
            .changed
            .wait(shared)
            .unwrap_or_else(PoisonError::into_inner);
        shared.waiting -= 1;
        shared
    }

    /// Waits until `holds` is true, for `patience` at most. Returns the guard, and whether it came true in time.
    pub fn wait_until<'a>(
        &self,
        mut shared: MutexGuard<'a, Shared>,
        patience: Duration,
        holds: impl Fn(&Shared) -> bool,
    ) -> (MutexGuard<'a, Shared>, bool) {
        shared.waiting += 1;
        let waited = self
            .changed
            .wait_timeout_while(shared, patience, |shared| !holds(shared));
        let (mut shared, timeout) = waited.unwrap_or_else(PoisonError::into_inner);
        shared.waiting -= 1;
        (shared, !timeout.timed_out())
    }

    /// Wakes the threads that wait for a change. It first looks for any, since a notice always costs a system call.
    pub fn notify(&self, shared: &Shared) {
        if shared.waiting > 0 {
            self.changed.notify_all();
        }
    }

    /// Whether a thread that is not in the library yet must stay out of it.
    pub fn is_closed(&self, shared: &Shared) -> bool {
        shared.is_held || (self.library.manifest.serial && shared.running > 0)
    }

    /// Runs a function of the library's before or after the worker's call, such as its allocator. That counts as a call,
    /// so that no fork comes in the middle of it, and a `serial` library never has two threads in it.
    pub fn as_call<T>(&self, worker: &Worker, work: impl FnOnce() -> T) -> T {
        if worker.depth.get() > 0 {
            return work();
        }
        let mut shared = self.lock();
        while self.is_closed(&shared) {
            shared = self.wait(shared);
        }
        shared.running += 1;
        drop(shared);
        let result = work();
        let mut shared = self.lock();
        shared.running -= 1;
        self.notify(&shared);
        result
    }

    pub fn work(&'static self, id: Thread, channel: Arc<Channel>) {
        WORKER.with(|worker| {
            worker.id.set(id);
            worker.adopt(channel);
            let _ = worker.exchange(self, &mut Vec::new());
            worker.channel.take();
        });
        let mut shared = self.lock();
        if shared.is_ending {
            // One thread at a time, since their handles may share a parent.
            shared = self
                .wait_until(shared, PATIENCE_TO_END, |now| !now.is_held)
                .0;
            shared.is_held = true;
            let abandoned = shared.handles.take_abandoned(Some(id));
            drop(shared);
            self.library.close(abandoned);
            shared = self.lock();
            shared.is_held = false;
        }
        shared.channels.remove(&id);
        self.notify(&shared);
    }

    pub(super) fn next_thread(&self) -> Thread {
        self.last_thread.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// `control` is the socket of a caller in another process.
    pub(super) fn install(
        library: &'static Library,
        control: Option<OwnedFd>,
        calls: &'static AtomicU64,
    ) -> &'static Self {
        INSTANCE.get_or_init(|| Self::new(library, control, calls))
    }

    pub(super) fn new(
        library: &'static Library,
        control: Option<OwnedFd>,
        calls: &'static AtomicU64,
    ) -> Self {
        let shared = Shared {
            handles: Handles::new(&library.manifest.kinds),
            callbacks: Vec::new(),
            scratch: HashMap::new(),
            retained: HashMap::new(),
            homes: HashMap::new(),
            surroundings: Surroundings::of_launch(),
            running: 0,
            is_held: false,
            is_ending: false,
            waiting: 0,
            control: control.map(Arc::new),
            channels: HashMap::new(),
        };
        Self {
            library,
            calls,
            before_reply: OnceLock::new(),
            last_thread: AtomicUsize::new(0),
            shared: Mutex::new(shared),
            changed: Condvar::new(),
        }
    }
}
