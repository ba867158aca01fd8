//! Keeps the program from using the descriptors of the cell's monitor, with which it shares a process and so a table.
//!
//! Those that last, such as KVM's, are *marked*, and no call of the program's may name them. A new one is not marked
//! yet, and Linux gives it the lowest free number, which such a call could be naming already. So the monitor opens a
//! file only while it holds a `SoleUse`, when no thread is in a call that takes a descriptor or a path.

use std::io::Result;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use louver_sys::errno;
use rustix::fs::{Mode, OFlags, open};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::interrupts::{Control, KICK};
use crate::{Cell, ends, lock};

/// Out of the way of select's, if the limit allows.
const USUAL_START: u64 = 1024;
const WORDS: usize = 1024;

pub struct Descriptors {
    marked: [AtomicU64; WORDS],
    is_wanted: AtomicBool,
    sole_use: Mutex<()>,
}

pub struct SoleUse<'a> {
    descriptors: &'a Descriptors,
    plugs: Vec<OwnedFd>,
    _turn: MutexGuard<'a, ()>,
}

impl SoleUse<'_> {
    /// Fills descriptor 2 if it is closed, or a library's file could get that number, and the monitor's messages with
    /// it.
    fn plug_standard_error(&mut self) -> Result<()> {
        while rustix::io::fcntl_getfd(rustix::stdio::stderr()).is_err() {
            (self.plugs).push(open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?);
        }
        Ok(())
    }
}

impl Drop for SoleUse<'_> {
    fn drop(&mut self) {
        self.plugs.clear();
        self.descriptors.is_wanted.store(false, SeqCst);
    }
}

impl Descriptors {
    pub fn new() -> Self {
        Self {
            marked: [const { AtomicU64::new(0) }; WORDS],
            is_wanted: AtomicBool::new(false),
            sole_use: Mutex::new(()),
        }
    }

    /// The kernel ignores the upper half of a descriptor's argument.
    pub fn is_monitors(&self, argument: u64) -> bool {
        let word = self.marked.get(argument as u32 as usize / 64);
        word.is_some_and(|word| word.load(SeqCst) & 1 << (argument % 64) != 0)
    }

    pub fn all_marked(&self) -> impl Iterator<Item = u64> {
        let words = (0..WORDS).filter(|word| self.marked[*word].load(SeqCst) != 0);
        (words.flat_map(|word| 64 * word as u64..64 * (word as u64 + 1)))
            .filter(|it| self.is_monitors(*it))
    }

    /// Returns a marked copy, which is the caller's. It is never to be closed but by `close`.
    #[allow(unsafe_code)]
    pub fn keep(&self, file: &impl AsRawFd) -> Result<RawFd> {
        let limit = getrlimit(Resource::Nofile);
        setrlimit(
            Resource::Nofile,
            Rlimit {
                current: limit.maximum,
                ..limit
            },
        )?;
        let start = USUAL_START.min(limit.maximum.unwrap_or(u64::MAX) / 2);
        // SAFETY: the descriptor must stay open while it is borrowed. `file` owns it, and outlives this call.
        let file = unsafe { BorrowedFd::borrow_raw(file.as_raw_fd()) };
        let copy = rustix::io::fcntl_dupfd_cloexec(file, start as RawFd);
        // Only the program itself can make this fail, by lowering the limit meanwhile.
        let _ = setrlimit(Resource::Nofile, limit);
        let copy = copy?;
        let number = copy.as_raw_fd() as usize;
        let word = self.marked.get(number / 64).ok_or(errno(libc::EMFILE))?;
        word.fetch_or(1 << (number % 64), SeqCst);
        Ok(copy.into_raw_fd())
    }

    /// Closes a descriptor from `keep`. Do so only in the new child of a fork: a child of a vfork would still have it,
    /// and shares the marks.
    #[allow(unsafe_code)]
    pub fn close(&self, number: RawFd) {
        // SAFETY: nothing may use or close the number afterwards. Each caller passes one from `keep` that has no owner,
        // or whose owner it forgets without dropping.
        unsafe { libc::close(number) };
        if let Some(word) = self.marked.get(number as usize / 64) {
            word.fetch_and(!(1 << (number % 64)), SeqCst);
        }
    }

    /// Runs a call of the program's while the monitor opens no file. `work` must check the call's descriptors itself.
    pub fn with_use<T>(&self, control: &Control, work: impl FnOnce() -> T) -> T {
        control.uses_descriptors.store(true, SeqCst);
        while self.is_wanted.load(SeqCst) {
            control.uses_descriptors.store(false, SeqCst);
            let _turn = lock(&self.sole_use);
            control.uses_descriptors.store(true, SeqCst);
        }
        let result = work();
        control.uses_descriptors.store(false, SeqCst);
        result
    }
}

impl Cell {
    /// Waits until no thread is in a call on descriptors. Calls that are blocked in one go on afterwards.
    pub fn take_descriptors(&self) -> SoleUse<'_> {
        let mut sole = SoleUse {
            descriptors: &self.descriptors,
            plugs: Vec::new(),
            _turn: lock(&self.descriptors.sole_use),
        };
        self.descriptors.is_wanted.store(true, SeqCst);
        loop {
            let threads = lock(&self.threads);
            let busy = threads.iter().filter(|it| it.uses_descriptors.load(SeqCst));
            if busy.map(|thread| thread.send(KICK)).count() == 0 {
                (sole.plug_standard_error()).unwrap_or_else(|error| ends::abandon(error));
                return sole;
            }
            drop(threads);
            std::thread::sleep(Duration::from_micros(100));
        }
    }
}
