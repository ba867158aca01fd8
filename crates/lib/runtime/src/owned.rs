//! A lock whose one word names the thread that holds it. A signal handler can so tell that it has interrupted the
//! holder, and would wait for ever. Each call that lends takes such a lock, so it costs one locked instruction and no
//! more.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;
use std::{arch, hint, thread};

/// A holder is done within a microsecond, unless it has lost its processor or is forking.
const SPINS: usize = 1000;
const BETWEEN_LOOKS: Duration = Duration::from_micros(50);

#[derive(Default)]
pub struct Owned<T> {
    /// 0 while it is free.
    holder: AtomicUsize,
    value: UnsafeCell<T>,
}

// SAFETY: only a `Guard` reaches the value, and `holder` lets one exist at a time.
unsafe impl<T: Send> Sync for Owned<T> {}

pub struct Guard<'a, T>(&'a Owned<T>, PhantomData<*mut T>);

/// It is the same in the child of a fork.
#[inline]
fn this_thread() -> usize {
    let address;
    // SAFETY: the ABI has a thread's own address in the first word at its FS base.
    unsafe { arch::asm!("mov {}, fs:0", out(reg) address, options(pure, nomem, nostack)) };
    address
}

impl<T> Owned<T> {
    #[inline]
    fn take(&self) -> bool {
        (self
            .holder
            .compare_exchange(0, this_thread(), Acquire, Relaxed))
        .is_ok()
    }

    #[cold]
    fn wait_and_take(&self) {
        let errno = louver_marshal::frame::errno();
        for looks in 0.. {
            if self.holder.load(Relaxed) == 0 && self.take() {
                break;
            } else if looks < SPINS {
                hint::spin_loop();
            } else {
                thread::sleep(BETWEEN_LOOKS);
            }
        }
        louver_marshal::frame::set_errno(errno);
    }

    #[inline]
    pub fn lock(&self) -> Guard<'_, T> {
        if !self.take() {
            self.wait_and_take();
        }
        Guard(self, PhantomData)
    }

    pub fn is_held_by_this_thread(&self) -> bool {
        self.holder.load(Relaxed) == this_thread()
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: this is the only guard.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only guard, and it is borrowed mutably.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.0.holder.store(0, Release);
    }
}
