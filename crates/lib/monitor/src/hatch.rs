//! The broker's end of each *hatch*: a channel on which a protected library asks for a system call on files, without a
//! stop in the monitor. Each has a thread of its own in the *broker*, the process that holds the library's descriptors,
//! so a slow call holds up no other. `louver_crossing::files` has the messages.

use std::io::{self, Result};
use std::os::fd::IntoRawFd;
use std::os::unix::thread::JoinHandleExt;
use std::sync::{Arc, PoisonError, RwLock, RwLockWriteGuard, TryLockError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use louver_crossing::channel::{Channel, Party};
use louver_crossing::files::{Words, lay_out};
use louver_sys::errno;

const MAX_HATCHES: usize = 64;
const STACK_SIZE: usize = 1 << 18;

pub type BeforeAnswer = Arc<dyn Fn() + Send + Sync>;

pub struct Hatches {
    /// Each thread holds it for the length of a call, and makes none once it is false.
    are_open: Arc<RwLock<bool>>,
    threads: Vec<JoinHandle<()>>,
    before_answer: BeforeAnswer,
}

/// Makes the call in the channel, and returns its result or its negative errno.
#[allow(unsafe_code)]
fn perform(message: *mut u8) -> i64 {
    // SAFETY: a channel has room for the words. Only this copy of them is used.
    let mut words = unsafe { message.cast::<Words>().read_volatile() };
    let Some(parcels) = lay_out(words) else {
        return -i64::from(libc::ENOSYS);
    };
    for (word, parcel) in words[1..].iter_mut().zip(parcels) {
        *word = parcel.map_or(*word, |it| {
            message.wrapping_add(it.offset).expose_provenance() as u64
        });
    }
    let [number, a, b, c, d, e, f] = words;
    // SAFETY: the call must write only to memory that is meant for it. `lay_out` knows it, and each of its pointers
    // that is not null now leads to enough room in the channel. The kernel reads no more of a path than its parcel has.
    match unsafe { libc::syscall(number as i64, a, b, c, d, e, f) } {
        -1 => -i64::from(
            io::Error::last_os_error()
                .raw_os_error()
                .unwrap_or(libc::EIO),
        ),
        result => result,
    }
}

#[allow(unsafe_code)]
fn serve(channel: &Channel, are_open: &RwLock<bool>, before_answer: &BeforeAnswer) {
    while channel.wait(Party::Library, None).is_ok() {
        let Some(_open) = are_open.read().ok().filter(|it| **it) else {
            return;
        };
        let result = perform(channel.data());
        before_answer();
        // SAFETY: a channel's message is aligned, and has room for a word.
        unsafe { channel.data().cast::<i64>().write_volatile(result) };
        let _ = channel.pass(Party::Library, 0);
    }
}

impl Hatches {
    pub fn new(before_answer: BeforeAnswer) -> Self {
        Self {
            are_open: Arc::new(true.into()),
            threads: Vec::new(),
            before_answer,
        }
    }

    /// Returns a descriptor of its memory, which the library maps and then closes.
    pub fn open(&mut self) -> Result<u64> {
        if self.threads.len() == MAX_HATCHES {
            return Err(errno(libc::EMFILE));
        }
        let (channel, file) = Channel::create()?;
        let (are_open, before_answer) = (self.are_open.clone(), self.before_answer.clone());
        let thread = thread::Builder::new()
            .stack_size(STACK_SIZE)
            .spawn(move || serve(&channel, &are_open, &before_answer))?;
        self.threads.push(thread);
        Ok(file.into_raw_fd() as u64)
    }

    /// Waits for the calls that are under way, and lets none start until the result is dropped.
    pub fn pause(&self) -> RwLockWriteGuard<'_, bool> {
        self.are_open
            .write()
            .unwrap_or_else(PoisonError::into_inner)
    }
}

/// A program that is killed may have left a write under way, which must not land after its locks have passed on. One
/// that waits, as for room in a pipe, is interrupted.
impl Drop for Hatches {
    #[allow(unsafe_code)]
    fn drop(&mut self) {
        extern "C" fn interrupt(_: i32) {}
        // SAFETY: zeros are a valid `sigaction`, one without SA_RESTART, and the handler does nothing.
        unsafe {
            let action = libc::sigaction {
                sa_sigaction: interrupt as *const () as usize,
                ..std::mem::zeroed()
            };
            libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut());
        }
        while let Err(TryLockError::WouldBlock) =
            self.are_open.try_write().map(|mut it| *it = false)
        {
            for thread in &self.threads {
                // SAFETY: the thread's id is valid, since it has been neither joined nor detached.
                unsafe { libc::pthread_kill(thread.as_pthread_t(), libc::SIGUSR1) };
            }
            thread::sleep(Duration::from_millis(1));
        }
    }
}
