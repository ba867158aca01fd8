//! A *channel*: 64 KiB of shared memory in which a thread of the program and a thread of the library take turns to
//! write messages. A longer message crosses in parts.
//!
//! Between processes the memory is a sealed memfd, and a party waits for its turn by spinning and then on a futex. If
//! the library is in the caller's address space, one thread plays both parties: where it would wait, it goes through
//! the *gate*, the code that switches between the program's rights and the library's. Between two such libraries, it
//! goes by a `Passage`.
//!
//! Neither party trusts the other, which may write anything there at any time. So a length is checked after it is read,
//! and a message is copied out before it is parsed.

use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, Ordering};
use std::time::Duration;
use std::{io, thread};

use louver_marshal::floats::FloatMode;
use louver_marshal::wire::{MAX_BYTES, Put, tag};
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::thread::futex;

use crate::keys::{self, gate, outcome};
use crate::pace::Pace;
use crate::passage::{Passage, Seat};
use crate::switch::{self, Exit};

pub const SIZE: usize = 1 << 16;
pub(crate) const HEADER: usize = size_of::<[Presence; 2]>();
pub const DATA: usize = HEADER + size_of::<Header>();
pub const ROOM: usize = SIZE - DATA;
const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::SEAL);

/// Values of `turn`, beside the two parties.
const CLOSED: u32 = 2;
const HAS_SLEEPER: u32 = 4;
/// In `length`: more of the message follows.
const MORE: u32 = 1 << 31;

/// In `length`: compiled code has written the message, and reads it in place. The other bits are the number of its
/// entry, or in the answer an outcome.
const COMPILED: u32 = 1 << 30;

/// For a slot that may not run yet.
const BETWEEN_ATTEMPTS: Duration = Duration::from_micros(50);
const BETWEEN_CHECKS: futex::Timespec = futex::Timespec {
    tv_sec: 0,
    tv_nsec: 100_000_000,
};

#[derive(Clone, Copy)]
pub enum Party {
    Program = 0,
    Library = 1,
}

/// Not 0 once a party has seen that the turn is its own. Each has a cache line at the channel's start, which the other
/// reads only when a wait grows long.
#[repr(C, align(64))]
struct Presence(AtomicU32);

/// It follows the presences, and a short message shares its cache line.
#[repr(C)]
struct Header {
    turn: AtomicU32,
    length: AtomicU32,
    /// These two go with a compiled call between processes.
    float_mode: AtomicU32,
    errno: AtomicI32,
}

#[derive(Debug)]
pub struct Closed;

/// Tells whether the other party is still there. It is asked now and then during a wait, which otherwise needs no
/// timer.
pub type Liveness<'a> = Option<&'a dyn Fn() -> bool>;

/// A child of a fork lacks the mapping of a channel between processes, and must `mem::forget` it rather than drop it.
pub struct Channel {
    start: NonNull<u8>,
    keyed: Option<Keyed>,
    passage: Option<Passage>,
    pace: Pace,
    /// Whether the other party was asleep when this one last passed the turn.
    has_woken: AtomicBool,
}

/// Where a channel within one address space leads: the library's domain, and the *slot* there, which is the stack and
/// TLS on which the library's side runs.
#[derive(Clone, Copy)]
pub struct Keyed {
    pub domain: usize,
    pub slot: usize,
    owner: Party,
    /// For the library's side: gives the thread back to the program, until the slot may run again.
    suspend: fn(usize),
}

impl Keyed {
    /// Returns how the gate has come back, if a direct call has ended meanwhile.
    fn let_other_run(self) -> Result<Option<Exit>, Closed> {
        if matches!(self.owner, Party::Library) {
            (self.suspend)(self.slot);
            return Ok(None);
        }
        // SAFETY: `through` needs the domain to be set up, which the caller of `in_slot`, the only maker of a `Keyed`,
        // has promised. This resumes a slot, which the program may do.
        let exit = unsafe { switch::through(self.domain, gate::RESUME, self.slot) };
        match exit.outcome {
            outcome::DONE => Ok(Some(exit)),
            outcome::SUSPENDED | outcome::DECLINED => Ok(None),
            _ => Err(Closed),
        }
    }

    fn regain_rights(self) {
        if matches!(self.owner, Party::Program) {
            // SAFETY: `regain_rights` needs the domain to be set up, which the caller of `in_slot` has promised. It is
            // for the program's side, as checked above.
            unsafe { switch::regain_rights(self.domain) };
        }
    }
}

// SAFETY: the pointer is to a mapping of the whole process, which any thread may use or unmap.
unsafe impl Send for Channel {}
// SAFETY: the header is all atomics. The data is only copied as plain bytes, within bounds and never through a
// reference, since the other party may write there at any time anyway.
unsafe impl Sync for Channel {}

impl Channel {
    fn at(start: NonNull<u8>, keyed: Option<Keyed>) -> Self {
        Self {
            start,
            keyed,
            passage: None,
            pace: Pace::default(),
            has_woken: AtomicBool::new(false),
        }
    }

    pub fn create() -> io::Result<(Self, OwnedFd)> {
        let file = fs::memfd_create(
            "louver-channel",
            MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
        )?;
        fs::ftruncate(&file, SIZE as u64)?;
        fs::fcntl_add_seals(&file, SEALS)?;
        Ok((Self::open(&file)?, file))
    }

    /// A channel that this process has mapped by itself.
    ///
    /// # Safety
    /// `SIZE` bytes must stay mapped there, on a page, for as long as it is used.
    pub unsafe fn mapped_at(start: NonNull<u8>) -> ManuallyDrop<Self> {
        ManuallyDrop::new(Self::at(start, None))
    }

    pub fn open(file: impl AsFd) -> io::Result<Self> {
        if !fs::fcntl_get_seals(&file)?.contains(SEALS) || fs::fstat(&file)?.st_size < SIZE as i64 {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so nothing is replaced. The file has SIZE bytes and is sealed against
        // shrinking, as checked above, so the other party cannot make an access fault.
        let address =
            unsafe { mm::mmap(ptr::null_mut(), SIZE, access, MapFlags::SHARED, file, 0) }?;
        let channel = Self::at(
            NonNull::new(address.cast()).ok_or(io::ErrorKind::InvalidData)?,
            None,
        );
        // SAFETY: the range is the mapping just made, and the advice changes nothing in this process. A child of a fork
        // lacks the mapping, and must forget the channel.
        unsafe { mm::madvise(address, SIZE, Advice::LinuxDontFork) }?;
        Ok(channel)
    }

    /// The channel of a slot of a domain in this address space. Only the library's side calls `suspend`.
    ///
    /// # Safety
    /// The monitor must have set the domain up, which maps its gate and channels. `owner` must be the side that runs
    /// this.
    pub unsafe fn in_slot(domain: usize, slot: usize, owner: Party, suspend: fn(usize)) -> Self {
        let slot = slot % keys::MAX_SLOTS;
        let address = (keys::slice(domain) + keys::CHANNELS) as usize + slot * SIZE;
        let start = NonNull::new(ptr::with_exposed_provenance_mut(address));
        Self::at(
            start.expect("no slice is at 0"),
            Some(Keyed {
                domain,
                slot,
                owner,
                suspend,
            }),
        )
    }

    /// A guest first starts its host's slot, which takes no message yet.
    pub fn by_passage(passage: Passage) -> Result<Self, Closed> {
        if passage.is_guests() {
            passage.let_other_run()?;
        }
        let mut channel = Self::at(NonNull::new(passage.start()).ok_or(Closed)?, None);
        channel.passage = Some(passage);
        Ok(channel)
    }

    pub fn has_passage(&self) -> bool {
        self.passage.is_some()
    }

    /// For the library's side: where it runs, unless that is in a process of its own.
    pub fn seat(&self) -> Option<Seat> {
        (self.keyed.map(|it| (it.domain, it.slot))).or(self.passage.as_ref().map(|it| it.own))
    }

    pub fn keyed(&self) -> Option<Keyed> {
        self.keyed
    }

    /// For the program, after a failure: whether the slot is only taken, by a direct call.
    pub fn is_taken(&self) -> bool {
        // SAFETY: `through` needs the domain to be set up, which the caller of `in_slot` has promised. This resumes a
        // slot, which the program may do.
        (self.keyed).is_some_and(
            |it| unsafe { switch::through(it.domain, gate::RESUME, it.slot) }.outcome == outcome::BUSY,
        )
    }

    pub fn reset(&self) {
        self.set_turn(Party::Program as u32, 0);
    }

    fn wait_at_gate(&self, keyed: Keyed) -> Result<(), Closed> {
        let mut attempts = 0u32;
        loop {
            match self.header().turn.load(Ordering::Acquire) {
                now if now == keyed.owner as u32 => return Ok(()),
                now if now == keyed.owner as u32 ^ 1 => {}
                _ => return Err(Closed),
            }
            // Another thread is forking, or ending the process.
            if attempts > 0 && matches!(keyed.owner, Party::Program) {
                thread::sleep(BETWEEN_ATTEMPTS);
            }
            attempts = attempts.saturating_add(1);
            if let Some(Exit { result, errno, .. }) = keyed.let_other_run()?
                && self.header().turn.load(Ordering::Acquire) == Party::Library as u32
            {
                // A call in registers has no message to end with, so this side writes one for it.
                let mut message = vec![tag::NUMBER];
                [result, errno.into()]
                    .into_iter()
                    .for_each(|word| message.word(word));
                self.send(Party::Library, &message, None)?;
            }
        }
    }

    #[inline]
    fn wait_by_passage(&self, me: Party, passage: &Passage) -> Result<(), Closed> {
        let mut has_tried = false;
        while self.header().turn.load(Ordering::Relaxed) == me as u32 ^ 1 {
            // Another thread is forking, or ending the process.
            if std::mem::replace(&mut has_tried, true) && passage.is_guests() {
                thread::sleep(BETWEEN_ATTEMPTS);
            }
            passage.let_other_run()?;
        }
        (self.header().turn.load(Ordering::Relaxed) == me as u32)
            .then_some(())
            .ok_or(Closed)
    }

    fn header(&self) -> &Header {
        // SAFETY: the channel starts on a page, and is mapped for as long as `self` lives. A `Header` holds only
        // atomics, so the other party's writes cannot make it invalid.
        unsafe { self.start.add(HEADER).cast().as_ref() }
    }

    fn presences(&self) -> &[Presence; 2] {
        // SAFETY: as for the header.
        unsafe { self.start.cast().as_ref() }
    }

    /// Where a message starts. `ROOM` bytes follow.
    pub fn data(&self) -> *mut u8 {
        self.start.as_ptr().wrapping_add(DATA)
    }

    /// `size` bytes of a message go with it.
    #[inline]
    fn set_turn(&self, turn: u32, size: usize) -> u32 {
        let before = self.header().turn.swap(turn, Ordering::AcqRel);
        if let Some(passage) = &self.passage {
            passage.note_written(size_of::<Header>() + size);
            return before;
        }
        self.has_woken
            .store(before & HAS_SLEEPER != 0, Ordering::Relaxed);
        if before & HAS_SLEEPER != 0 {
            let _ = futex::wake(&self.header().turn, futex::Flags::empty(), 1);
        }
        before
    }

    pub fn close(&self) {
        self.set_turn(CLOSED, 0);
    }

    #[inline]
    fn pass_bytes(&self, me: Party, length: u32, size: usize) -> Result<(), Closed> {
        self.header().length.store(length, Ordering::Relaxed);
        if self.set_turn(me as u32 ^ 1, size) == CLOSED {
            self.close();
            return Err(Closed);
        }
        Ok(())
    }

    pub fn pass(&self, me: Party, length: u32) -> Result<(), Closed> {
        self.pass_bytes(me, length, (length & !MORE) as usize)
    }

    /// Waits for this party's turn.
    pub fn wait(&self, me: Party, is_alive: Liveness) -> Result<(), Closed> {
        if let Some(keyed) = self.keyed {
            return self.wait_at_gate(keyed);
        }
        if let Some(passage) = &self.passage {
            return self.wait_by_passage(me, passage);
        }
        let (turn, theirs) = (&self.header().turn, me as u32 ^ 1);
        let [has_taken_up, has_other] =
            [me as usize, theirs as usize].map(|party| &self.presences()[party].0);
        let has_come = || turn.load(Ordering::Relaxed) & !HAS_SLEEPER != theirs;
        if !has_come() {
            has_taken_up.store(0, Ordering::Relaxed);
            self.pace
                .spin(self.has_woken.load(Ordering::Relaxed), has_come, || {
                    has_other.load(Ordering::Relaxed) != 0
                });
        }
        loop {
            match turn.load(Ordering::Acquire) & !HAS_SLEEPER {
                now if now == me as u32 => break,
                now if now != theirs => return Err(Closed),
                _ => {}
            }
            let sleeping = theirs | HAS_SLEEPER;
            let _ = turn.compare_exchange(theirs, sleeping, Ordering::AcqRel, Ordering::Acquire);
            let timeout = is_alive.map(|_| &BETWEEN_CHECKS);
            let slept = futex::wait(turn, futex::Flags::empty(), sleeping, timeout);
            let is_dead =
                slept.is_err_and(|it| it != Errno::AGAIN) && is_alive.is_some_and(|check| !check());
            if is_dead && turn.load(Ordering::Acquire) & !HAS_SLEEPER != me as u32 {
                return Err(Closed);
            }
        }
        has_taken_up.store(1, Ordering::Relaxed);
        Ok(())
    }

    /// Passes the turn to another process or by a passage, with a message that compiled code has written in place up to
    /// `end`: a call with the number of its entry, or the answer with its outcome.
    pub fn pass_compiled(
        &self,
        me: Party,
        number: u32,
        errno: i32,
        end: usize,
    ) -> Result<(), Closed> {
        self.header()
            .float_mode
            .store(FloatMode::current().0, Ordering::Relaxed);
        self.header().errno.store(errno, Ordering::Relaxed);
        self.pass_bytes(
            me,
            COMPILED | number,
            end.saturating_sub(self.data().addr()),
        )
    }

    /// After a `wait`: the number and the errno, if the message is such a one. Its floating-point mode is then adopted.
    pub fn take_compiled(&self) -> Option<(u32, i32)> {
        let length = self.header().length.load(Ordering::Relaxed);
        (length & COMPILED != 0 && self.keyed.is_none()).then(|| {
            FloatMode(self.header().float_mode.load(Ordering::Relaxed)).adopt();
            (
                length & !COMPILED,
                self.header().errno.load(Ordering::Relaxed),
            )
        })
    }

    pub fn send(&self, me: Party, mut message: &[u8], is_alive: Liveness) -> Result<(), Closed> {
        self.keyed.inspect(|keyed| keyed.regain_rights());
        loop {
            let (part, rest) = message.split_at(message.len().min(ROOM));
            // SAFETY: `part` has at most ROOM bytes, which is what the channel has after its header. It is this side's
            // own memory, so the two do not overlap.
            unsafe { ptr::copy_nonoverlapping(part.as_ptr(), self.data(), part.len()) };
            if rest.is_empty() {
                return self.pass(me, part.len() as u32);
            }
            self.pass(me, part.len() as u32 | MORE)?;
            self.wait(me, is_alive)?;
            message = rest;
        }
    }

    pub fn receive(
        &self,
        me: Party,
        message: &mut Vec<u8>,
        is_alive: Liveness,
    ) -> Result<(), Closed> {
        self.wait(me, is_alive)?;
        message.clear();
        loop {
            let header = self.header().length.load(Ordering::Relaxed);
            let length = (header & !MORE) as usize;
            if length > ROOM || message.len() > MAX_BYTES {
                return Err(Closed);
            }
            message.reserve(length);
            // SAFETY: `length` is at most ROOM, so the source lies within the channel, and `reserve` has made room for
            // it in the vector. The copy initialises the bytes that `set_len` adds. The other party may change them
            // meanwhile, but any bytes are valid.
            unsafe {
                ptr::copy_nonoverlapping(
                    self.data(),
                    message.as_mut_ptr().add(message.len()),
                    length,
                );
                message.set_len(message.len() + length);
            }
            if header & MORE == 0 {
                return Ok(());
            }
            self.pass(me, 0)?;
            self.wait(me, is_alive)?;
        }
    }

    /// Replaces the message with the other side's next.
    pub fn exchange(
        &self,
        me: Party,
        message: &mut Vec<u8>,
        is_alive: Liveness,
    ) -> Result<(), Closed> {
        self.send(me, message, is_alive)?;
        self.receive(me, message, is_alive)
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.keyed.inspect(|keyed| keyed.regain_rights());
        self.close();
        if let Some(keyed) = self.keyed {
            // The slot's thread runs only while one of the program's is lent to it, so this one resumes it until it
            // ends.
            while matches!(keyed.owner, Party::Program) && keyed.let_other_run().is_ok() {
                thread::sleep(BETWEEN_ATTEMPTS);
            }
            return;
        }
        if let Some(passage) = &self.passage {
            while passage.is_guests() && passage.let_other_run().is_ok() {
                thread::sleep(BETWEEN_ATTEMPTS);
            }
            return;
        }
        // SAFETY: this is the mapping that `open` has made, since any other channel has returned above. Every reference
        // into it borrows `self`, so none is left.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), SIZE) };
    }
}
