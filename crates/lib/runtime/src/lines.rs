//! Each thread's *line* to each library: its channel, and what compiled code needs to know of that.
//!
//! A word of the thread's TLS is 0 while a call uses the line, or while there is none. A signal handler that calls the
//! library then gets a spare channel. A handler can come between any two steps here, and its call is over when they go
//! on.

use std::arch::{asm, global_asm};
use std::cell::Cell;
use std::ffi::c_void;
use std::mem::offset_of;
use std::ptr;
use std::sync::LazyLock;
use std::sync::atomic::{Ordering, compiler_fence};

use louver_compiler::caller;
use louver_crossing::channel::Channel;
use louver_crossing::keys::{self, MAX_DOMAINS};

use crate::surroundings::Variables;

/// In place of a count of the locale's changes, which has 32 bits.
const UNTOLD: u64 = u64::MAX;

#[repr(C)]
pub struct Line {
    compiled: caller::Line,
    channel: Cell<Option<Box<Channel>>>,
    spare: Cell<Option<Box<Channel>>>,
    /// As the library was last told on this line.
    pub variables: Cell<Option<Box<Variables>>>,
}

type Lines = [Line; MAX_DOMAINS];

#[repr(C)]
struct Block {
    lines: Cell<*mut Lines>,
    free: [Cell<u32>; MAX_DOMAINS],
}

// Compiled code needs one offset for all threads, which only static TLS has. Rust's own thread-locals are also gone
// when `atexit` handlers call a library.
global_asm!(
    ".pushsection .tbss, \"awT\", @nobits",
    ".globl louver_thread_block",
    ".hidden louver_thread_block",
    ".balign 8",
    "louver_thread_block: .zero {size}",
    ".popsection",
    size = const size_of::<Block>(),
);

/// Its destructor ends a thread's lines. Without it they would only leak.
static KEY: LazyLock<Option<libc::pthread_key_t>> = LazyLock::new(|| {
    let mut key = 0;
    // SAFETY: `key` is a local to write to. The destructor must stay valid for as long as threads may end, and the
    // runtime is never unloaded.
    (unsafe { libc::pthread_key_create(&mut key, Some(end_lines)) } == 0).then_some(key)
});

#[inline]
fn block() -> &'static Block {
    let address: usize;
    // SAFETY: the loader has put the block's offset from the FS base in the GOT, and the word at that base holds the
    // base. Zeros are a valid block. It lasts as long as the thread, and no reference to it can be sent to another.
    unsafe {
        asm!("mov {0}, fs:0", "add {0}, [rip + louver_thread_block@gottpoff]",
            out(reg) address, options(pure, nomem, nostack));
        &*ptr::with_exposed_provenance(address)
    }
}

extern "C" fn end_lines(_: *mut c_void) {
    block().free.iter().for_each(|word| word.set(0));
    compiler_fence(Ordering::SeqCst);
    // SAFETY: the key has a value only once `line` has stored a box in the block, whose one owner that is. The thread
    // is ending, so no call of its own is using a line.
    drop(unsafe { Box::from_raw(block().lines.replace(ptr::null_mut())) });
}

/// The offsets that compiled code needs for the library of that index: of its `free` word and of the pointer to the
/// lines from the FS base, and of its line among those.
pub fn offsets(index: usize) -> [i32; 3] {
    let line = index * size_of::<Line>() + offset_of!(Line, compiled);
    [
        louver_compiler::thread_offset(&block().free[index]),
        louver_compiler::thread_offset(&block().lines),
        line as i32,
    ]
}

#[cold]
fn make_lines() {
    let new = |_| Line {
        compiled: caller::Line {
            message: Cell::new(ptr::null_mut()),
            locale_changes: Cell::new(UNTOLD),
            slot: Cell::new(0),
        },
        channel: Cell::new(None),
        spare: Cell::new(None),
        variables: Cell::new(None),
    };
    let _blocked = crate::link::SignalsBlocked::new();
    if block().lines.get().is_null() {
        block()
            .lines
            .set(Box::into_raw(Box::new(std::array::from_fn(new))));
        // SAFETY: the key is never deleted, and its destructor ignores the value.
        KEY.map(|key| unsafe { libc::pthread_setspecific(key, block().lines.get().cast()) });
    }
}

#[inline]
pub fn line(index: usize) -> &'static Line {
    if block().lines.get().is_null() {
        make_lines();
    }
    // SAFETY: the block owns the lines until the thread ends, and no reference to one can be sent to another thread.
    unsafe { &(*block().lines.get())[index] }
}

fn set_free(index: usize, word: u32) {
    compiler_fence(Ordering::SeqCst);
    block().free[index].set(word);
    compiler_fence(Ordering::SeqCst);
}

/// Shows the line as in use during `work`, so that a signal handler's call takes the general path.
pub fn reserving<T>(index: usize, work: impl FnOnce() -> T) -> T {
    let word = block().free[index].get();
    set_free(index, 0);
    let result = work();
    set_free(index, word);
    result
}

/// Takes a channel of this thread's that no call is using, if it has one.
pub fn take(index: usize) -> Option<Box<Channel>> {
    if block().free[index].get() == 0 {
        return line(index).spare.take();
    }
    take_over(index)
}

/// Takes the channel of the line itself, for the call that has been using that.
pub fn take_over(index: usize) -> Option<Box<Channel>> {
    set_free(index, 0);
    line(index).channel.take()
}

pub fn put(index: usize, channel: Box<Channel>) {
    let line = line(index);
    if block().free[index].get() == 0 && line.with_channel(|_| ()).is_some() {
        return line.spare.set(Some(channel));
    }
    let (message, slot) = (
        channel.data(),
        channel
            .keyed()
            .map_or(1, |it| keys::slot_offset(it.slot) as u32),
    );
    let other = line.channel.replace(Some(channel));
    set_free(index, 0);
    if line.compiled.message.replace(message) != message {
        line.forget_surroundings();
    }
    line.compiled.slot.set(slot);
    set_free(index, slot);
    if other.is_some() {
        line.spare.set(other);
    }
}

/// In the child of a fork, which lacks the mappings of channels to another process.
pub fn forget_channels(index: usize) {
    std::mem::forget((take_over(index), line(index).spare.take()));
    line(index).forget_surroundings();
}

impl Line {
    #[inline]
    pub fn with_channel<T>(&self, work: impl FnOnce(&Channel) -> T) -> Option<T> {
        // SAFETY: the channel must stay during `work`. A call that has the line is the only one to take it out, since a
        // signal handler's finds the line in use.
        unsafe { &*self.channel.as_ptr() }.as_deref().map(work)
    }

    /// Has the next call take the general path, which tells the library of the caller's surroundings.
    pub fn forget_surroundings(&self) {
        self.compiled.locale_changes.set(UNTOLD);
    }
}

/// Lets compiled calls follow one that has just told the library of these surroundings, if that has used the line
/// itself.
pub fn note_surroundings(index: usize, locale_changes: u32, variables: Option<Box<Variables>>) {
    if block().free[index].get() != 0 {
        let line = line(index);
        line.variables.set(variables);
        line.compiled.locale_changes.set(locale_changes.into());
    }
}
