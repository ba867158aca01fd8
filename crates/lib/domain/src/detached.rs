//! An instance of a library with no process, thread or channel around it: a message goes in, and its reply comes out.
//!
//! It checks and serves a call exactly as under any back end, so tests and the fuzzer of a hostile caller's messages
//! use it. There is no caller to answer, so the library must not call back but by `call_back`, nor give a compiled call
//! a reply that is longer than a channel.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use louver_crossing::Permits;
use louver_crossing::channel::{Channel, ROOM};
use louver_crossing::keys::outcome;
use louver_marshal::frame::Frame;
use louver_marshal::handles::Handles;
use louver_marshal::memory::At;
use louver_marshal::wire::Result;

use crate::callback::try_callback;
use crate::instance::Instance;
use crate::worker::{self, DESK, WORKER, Worker};
use crate::{Library, call};

const TOKEN_SEED: u64 = 0x0123_4567_89ab_cdef;

/// It uses its thread's worker, so a thread has at most one.
pub struct Detached {
    instance: &'static Instance,
}

impl Detached {
    pub fn new(library: &'static Library) -> Self {
        static CALLS: AtomicU64 = AtomicU64::new(0);
        let (channel, _) = Channel::create().expect("a channel");
        WORKER.with(|worker| {
            worker.begin(1);
            worker.adopt(Some(channel.into()));
        });
        let instance = Instance::new(library, None, Permits::default(), &CALLS);
        let detached = Self {
            instance: Box::leak(Box::new(instance)),
        };
        detached.end_caller();
        detached
    }

    /// Serves the arguments in a message by the compiled code of that entry, and returns all that the caller could then
    /// see in its channel. None if the call is declined.
    pub fn serve_compiled(&self, entry: usize, arguments: &[u8]) -> Option<Vec<u8>> {
        let is_hindered = self.instance.board.hindrances.load(Relaxed) != 0;
        let channel = WORKER.with(Worker::channel).filter(|_| !is_hindered)?;
        // SAFETY: a channel has `ROOM` bytes there, and no other party has this one.
        let message = unsafe { At::new(channel.data().expose_provenance() as u64) };
        message.clear(ROOM);
        message.write(arguments.get(..arguments.len().min(ROOM))?);
        channel.reset();
        DESK.with(|desk| desk.is_stale.store(false, Relaxed));
        // SAFETY: `new` has filled this thread's desk in, and its permits allow no call in registers.
        let (outcome, _) = unsafe { self.instance.compile(false).serve(entry as u32) };
        (u64::from(outcome) != outcome::DECLINED).then(|| message.bytes(ROOM).into())
    }

    /// `call` is a message without its tag.
    pub fn serve(&self, call: &[u8]) -> Vec<u8> {
        let mut reply = Vec::new();
        WORKER.with(|worker| {
            // An `output` then finds that its caller has gone, and does not wait for it.
            let channel = worker.adopt(None);
            call::serve(self.instance, worker, call, &mut reply);
            worker.adopt(channel);
        });
        reply
    }

    /// Makes a callback of that kind as the library would. `answer` gets its message, and may make calls meanwhile.
    pub fn call_back(
        &self,
        kind: usize,
        frame: &mut Frame,
        answer: impl FnOnce(&[u8]) -> Vec<u8>,
    ) -> Result<()> {
        let exchange = |message: &mut Vec<u8>| {
            *message = answer(message);
            Ok(())
        };
        WORKER.with(|worker| try_callback(self.instance, worker, frame, (kind, 1), exchange))
    }

    pub fn newest_token(&self) -> Option<u64> {
        self.instance.lock().handles.newest()
    }

    /// Closes the handles that are still open, as at a caller's end, and is then ready for a new caller. Each caller
    /// gets the same tokens.
    pub fn end_caller(&self) {
        let library = self.instance.library;
        for held in WORKER.with(|worker| worker.held.take()) {
            self.instance.lock().handles.release(held);
        }
        let abandoned = self.instance.lock().handles.take_abandoned(None);
        library.close(abandoned);
        let mut shared = self.instance.lock();
        assert_eq!(worker::depth(), 0, "a call has not left");
        shared.handles =
            Handles::with_seed(&library.manifest.kinds, self.instance.board, TOKEN_SEED);
        shared.homes.clear();
        shared.callbacks.clear();
        shared.disposals.clear();
        shared.texts.clear();
        shared.reservations.end_all(self.instance);
        WORKER.with(|worker| worker.releases.take());
    }
}
