//! Holds the program's copies of *loans*: bytes that a library returns by pointer and goes on owning, such as a value
//! in a database. The program cannot read the original, so it gets a copy in a `Pool` of the handle (the library's
//! object) that has lent it. Each copy keeps its address until the pool is cleared, ends in a NUL, and is held once
//! however often it is lent.
//!
//! A scan in one transaction lends a whole database. So past the first few MiB, the copies and their index lie in
//! nameless files, whose pages the kernel can reclaim as it would the database's own.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::Path;
use std::sync::Once;

use rustix::fs::{self, Mode, OFlags};
use rustix::mm::ProtFlags;
use rustix::process::{Resource, getrlimit};

use louver_marshal::memory::At;
use louver_sys::mapping::Mapping;

const MAX_ON_HEAP: usize = 4 << 20;
/// What the allocator and the set spend on each copy.
const HEAP_OVERHEAD: usize = 48;
const CHUNK: usize = 16 << 20;
const WORD: usize = size_of::<u64>();
/// An entry of the index is a hash and an address, which is 0 while the entry is free.
const ENTRY: usize = 2 * WORD;
const FIRST_INDEX: usize = ENTRY << 16;

#[derive(Default)]
pub struct Pool {
    on_heap: HashSet<Box<[u8]>>,
    heap_size: usize,
    spilled: Spill,
}

/// Copies one after another, each behind its length, and a hash table of them with linear probing.
#[derive(Default)]
struct Spill {
    chunks: Vec<Mapping>,
    /// What is free at the end of the last chunk.
    room: usize,
    index: Option<Mapping>,
    count: usize,
    hasher: RandomState,
}

fn at(mapping: &Mapping, offset: usize) -> At {
    // SAFETY: the address must be valid for each access through it. This file keeps within each mapping's size, and
    // drops one only when it is an old index, or when the loans in it have ended.
    unsafe { At::new(mapping.start().expose_provenance() as u64) }.plus(offset)
}

fn map_temporary_file(directory: &Path, size: usize) -> io::Result<Mapping> {
    let file = fs::open(
        directory,
        OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC,
        Mode::RUSR | Mode::WUSR,
    )?;
    // Growing a file past the limit would raise SIGXFSZ.
    let is_too_large = getrlimit(Resource::Fsize)
        .current
        .is_some_and(|limit| limit < size as u64);
    if is_too_large || fs::fstatfs(&file)?.f_type == libc::TMPFS_MAGIC {
        return Err(io::ErrorKind::Unsupported.into());
    }
    // A full disk must show now, and not as SIGBUS in a later store.
    nix::fcntl::posix_fallocate(&file, 0, size as i64)?;
    Mapping::of_file(&file, 0, size, ProtFlags::READ | ProtFlags::WRITE)
}

/// Maps zeroed pages of a nameless file. Where no disk has room it maps memory, which still gives the right result.
fn reclaimable(size: usize) -> io::Result<Mapping> {
    (map_temporary_file(&std::env::temp_dir(), size))
        .or_else(|_| map_temporary_file("/var/tmp".as_ref(), size))
        .or_else(|_| {
static NOTICE: Once = Once::new();
NOTICE.call_once(|| louver_crossing::say(format_args!("copies of what a library has lent stay in memory, since neither TMPDIR nor /var/tmp is on a disk with room")));
Mapping::of_memory(size)})
}

/// The first entry for that hash that is free or that `fits`.
fn probe(index: &Mapping, hash: u64, fits: impl Fn(At) -> bool) -> At {
    let mut offset = (hash as usize).wrapping_mul(ENTRY);
    loop {
        let entry = at(index, offset % index.size());
        let copy = entry.plus(WORD).follow();
        if copy.is_null() || (entry.word() == hash && fits(copy)) {
            return entry;
        }
        offset = offset.wrapping_add(ENTRY);
    }
}

impl Spill {
    /// The index, grown if need be so that it is at most half full with one more entry. So a probe always ends.
    fn index_with_room(&mut self) -> io::Result<&Mapping> {
        let size = self.index.as_ref().map_or(0, Mapping::size);
        if 2 * (self.count + 1) * ENTRY > size {
            let larger = reclaimable(FIRST_INDEX.max(2 * size))?;
            let entries = self
                .index
                .iter()
                .flat_map(|old| (0..size).step_by(ENTRY).map(|offset| at(old, offset)));
            for entry in entries.filter(|it| it.plus(WORD).word() != 0) {
                probe(&larger, entry.word(), |_| false).write(entry.bytes(ENTRY));
            }
            self.index = Some(larger);
        }
        self.index
            .as_ref()
            .ok_or_else(|| io::ErrorKind::OutOfMemory.into())
    }

    fn append(&mut self, bytes: &[u8]) -> io::Result<At> {
        let size = (WORD + bytes.len()).next_multiple_of(WORD);
        if size > self.room {
            self.chunks.push(reclaimable(size.max(CHUNK))?);
            self.room = size.max(CHUNK);
        }
        let chunk = &self.chunks[self.chunks.len() - 1];
        let record = at(chunk, chunk.size() - self.room);
        self.room -= size;
        record.set_word(bytes.len() as u64);
        record.plus(WORD).write(bytes);
        Ok(record)
    }

    fn hold(&mut self, bytes: &[u8]) -> io::Result<u64> {
        let hash = self.hasher.hash_one(bytes);
        let is_same = |record: At| record.plus(WORD).bytes(record.word() as usize) == bytes;
        let entry = probe(self.index_with_room()?, hash, is_same);
        if entry.plus(WORD).word() == 0 {
            entry.plus(WORD).set_word(self.append(bytes)?.address());
            entry.set_word(hash);
            self.count += 1;
        }
        Ok(entry.plus(WORD).follow().plus(WORD).address())
    }
}

impl Pool {
    /// Returns the address of a copy.
    pub fn hold(&mut self, copy: Box<[u8]>) -> io::Result<u64> {
        let address = self
            .on_heap
            .get(&copy)
            .unwrap_or(&copy)
            .as_ptr()
            .expose_provenance() as u64;
        if address == copy.as_ptr().addr() as u64 {
            if self.heap_size > MAX_ON_HEAP {
                return self.spilled.hold(&copy);
            }
            self.heap_size += copy.len() + HEAP_OVERHEAD;
            self.on_heap.insert(copy);
        }
        Ok(address)
    }

    pub fn clear(&mut self) {
        self.on_heap.clear();
        self.heap_size = 0;
        if !self.spilled.chunks.is_empty() {
            self.spilled = Spill::default();
        }
    }

    /// In the child of a fork, which shares the files. It reads what is there, and leaves the rest to its parent.
    pub fn after_fork(&mut self) {
        (self.spilled.room, self.spilled.index, self.spilled.count) = (0, None, 0);
    }
}

#[test]
fn each_copy_stays_and_is_held_once() {
    let mut pool = Pool::default();
    let value = |number: usize| format!("{number:0width$}\0", width = number % 200).into_bytes();
    let mut hold_all =
        || Vec::from_iter((0..200_000).map(|it| pool.hold(value(it).into()).unwrap()));
    let addresses = hold_all();
    assert_eq!(hold_all(), addresses);
    assert!(pool.spilled.chunks.len() > 1);
    for (number, address) in addresses.into_iter().enumerate() {
        // SAFETY: the address is of a copy of this very value, which the pool holds until it is cleared or dropped.
        let held = unsafe { At::new(address) };
        assert_eq!(held.bytes(value(number).len()), value(number));
    }
}
