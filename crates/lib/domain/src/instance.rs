//! An *instance*: the state of one copy of the library, which serves one calling process. It has a `Worker` thread for
//! each thread of that process.
//!
//! This part is the same under every back end. `process` and `keyed` each install the one `Instance` of their copy,
//! start its workers, and see to forks and to its end.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use louver_compiler::callee::{Desk, Servers, Setting};
use louver_compiler::thread_offset;
use louver_crossing::channel::Channel;
use louver_crossing::{PATIENCE_TO_END, Permits};
use louver_marshal::board::{Board, Claim, Thread};
use louver_marshal::handles::Handles;

use crate::Library;
use crate::disposals::Disposal;
use crate::reservations::Reservations;
use crate::streams::Home;
use crate::surroundings::Surroundings;
use crate::worker::{self, DESK, WORKER};

/// A compiled call tells nobody of its end, so a wait for one looks so often.
const BETWEEN_LOOKS: Duration = Duration::from_millis(1);
/// How long a fork waits for the calls of other threads to return.
pub const PATIENCE_TO_FORK: Duration = Duration::from_secs(2);

pub type BeforeReply = Box<dyn Fn() + Send + Sync>;

pub struct Instance {
    pub library: &'static Library,
    pub board: &'static Board,
    pub permits: Permits,
    pub calls: &'static AtomicU64,
    /// For the program, and for guests.
    servers: [OnceLock<Servers>; 2],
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
    /// By its address, each copy of a buffer that the library has yet to let go of.
    pub disposals: HashMap<u64, Disposal>,
    pub reservations: Reservations,
    /// By its variable's index, the string that the caller has last sent.
    pub texts: HashMap<usize, Option<Vec<u8>>>,
    pub surroundings: Surroundings,
    pub desks: HashMap<Thread, OthersDesk>,
    /// One thread needs the library to itself, to fork or to clean up.
    is_held: bool,
    pub is_ending: bool,
    pub waiting: usize,
    /// The socket to the caller, and each worker's channel. Both are only for a caller in another process.
    pub control: Option<Arc<OwnedFd>>,
    pub channels: HashMap<Thread, Arc<Channel>>,
}

/// A worker's `Desk`, which the worker takes off the list before its thread ends.
pub struct OthersDesk(*const Desk);

// SAFETY: another thread uses only the desk's atomics, and only while the desk is listed.
unsafe impl Send for OthersDesk {}

static INSTANCE: OnceLock<Instance> = OnceLock::new();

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

impl Shared {
    /// How many threads are in a call. A compiled one may start at any time, unless the board has a hindrance.
    pub fn running(&self) -> usize {
        // SAFETY: a desk is there for as long as it is listed, and these are atomics.
        let is_running = |desk: &&OthersDesk| unsafe {
            (*desk.0).is_entering.load(SeqCst) || (*desk.0).depth.load(SeqCst) > 0
        };
        self.desks.values().filter(is_running).count()
    }

    /// Has each thread's next call tell of its caller's variables.
    pub fn mark_desks_stale(&self) {
        // SAFETY: as in `running`.
        self.desks
            .values()
            .for_each(|desk| unsafe { (*desk.0).is_stale.store(true, Relaxed) });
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
        let deadline = Instant::now() + patience;
        shared.waiting += 1;
        while !holds(&shared) && Instant::now() < deadline {
            shared = (self.changed.wait_timeout(shared, BETWEEN_LOOKS))
                .unwrap_or_else(PoisonError::into_inner)
                .0;
        }
        shared.waiting -= 1;
        let has_come = holds(&shared);
        (shared, has_come)
    }

    /// Wakes the threads that wait for a change. It first looks for any, since a notice always costs a system call.
    pub fn notify(&self, shared: &Shared) {
        if shared.waiting > 0 {
            self.changed.notify_all();
        }
    }

    /// Keeps each thread that is not in the library yet out of it, or lets them in again.
    pub fn hold(&self, shared: &mut Shared, is_held: bool) {
        self.board
            .hinder(i32::from(is_held) - i32::from(shared.is_held));
        shared.is_held = is_held;
    }

    /// Whether a thread may go into the library, or must wait. Into a `serial` one, it needs the board's turn.
    pub fn admit(&self, shared: &Shared) -> Claim {
        match self.library.manifest.serial {
            _ if shared.is_held && worker::depth() == 0 => Claim::Wait,
            true => self.board.turn.take(worker::id()),
            false => Claim::Own,
        }
    }

    /// Runs a function of the library's before or after the worker's call, such as its allocator. That counts as a
    /// call, so that no fork comes in the middle of it, and a `serial` library never has two threads in it.
    pub fn as_call<T>(&self, work: impl FnOnce() -> T) -> T {
        let mut shared = self.lock();
        let claim = loop {
            match self.admit(&shared) {
                Claim::Wait => shared = self.wait(shared),
                claim => break claim,
            }
        };
        worker::change_depth(1);
        drop(shared);
        let result = work();
        self.dismiss(&self.lock(), claim);
        result
    }

    /// Ends a call that `admit` has let in, and that has been counted.
    pub fn dismiss(&self, shared: &Shared, claim: Claim) {
        self.board.turn.give_up(claim);
        worker::change_depth(-1);
        self.notify(shared);
    }

    pub fn servers(&self, is_for_guests: bool) -> Servers {
        self.servers[usize::from(is_for_guests)]
            .get()
            .copied()
            .unwrap_or_default()
    }

    /// Where memory may not become executable, every call takes the general path.
    pub fn compile(&'static self, is_for_guests: bool) -> Servers {
        let Library {
            manifest,
            functions,
            ..
        } = self.library;
        let (board, mut permits, calls) = (self.board, self.permits, self.calls);
        permits.calls_in_registers &= !is_for_guests;
        let setting = Setting {
            manifest,
            functions,
            permits,
            board,
            calls,
            desk: DESK.with(|desk| thread_offset(desk)),
            is_for_guests,
        };
        // SAFETY: whoever has made the `Library` vouches for its manifest. This crate is always part of an executable,
        // whose TLS is static.
        *self.servers[usize::from(is_for_guests)]
            .get_or_init(|| unsafe { Servers::compile(self, setting) }.unwrap_or_default())
    }

    pub fn work(&'static self, id: Thread, channel: Arc<Channel>) {
        self.lock()
            .desks
            .insert(id, OthersDesk(DESK.with(ptr::from_ref)));
        WORKER.with(|worker| {
            worker.begin(id);
            worker.adopt(Some(channel));
            let _ = worker.exchange(self, &mut Vec::new());
            worker.adopt(None);
        });
        let mut shared = self.lock();
        if shared.is_ending {
            // One thread at a time, since their handles may share a parent.
            shared = self
                .wait_until(shared, PATIENCE_TO_END, |now| !now.is_held)
                .0;
            self.hold(&mut shared, true);
            let abandoned = shared.handles.take_abandoned(Some(id));
            drop(shared);
            self.library.close(abandoned);
            shared = self.lock();
            self.hold(&mut shared, false);
        }
        shared.channels.remove(&id);
        shared.desks.remove(&id);
        self.notify(&shared);
    }

    pub(super) fn next_thread(&self) -> Thread {
        self.last_thread.fetch_add(1, Relaxed) + 1
    }

    /// `control` is the socket of a caller in another process.
    pub(super) fn install(
        library: &'static Library,
        control: Option<OwnedFd>,
        permits: Permits,
        calls: &'static AtomicU64,
    ) -> &'static Self {
        let instance = INSTANCE.get_or_init(|| Self::new(library, control, permits, calls));
        instance.compile(false);
        instance
    }

    pub(super) fn new(
        library: &'static Library,
        control: Option<OwnedFd>,
        permits: Permits,
        calls: &'static AtomicU64,
    ) -> Self {
        let board = Board::new()
            .unwrap_or_else(|error| die(&format!("cannot map its table of handles: {error}")));
        let shared = Shared {
            handles: Handles::new(&library.manifest.kinds, board),
            callbacks: Vec::new(),
            scratch: HashMap::new(),
            retained: HashMap::new(),
            homes: HashMap::new(),
            disposals: HashMap::new(),
            reservations: Reservations::default(),
            texts: HashMap::new(),
            surroundings: Surroundings::of_launch(),
            desks: HashMap::new(),
            is_held: false,
            is_ending: false,
            waiting: 0,
            control: control.map(Arc::new),
            channels: HashMap::new(),
        };
        Self {
            library,
            board,
            permits,
            calls,
            servers: Default::default(),
            before_reply: OnceLock::new(),
            last_thread: AtomicUsize::new(0),
            shared: Mutex::new(shared),
            changed: Condvar::new(),
        }
    }
}
