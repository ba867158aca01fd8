//! Passes the daemon's wishes, to swap pages out or to leave a cache class, from the worker's main thread to a
//! launch's.
//!
//! The launch's thread may be blocked in `waitpid`, where only a tracee can wake it. So the main thread leaves the wish
//! here, and sends SIGSTOP to one of the ghost's threads, the *bell*. The launch discards that signal.

use std::collections::HashSet;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use louver_protocol::line::lock;
use louver_sys::trace::tracee::Tracee;

use super::guest::Guest;
use crate::orders::Wish;

const TIME_FOR_LAST_WORDS: Duration = Duration::from_secs(1);

pub struct Pressure {
    pub guest: Arc<Guest>,
    /// How many pages the launch is to swap out.
    pub pages: AtomicU64,
    /// The parties (groups of its processes) that are to leave their cache classes.
    pub parties: Mutex<HashSet<u64>>,
    /// A thread whose stop wakes the launch.
    pub bell: AtomicI32,
    evicted: OnceLock<Instant>,
}

impl Pressure {
    pub fn new(guest: Arc<Guest>) -> Self {
        Self {
            guest,
            pages: 0.into(),
            parties: Mutex::default(),
            bell: 0.into(),
            evicted: OnceLock::new(),
        }
    }

    fn evict(&self) {
        self.guest
            .fail("it has kept its part of the cache for too long while others waited".into());
        // The launch may be writing to a proxy that does not read.
        if self.evicted.get_or_init(Instant::now).elapsed() > TIME_FOR_LAST_WORDS {
            self.guest.hang_up();
        }
    }

    pub fn apply(&self, wish: Wish) {
        if matches!(wish, Wish::Evict(_)) {
            self.evict();
        }
        match wish {
            Wish::Squeeze(pages) => self.pages.store(pages, SeqCst),
            Wish::Leave(party) | Wish::Evict(party) => _ = lock(&self.parties).insert(party),
        }
        // The launch drops this signal. If the id is stale, so does any other.
        Some(self.bell.load(SeqCst))
            .filter(|id| *id > 0)
            .into_iter()
            .for_each(|id| Tracee(id).signal(libc::SIGSTOP));
    }
}
