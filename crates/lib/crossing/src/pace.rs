//! Decides for how long a thread spins before it sleeps, when it waits for a thread of another process.
//!
//! Spinning is far faster than sleeping while the other thread runs, and a pure loss while that one waits for a
//! processor. No thread can see which it is. But a thread that runs takes a message up at once, so one that has not is
//! taken for absent. After each such miss, a thread sleeps without spinning for twice as many waits as after the last.

use std::arch::x86_64::_rdtsc;
use std::hint;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

/// In ticks of the TSC, which has about this many in a microsecond. A domain would read any other clock by a system
/// call.
const MICROSECOND: u64 = 2500;
/// A little more than sleeping and waking would cost.
const SPIN: u64 = 50 * MICROSECOND;
/// A thread that spins takes a message up within this time.
const TAKING_UP: u64 = 2 * MICROSECOND;
const MAX_DOUBLINGS: u32 = 10;
/// So many waits that end without sleeping make up for one miss.
const HITS_TO_FORGIVE: u32 = 4;

/// One party's record of its waits. Only one thread uses it at a time.
#[derive(Default)]
pub struct Pace {
    /// In units of `HITS_TO_FORGIVE`.
    misses: AtomicU32,
    waits_to_skip: AtomicU32,
}

fn now() -> u64 {
    // SAFETY: RDTSC has no precondition.
    unsafe { _rdtsc() }
}

impl Pace {
    /// Spins until the turn has come, for as long as that promises to be faster than sleeping. A thread that had to be
    /// woken takes longer to take a message up, and unless somebody spins until it has, both would sleep at each turn
    /// for good.
    #[inline]
    pub fn spin(
        &self,
        is_woken: bool,
        has_come: impl Fn() -> bool,
        has_taken_up: impl Fn() -> bool,
    ) {
        if let Some(left) = self.waits_to_skip.load(Relaxed).checked_sub(1) {
            return self.waits_to_skip.store(left, Relaxed);
        }
        let (started, misses) = (now(), self.misses.load(Relaxed));
        let mut patience = if is_woken { SPIN } else { TAKING_UP };
        while !has_come() {
            hint::spin_loop();
            if now().wrapping_sub(started) < patience {
                continue;
            }
            if !has_taken_up() && !has_come() {
                let misses = (misses + HITS_TO_FORGIVE).min(MAX_DOUBLINGS * HITS_TO_FORGIVE);
                self.misses.store(misses, Relaxed);
                return self
                    .waits_to_skip
                    .store((1 << (misses / HITS_TO_FORGIVE)) - 2, Relaxed);
            }
            if std::mem::replace(&mut patience, SPIN) == SPIN {
                return;
            }
        }
        self.misses.store(misses.saturating_sub(1), Relaxed);
    }
}
