//! Holds the program's copies of *loans*: bytes that a library returns by pointer and goes on owning, such as a value
//! in a database. The program cannot read the original, so it gets a copy in a `Pool` of the handle (the library's
//! object) that has lent it. Each copy keeps its address until the pool is cleared, ends in a NUL, and is held once
//! however often it is lent.
//!
//! A scan in one transaction lends a whole database. So past the first few MiB, the copies and their index lie in
//! nameless files, whose pages the kernel can reclaim as it would the database's own.

use std::hash::{BuildHasher, Hasher};
use std::io;
use std::path::Path;
use std::sync::Once;

use rustix::fs::{self, Mode, OFlags};
use rustix::mm::ProtFlags;
use rustix::process::{Resource, getrlimit};

use louver_marshal::frame::{errno, set_errno};
use louver_marshal::memory::At;
use louver_sys::mapping::Mapping;

/// The most bytes of copies on the heap. Their index has as many again at most.
const MAX_ON_HEAP: usize = 2 << 20;
const FIRST_CHUNK: usize = 512;
const MAX_KEPT_CHUNK: usize = 8 * FIRST_CHUNK;
const FILE_CHUNK: usize = 16 << 20;
const WORD: usize = size_of::<u64>();
/// An entry of the index is a hash and the address of a record, which is 0 while the entry is free.
const ENTRY: usize = 2 * WORD;
const END: usize = size_of::<u128>();
const FIRST_INDEX: usize = 16 * ENTRY;

/// Zeroed memory that stays in place.
enum Block {
    Heap(Vec<u64>),
    Mapped(Mapping),
}

/// A block, and where it lies.
struct Span {
    start: At,
    size: usize,
    block: Block,
}

/// *Records* one after another, each a length, a copy and a NUL, and a hash table of them with linear probing. Most
/// handles lend once before they change, so there is no table until the second copy.
///
/// The ends of a value usually tell it from all others. So a record is listed by the hash of its ends, unless an
/// earlier one has the same, and only then by the hash of all its bytes.
#[derive(Default)]
pub struct Pool {
    chunks: Vec<Span>,
    /// What is free at the end of the last chunk.
    room: usize,
    count: usize,
    index: Option<Span>,
    hasher: foldhash::fast::RandomState,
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
    static NOTICE: Once = Once::new();
    let in_memory = |_| {
        let news = "copies of what a library has lent stay in memory, \
                    since neither TMPDIR nor /var/tmp is on a disk with room";
        NOTICE.call_once(|| louver_crossing::say(format_args!("{news}")));
        Mapping::of_memory(size)
    };
    (map_temporary_file(&std::env::temp_dir(), size))
        .or_else(|_| map_temporary_file("/var/tmp".as_ref(), size))
        .or_else(in_memory)
}

impl Span {
    /// It leaves errno as it is, which is the library's by now.
    fn new(size: usize, is_on_heap: bool) -> io::Result<Self> {
        let before = errno();
        let mut block = if is_on_heap {
            Block::Heap(vec![0; size / WORD])
        } else {
            Block::Mapped(reclaimable(size)?)
        };
        set_errno(before);
        let start = match &mut block {
            Block::Heap(words) => words.as_mut_ptr().cast(),
            Block::Mapped(mapping) => mapping.start(),
        };
        // SAFETY: the address must be valid for each access through it. This file keeps within each span's size, and
        // drops one only when it is an old index, or when the loans in it have ended.
        let start = unsafe { At::new(start.expose_provenance() as u64) };
        Ok(Self { start, size, block })
    }

    /// In an index, whose size is a power of two: the first entry for that hash that is free, or whose record `fits`.
    #[inline(always)]
    fn probe(&self, hash: u64, fits: impl Fn(At) -> bool) -> At {
        let mut offset = hash as usize & !(ENTRY - 1);
        loop {
            let entry = self.start.plus(offset & (self.size - 1));
            let record = entry.plus(WORD).follow();
            if record.is_null() || (entry.word() == hash && fits(record)) {
                return entry;
            }
            offset = offset.wrapping_add(ENTRY);
        }
    }
}

fn bytes_of<'a>(record: At) -> &'a [u8] {
    record.plus(WORD).bytes(record.word() as usize)
}

fn fill(entry: At, hash: u64, record: At) {
    entry.set_word(hash);
    entry.plus(WORD).set_word(record.address());
}

impl Pool {
    fn hash_of_all(&self, bytes: &[u8]) -> u64 {
        let mut hasher = self.hasher.build_hasher();
        hasher.write(bytes);
        hasher.finish()
    }

    #[inline(always)]
    fn hash_of_ends(&self, bytes: &[u8]) -> u64 {
        match bytes.first_chunk().zip(bytes.last_chunk()) {
            Some((first, last)) => {
                let [first, last] = [*first, *last].map(u128::from_ne_bytes);
                self.hasher.hash_one((first, last ^ bytes.len() as u128))
            }
            None => self.hash_of_all(bytes),
        }
    }

    /// Makes the index larger, so that it is at most half full with one more entry and a probe always ends.
    #[cold]
    fn grow_index(&mut self) -> io::Result<()> {
        let size = self.index.as_ref().map_or(FIRST_INDEX, |old| 2 * old.size);
        let larger = Span::new(size, size <= MAX_ON_HEAP)?;
        let add = |hash, record| fill(larger.probe(hash, |_| false), hash, record);
        match &self.index {
            Some(old) => (0..old.size)
                .step_by(ENTRY)
                .map(|offset| old.start.plus(offset))
                .for_each(|entry| {
                    Some(entry.plus(WORD).follow())
                        .filter(|it| !it.is_null())
                        .inspect(|record| add(entry.word(), *record));
                }),
            None => self
                .chunks
                .last()
                .into_iter()
                .for_each(|chunk| add(self.hash_of_ends(bytes_of(chunk.start)), chunk.start)),
        }
        self.index = Some(larger);
        Ok(())
    }

    #[cold]
    fn add_chunk(&mut self, least: usize) -> io::Result<()> {
        let held: usize = self.chunks.iter().map(|it| it.size).sum();
        let is_on_heap = held + least.max(held) <= MAX_ON_HEAP;
        let size = least.max(if is_on_heap {
            held.max(FIRST_CHUNK)
        } else {
            FILE_CHUNK
        });
        self.chunks.push(Span::new(size, is_on_heap)?);
        self.room = size;
        Ok(())
    }

    #[inline(always)]
    fn append(&mut self, bytes: &[u8]) -> io::Result<At> {
        let size = (WORD + bytes.len()) / WORD * WORD + WORD;
        if size > self.room {
            self.add_chunk(size)?;
        }
        let chunk = &self.chunks[self.chunks.len() - 1];
        let record = chunk.start.plus(chunk.size - self.room);
        (self.room, self.count) = (self.room - size, self.count + 1);
        record.set_word(bytes.len() as u64);
        record.plus(WORD + bytes.len()).write(&[0]);
        record.plus(WORD).write(bytes);
        Ok(record)
    }

    /// Finds a copy that is listed by its ends, as nearly all are.
    #[inline(always)]
    fn find(&self, bytes: &[u8]) -> Option<u64> {
        let index = self.index.as_ref().filter(|_| bytes.len() >= END)?;
        let record = (index.probe(self.hash_of_ends(bytes), |_| true))
            .plus(WORD)
            .follow();
        (!record.is_null() && bytes_of(record) == bytes).then(|| record.plus(WORD).address())
    }

    #[inline(never)]
    fn hold_another(&mut self, bytes: &[u8]) -> io::Result<At> {
        if (self.index.as_ref()).is_none_or(|index| 2 * self.count * ENTRY >= index.size) {
            self.grow_index()?;
        }
        let index = self.index.as_ref().expect("it has just been made");
        let is_same = |record| bytes_of(record) == bytes;
        let mut hash = self.hash_of_ends(bytes);
        let mut entry = index.probe(hash, |_| true);
        let listed = entry.plus(WORD).follow();
        if !listed.is_null() && !is_same(listed) {
            hash = self.hash_of_all(bytes);
            entry = index.probe(hash, is_same);
        }
        if entry.plus(WORD).word() == 0 {
            fill(entry, hash, self.append(bytes)?);
        }
        Ok(entry.plus(WORD).follow())
    }

    /// Returns the address of a copy.
    #[inline(always)]
    pub fn hold(&mut self, bytes: &[u8]) -> io::Result<u64> {
        let record = if self.count == 0 {
            self.append(bytes)?
        } else if let Some(address) = self.find(bytes) {
            return Ok(address);
        } else {
            self.hold_another(bytes)?
        };
        Ok(record.plus(WORD).address())
    }

    /// It keeps a first chunk that is small, for the handle's next copies.
    #[inline]
    pub fn clear(&mut self) {
        match &self.chunks[..] {
            [] => {}
            [only] if only.size <= MAX_KEPT_CHUNK && self.index.is_none() => {
                (self.room, self.count) = (only.size, 0)
            }
            _ => self.clear_all(),
        }
    }

    #[inline(never)]
    fn clear_all(&mut self) {
        self.index = None;
        if self.chunks.len() > 1 || self.chunks.iter().any(|it| it.size > MAX_KEPT_CHUNK) {
            self.chunks.clear();
        }
        (self.room, self.count) = (self.chunks.first().map_or(0, |it| it.size), 0);
    }

    /// In the child of a fork, which shares the files. It reads what is there, and leaves the rest to its parent.
    pub fn after_fork(&mut self) {
        if (self.chunks.iter().chain(&self.index)).any(|it| matches!(it.block, Block::Mapped(_))) {
            (self.room, self.index, self.count) = (0, None, 0);
        }
    }
}

#[test]
fn each_copy_stays_and_is_held_once() {
    let mut pool = Pool::default();
    // Every other one differs from many only in its middle.
    let value = |number: usize| {
        let tail = ".".repeat(number % 2 * END);
        format!("{number:0width$}{tail}", width = number % 200).into_bytes()
    };
    let mut hold_all = || Vec::from_iter((0..200_000).map(|it| pool.hold(&value(it)).unwrap()));
    let addresses = hold_all();
    assert_eq!(hold_all(), addresses);
    assert!(
        pool.chunks
            .iter()
            .filter(|it| matches!(it.block, Block::Mapped(_)))
            .count()
            > 1
    );
    for (number, address) in addresses.into_iter().enumerate() {
        // SAFETY: the address is of a copy of this very value, which the pool holds until it is cleared or dropped.
        let held = unsafe { At::new(address) };
        assert_eq!(held.string(), value(number));
    }
}
