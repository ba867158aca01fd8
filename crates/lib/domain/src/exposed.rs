//! A heap for the blocks that a library allocates for its caller to use in place, if its manifest has an `exposed`
//! allocator. It lies in a part of the domain (the library's memory in the caller's process) that the program can write
//! too. `louver-host`'s `malloc` takes from it while `wanted` says so.
//!
//! The record of which blocks are in use stays in the library's private memory, so a stray write of the program's
//! spoils only the blocks themselves.

use std::cell::Cell;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::{LazyLock, Mutex, MutexGuard};

const SMALLEST: u64 = 16;

/// A block's size is a power of two, and it is reused only for that size.
#[derive(Default)]
struct Books {
    used: u64,
    sizes: HashMap<u64, u64>,
    free: HashMap<u64, Vec<u64>>,
}

thread_local! {
    static IS_WANTED: Cell<bool> = const { Cell::new(false) };
}

fn books() -> MutexGuard<'static, Books> {
    static BOOKS: LazyLock<Mutex<Books>> = LazyLock::new(Mutex::default);
    louver_sys::lock(&BOOKS)
}

fn heap() -> Range<u64> {
    let slice = louver_crossing::keys::slice(crate::keyed::domain());
    slice + louver_crossing::keys::EXPOSED.start..slice + louver_crossing::keys::EXPOSED.end
}

/// Runs `work`, during which `malloc` on this thread gives exposed blocks if `is_wanted`, and private ones if not.
pub fn wanted<T>(is_wanted: bool, work: impl FnOnce() -> T) -> T {
    let before = IS_WANTED.replace(is_wanted);
    let result = work();
    IS_WANTED.set(before);
    result
}

pub fn is_wanted() -> bool {
    IS_WANTED.get()
}

pub fn contains(address: u64) -> bool {
    heap().contains(&address)
}

pub fn allocate(size: u64) -> Option<u64> {
    let size = size.max(SMALLEST).checked_next_power_of_two()?;
    wanted(false, || {
        let books = &mut *books();
        let address = books.free.get_mut(&size).and_then(Vec::pop).or_else(|| {
            let start = heap().start + books.used;
            (size <= heap().end - start)
                .then(|| books.used += size)
                .map(|()| start)
        })?;
        books.sizes.insert(address, size);
        Some(address)
    })
}

/// The size of the block at that address, or 0 if none is allocated there.
pub fn size_of(address: u64) -> u64 {
    wanted(false, || books().sizes.get(&address).copied().unwrap_or(0))
}

pub fn free(address: u64) {
    wanted(false, || {
        let books = &mut *books();
        if let Some(size) = books.sizes.remove(&address) {
            books.free.entry(size).or_default().push(address);
        }
    });
}
