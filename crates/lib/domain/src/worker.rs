//! A *worker*: the thread of an instance that stands for one thread of its caller. It waits for messages on its
//! channel, and has each call served, by compiled code or by the general path. A callback waits for its answer in the
//! same loop, so the calls that it makes nest.

use std::cell::{Cell, RefCell};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};

use louver_compiler::callee::{Desk, Servers};
use louver_crossing::channel::{Channel, Closed, Party};
use louver_crossing::keys::outcome;
use louver_manifest::Callback;
use louver_marshal::board::{Thread, Turn};
use louver_marshal::handles::{Release as EndOfLoans, Use};
use louver_marshal::wire::tag;

use crate::instance::Instance;
use crate::introductions::own_seat;
use crate::stdio::Printed;
use crate::{call, keyed, threads};

/// Past so many, only the general path counts how deep calls nest.
const MAX_COMPILED_DEPTH: u32 = 16;

#[derive(Default)]
pub struct Worker {
    /// The callbacks that are under way on this thread, between its calls.
    pub callbacks: RefCell<Vec<&'static Callback>>,
    /// The results that last until one of those returns, oldest first.
    pub borrowed: RefCell<Vec<u64>>,
    /// The handles whose turns it `holds` between calls.
    pub held: RefCell<Vec<Use<'static>>>,
    /// The handles whose loans have ended, of which the next message tells the caller.
    pub releases: RefCell<Vec<EndOfLoans>>,
    /// Why the reply to the compiled call at hand is lost.
    pub failure: Cell<Option<String>>,
    /// The general path's reply to that call, until it is sent.
    pub reply: Cell<Vec<u8>>,
    /// The locale that this thread was last given.
    pub locale: Cell<Option<usize>>,
    pub printed: RefCell<Printed>,
    channel: RefCell<Option<Arc<Channel>>>,
    stack_top: Cell<usize>,
}

thread_local! {
    pub static WORKER: Worker = Worker::default();
    pub static DESK: Desk = const {
        Desk {
            message: Cell::new(ptr::null_mut()),
end: Cell::new(0),
            id: Cell::new(0),
            depth: AtomicU32::new(0),
            has_news: Cell::new(false),
            is_stale: AtomicBool::new(true),
            is_entering: AtomicBool::new(false),
        }
    };
    /// Whether a gate may start a compiled call on this thread's slot, the next time that it is suspended.
    pub static TAKES_DIRECT_CALLS: Cell<bool> = const { Cell::new(false) };
}

/// This thread's number among the instance's workers.
#[inline]
pub fn id() -> Thread {
    DESK.with(|desk| Turn::thread_of(desk.id.get()))
}

/// How many calls are under way on this thread.
pub fn depth() -> u32 {
    DESK.with(|desk| desk.depth.load(Relaxed))
}

pub fn change_depth(change: i32) {
    DESK.with(|desk| desk.depth.fetch_add(change.cast_unsigned(), SeqCst));
}

/// Has the general path write the reply to a compiled call that is under way.
pub fn note_news() {
    DESK.with(|desk| desk.has_news.set(true));
}

/// Runs `talk`, which uses the channel in the middle of a call. A call in registers is not counted until then, since it
/// holds its slot and so keeps a fork away.
pub fn within_call<T>(talk: impl FnOnce() -> T) -> T {
    let change = i32::from(depth() == 0);
    let count = |change| own_seat().inspect(|(_, slot)| keyed::count_talks(*slot, change));
    change_depth(change);
    count(1);
    let result = talk();
    count(-1);
    change_depth(-change);
    note_news();
    result
}

fn stack_pointer() -> usize {
    let local = 0u8;
    ptr::from_ref(std::hint::black_box(&local)).addr()
}

fn trim(buffer: &mut Vec<u8>) {
    if buffer.capacity() > 1 << 20 {
        *buffer = Vec::new();
    }
}

impl Worker {
    pub fn begin(&self, id: Thread) {
        self.stack_top.set(stack_pointer());
        DESK.with(|desk| desk.id.set(Turn::of_compiled(id)));
    }

    pub fn has_caller(&self) -> bool {
        self.channel.borrow().is_some()
    }

    pub fn channel(&self) -> Option<Arc<Channel>> {
        self.channel.borrow().clone()
    }

    /// Gives this worker a channel, or none, and returns the one that it had.
    pub fn adopt(&self, channel: Option<Arc<Channel>>) -> Option<Arc<Channel>> {
        DESK.with(|desk| {
            desk.message
                .set(channel.as_ref().map_or(ptr::null_mut(), |it| it.data()))
        });
        self.channel.replace(channel)
    }

    fn with_channel<T>(
        &self,
        work: impl FnOnce(&Channel) -> Result<T, Closed>,
    ) -> Result<T, Closed> {
        work(self.channel.borrow().as_ref().ok_or(Closed)?)
    }

    pub fn send(&self, instance: &Instance, message: &[u8]) -> Result<(), Closed> {
        instance.before_reply.get().inspect(|work| work());
        self.with_channel(|channel| channel.send(Party::Library, message, None))
    }

    /// Compiled code knows nothing of what a callback may call, and puts its copies on the stack.
    fn allows_compiled_calls(&self, instance: &Instance) -> bool {
        depth() < MAX_COMPILED_DEPTH
            && self.stack_top.get().abs_diff(stack_pointer()) < threads::STACK_SIZE / 2
            && self
                .callbacks
                .borrow()
                .iter()
                .all(|it| it.may_call(instance.permits.trusts_caller).is_none())
    }

    /// Serves a call that compiled code in another process or domain has written.
    fn serve_compiled(
        &self,
        instance: &'static Instance,
        entry: u32,
        is_allowed: bool,
        servers: Servers,
    ) -> Result<(), Closed> {
        DESK.with(|desk| desk.is_entering.store(true, SeqCst));
        let (outcome, errno) = match is_allowed && instance.board.hindrances.load(SeqCst) == 0 {
            // SAFETY: `begin` and `adopt` have filled the desk in, and neither a guest nor another process has a call
            // in registers.
            true => unsafe { servers.serve(entry) },
            false => (outcome::DECLINED as u32, 0),
        };
        DESK.with(|desk| desk.is_entering.store(false, Release));
        if u64::from(outcome) == outcome::SUSPENDED {
            return Ok(());
        }
        instance.before_reply.get().inspect(|work| work());
        let end = DESK.with(|desk| desk.end.take());
        self.with_channel(|channel| channel.pass_compiled(Party::Library, outcome, errno, end))
    }

    /// Sends a message unless it is empty, and serves the caller until it sends one that is not a request.
    pub fn exchange(
        &self,
        instance: &'static Instance,
        message: &mut Vec<u8>,
    ) -> Result<(), Closed> {
        let (mut request, allows_compiled_calls) =
            (Vec::new(), self.allows_compiled_calls(instance));
        let servers = instance.servers(self.with_channel(|channel| Ok(channel.has_passage()))?);
        loop {
            if !message.is_empty() {
                self.send(instance, message)?;
                message.clear();
            }
            // One large call must not keep its memory for good.
            [&mut *message, &mut request].into_iter().for_each(trim);
            TAKES_DIRECT_CALLS.set(allows_compiled_calls);
            let compiled = self.with_channel(|channel| {
                channel
                    .wait(Party::Library, None)
                    .map(|()| channel.take_compiled())
            });
            TAKES_DIRECT_CALLS.set(false);
            if let Some((entry, _)) = compiled? {
                self.serve_compiled(instance, entry, allows_compiled_calls, servers)?;
                continue;
            }
            self.with_channel(|channel| channel.receive(Party::Library, &mut request, None))?;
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
