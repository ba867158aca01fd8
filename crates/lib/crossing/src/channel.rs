//! A *channel*: 64 KiB of shared memory in which a thread of the program and a thread of the library take turns to
//! write messages. A longer message crosses in parts.
//!
//! Between processes the memory is a sealed memfd, and a party waits for its turn by spinning and then on a futex. If
//! the library is in the caller's address space, one thread plays both parties: where it would wait, it goes through
//! the *gate*, the code that switches between the program's rights and the library's.
//!
//! Neither party trusts the other, which may write anything there at any time. So a length is checked after it is read,
//! and a message is copied out before it is parsed.

use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};
use std::{hint, io, thread};

use louver_marshal::wire::MAX_BYTES;
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::thread::futex;

use crate::keys::{self, gate, outcome};
use crate::switch;

pub const SIZE: usize = 1 << 16;
const ROOM: usize = SIZE - size_of::<Header>();
const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::SEAL);

/// Values of `turn`, beside the two parties.
const CLOSED: u32 = 2;
const HAS_SLEEPER: u32 = 4;
/// In `length`: more of the message follows.
const MORE: u32 = 1 << 31;

const PAUSES: usize = 48;
/// About what sleeping and waking would cost.
const SPIN: Duration = Duration::from_micros(50);
/// Yielding takes longer than a short call does.
const SPIN_WITHOUT_YIELDING: Duration = Duration::from_micros(8);
const BETWEEN_CHECKS: futex::Timespec = futex::Timespec {
    tv_sec: 0,
    tv_nsec: 100_000_000,
};

#[derive(Clone, Copy)]
pub enum Party {
    Program = 0,
    Library = 1,
}

/// A short message shares its cache line.
#[repr(C)]
struct Header {
    turn: AtomicU32,
    length: AtomicU32,
    /// The processor on which each party has last waited.
    processors: [AtomicU32; 2],
}

#[derive(Debug)]
pub struct Closed;

fn processor() -> u32 {
    // SAFETY: `sched_getcpu` takes no argument, and has no precondition.
    unsafe { libc::sched_getcpu() }.cast_unsigned()
}

/// Tells whether the other party is still there. It is asked now and then during a wait, which otherwise needs no
/// timer.
pub type Liveness<'a> = Option<&'a dyn Fn() -> bool>;

/// A child of a fork lacks the mapping of a channel between processes, and must `mem::forget` it rather than drop it.
pub struct Channel(NonNull<Header>, Option<Keyed>);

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
    fn let_other_run(self) -> Result<(), Closed> {
        if matches!(self.owner, Party::Library) {
            (self.suspend)(self.slot);
            return Ok(());
        }
        // SAFETY: `through` needs the domain to be set up, which the caller of `in_slot`, the only maker of a `Keyed`,
        // has promised. This resumes a slot, which the program may do.
        match unsafe { switch::through(self.domain, gate::RESUME, self.slot) } {
            outcome::DONE | outcome::DECLINED => Ok(()),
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
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        let file = fs::memfd_create(
            "louver-channel",
            MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
        )?;
        fs::ftruncate(&file, SIZE as u64)?;
        fs::fcntl_add_seals(&file, SEALS)?;
        Ok((Self::open(&file)?, file))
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
        let channel = Self(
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
        let header = NonNull::new(ptr::with_exposed_provenance_mut(address));
        Self(
            header.expect("no slice is at 0"),
            Some(Keyed {
                domain,
                slot,
                owner,
                suspend,
            }),
        )
    }

    pub fn keyed(&self) -> Option<Keyed> {
        self.1
    }

    /// For the program, after a failure: whether the slot is only taken, by a direct call.
    pub fn is_taken(&self) -> bool {
        // SAFETY: `through` needs the domain to be set up, which the caller of `in_slot` has promised. This resumes a
        // slot, which the program may do.
        (self.1).is_some_and(
            |it| unsafe { switch::through(it.domain, gate::RESUME, it.slot) } == outcome::BUSY,
        )
    }

    pub fn reset(&self) {
        self.set_turn(Party::Program as u32);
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
                thread::sleep(SPIN);
            }
            attempts = attempts.saturating_add(1);
            keyed.let_other_run()?;
        }
    }

    fn header(&self) -> &Header {
        // SAFETY: the pointer is to the page-aligned start of the channel, which is mapped for as long as `self` lives.
        // A `Header` holds only atomics, so the other party's writes cannot make it invalid.
        unsafe { self.0.as_ref() }
    }

    fn data(&self) -> *mut u8 {
        self.0.as_ptr().wrapping_add(1).cast()
    }

    fn set_turn(&self, turn: u32) -> u32 {
        let before = self.header().turn.swap(turn, Ordering::AcqRel);
        if before & HAS_SLEEPER != 0 {
            let _ = futex::wake(&self.header().turn, futex::Flags::empty(), 1);
        }
        before
    }

    pub fn close(&self) {
        self.set_turn(CLOSED);
    }

    fn pass(&self, me: Party, length: u32) -> Result<(), Closed> {
        self.header().length.store(length, Ordering::Relaxed);
        if self.set_turn(me as u32 ^ 1) == CLOSED {
            self.close();
            return Err(Closed);
        }
        Ok(())
    }

    fn wait(&self, me: Party, is_alive: Liveness) -> Result<(), Closed> {
        if let Some(keyed) = self.1 {
            return self.wait_at_gate(keyed);
        }
        let (turn, theirs) = (&self.header().turn, me as u32 ^ 1);
        let (processors, here) = (&self.header().processors, processor());
        if processors[me as usize].load(Ordering::Relaxed) != here {
            processors[me as usize].store(here, Ordering::Relaxed);
        }
        let is_apart = processors[theirs as usize].load(Ordering::Relaxed) != here;
        let mut since = None;
        loop {
            for _ in 0..PAUSES {
                match turn.load(Ordering::Acquire) & !HAS_SLEEPER {
                    now if now == me as u32 => return Ok(()),
                    now if now == theirs => hint::spin_loop(),
                    _ => return Err(Closed),
                }
            }
            let waited = since.get_or_insert_with(Instant::now).elapsed();
            if is_apart && waited < SPIN_WITHOUT_YIELDING {
                continue;
            }
            if waited < SPIN {
                // The other side may need this very processor.
                thread::yield_now();
                continue;
            }
            let sleeping = theirs | HAS_SLEEPER;
            let _ = turn.compare_exchange(theirs, sleeping, Ordering::AcqRel, Ordering::Acquire);
            let timeout = is_alive.map(|_| &BETWEEN_CHECKS);
            let slept = futex::wait(turn, futex::Flags::empty(), sleeping, timeout);
            let is_dead = slept.is_err() && is_alive.is_some_and(|check| !check());
            if is_dead && turn.load(Ordering::Acquire) != me as u32 {
                return Err(Closed);
            }
        }
    }

    pub fn send(&self, me: Party, mut message: &[u8], is_alive: Liveness) -> Result<(), Closed> {
        self.1.inspect(|keyed| keyed.regain_rights());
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
        self.1.inspect(|keyed| keyed.regain_rights());
        self.close();
        if let Some(keyed) = self.1 {
            // The slot's thread runs only while one of the program's is lent to it, so this one resumes it until it
            // ends.
            while matches!(keyed.owner, Party::Program) && keyed.let_other_run().is_ok() {
                thread::sleep(SPIN);
            }
            return;
        }
        // SAFETY: this is the mapping that `open` has made, since a slot's channel has returned above. Every reference
        // into it borrows `self`, so none is left.
        let _ = unsafe { mm::munmap(self.0.as_ptr().cast(), SIZE) };
    }
}
