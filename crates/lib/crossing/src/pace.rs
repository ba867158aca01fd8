//! Decides for how long a thread spins before it sleeps, when it waits for a thread of another process.
//!
//! Spinning is far faster than sleeping while the other thread runs, and a pure loss while that one waits for a processor.
//! No thread can see which it is. But a thread that runs takes a message up at once, so one that has not is taken for
//! absent. After each such miss, a thread sleeps without spinning for twice as many waits as after the last.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// About what sleeping and waking would cost.
pub const SPIN: Duration = Duration::from_micros(50);
/// A thread that spins takes a message up within this time.
const TAKING_UP: Duration = Duration::from_micros(2);
const MAX_DOUBLINGS: u32 = 10;
/// So many waits that end without sleeping make up for one miss.
const HITS_TO_FORGIVE: u32 = 16;

/// One party's record of its waits. Only one thread uses it at a time.
#[derive(Default)]
pub struct Pace {
    /// In units of `HITS_TO_FORGIVE`.
    misses: AtomicU32,
    waits_to_skip: AtomicU32,
}

impl Pace {
    /// For how long to spin while the other thread has not taken the message up. One that had to be woken takes longer, and
    /// unless somebody spins until it has, both would sleep at each turn for good.
    pub fn patience(&self, is_woken: bool) -> Duration {
        match self.waits_to_skip.load(Relaxed).checked_sub(1) {
            _ if !is_woken => TAKING_UP,
            Some(left) => {
                self.waits_to_skip.store(left, Relaxed);
                Duration::ZERO
            }
            None => SPIN,
        }
    }

    pub fn hit(&self) {
        self.misses
            .store(self.misses.load(Relaxed).saturating_sub(1), Relaxed);
    }

    pub fn miss(&self) {
        let misses =
            (self.misses.load(Relaxed) + HITS_TO_FORGIVE).min(MAX_DOUBLINGS * HITS_TO_FORGIVE);
        self.misses.store(misses, Relaxed);
        self.waits_to_skip
            .store((1 << (misses / HITS_TO_FORGIVE)) - 2, Relaxed);
    }
}
