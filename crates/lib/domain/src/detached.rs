//! An instance of a library with no process, thread or channel around it: a message goes in, and its reply comes out.
//!
//! It checks and serves a call exactly as under any back end, so tests and the fuzzer of a hostile caller's messages
//! use it. The library must not call back, since there is no caller to answer.

use std::sync::atomic::AtomicU64;

use louver_marshal::handles::Handles;

use crate::instance::{Instance, Worker};
use crate::{Library, call};

pub struct Detached {
    instance: &'static Instance,
    worker: Worker,
}

impl Detached {
    pub fn new(library: &'static Library) -> Self {
        static CALLS: AtomicU64 = AtomicU64::new(0);
        Self {
            instance: Box::leak(Box::new(Instance::new(library, None, &CALLS))),
            worker: Worker::default(),
        }
    }

    /// `call` is a message without its tag.
    pub fn serve(&self, call: &[u8]) -> Vec<u8> {
        let mut reply = Vec::new();
        call::serve(self.instance, &self.worker, call, &mut reply);
        reply
    }

    /// Closes the handles that are still open, as at a caller's end, and is then ready for a new caller.
    pub fn end_caller(&self) {
        let library = self.instance.library;
        let abandoned = self.instance.lock().handles.take_abandoned(None);
        library.close(abandoned);
        let mut shared = self.instance.lock();
        assert_eq!(shared.running, 0, "a call has not left");
        shared.handles = Handles::new(&library.manifest.kinds);
        shared.homes.clear();
        shared.callbacks.clear();
        self.worker.releases.take();
    }
}
