//! How a monitor reads and writes a domain's slots and door, which lie in the program's process. A *domain* holds one
//! protected library. A *slot* is a stack and TLS there, on which a thread of the program runs during a call, and the
//! *door* says whether a thread may enter. `life` decides when to do each of these things.

use std::io::{self, Result};
use std::mem::offset_of;

use louver_crossing::keys::{self, Books, Door, Neighbour, Slot, outcome};
use louver_sys::PAGE;
use louver_sys::memory::Memory;

use crate::memory::Reach;

/// A copy of one slot.
pub struct Seen {
    reach: Reach,
    address: u64,
    bytes: Vec<u8>,
}

impl Seen {
    fn word(&self, offset: usize) -> u64 {
        u64::from_le_bytes(self.bytes.as_chunks().0[offset / 8])
    }

    fn clear(&self, offset: usize) -> Result<()> {
        self.reach.write_words(self.address + offset as u64, &[0])
    }

    /// Whether a thread runs on the slot. One word holds both `is_free` and `is_lost`, and neither may be set.
    fn is_taken(&self) -> bool {
        self.word(offset_of!(Slot, is_free)) == 0 && self.word(offset_of!(Slot, tls)) != 0
    }

    /// Whether its thread is a guest in another domain.
    fn is_away(&self) -> bool {
        self.word(offset_of!(Slot, host)) != 0
    }

    /// The stack and the FS base of the thread that is lent to it.
    pub fn caller(&self) -> [u64; 2] {
        [offset_of!(Slot, caller_stack), offset_of!(Slot, caller_tls)].map(|it| self.word(it))
    }

    /// 0, unless the thread comes from another domain.
    pub fn guest(&self) -> u64 {
        self.word(offset_of!(Slot, guest))
    }

    /// Marks the slot as one that no thread will ever leave or come home to, so that nobody waits for it.
    pub fn lose(&self) -> Result<()> {
        self.clear(offset_of!(Slot, host))?;
        self.reach
            .write(self.address + offset_of!(Slot, is_lost) as u64, &[1])
    }

    /// Marks the slot as unused, after the libc thread that it stands for has exited.
    pub fn retire(&self) -> Result<()> {
        self.clear(offset_of!(Slot, direct_mask))?;
        self.clear(offset_of!(Slot, tls))?;
        // Last, since libc then gives its TLS to another thread, and a slot is known by that.
        let tid_address = self.word(offset_of!(Slot, tid_address));
        self.reach.checked_write(tid_address, &[0; 4])
    }
}

/// `used` is always the number of slots that the monitor has filled.
impl Reach {
    pub(super) fn slot_field(self, slot: usize, offset: usize) -> u64 {
        self.at(keys::SLOTS + keys::slot_offset(slot) + offset as u64)
    }

    fn slots(self, used: usize) -> Result<Vec<Seen>> {
        let bytes = self.read(self.slot_field(0, 0), used * size_of::<Slot>())?;
        let all = bytes.chunks(size_of::<Slot>()).enumerate();
        Ok(Vec::from_iter(all.map(|(slot, bytes)| Seen {
            reach: self,
            address: self.slot_field(slot, 0),
            bytes: bytes.into(),
        })))
    }

    /// A thread on its way to another domain is in that one's gate, with the rights of this one.
    pub fn is_in_gate(self, rip: u64) -> bool {
        (0..keys::MAX_DOMAINS)
            .any(|domain| rip.wrapping_sub(keys::slice(domain) + keys::GATE) < PAGE)
    }

    /// Lets threads go between this domain and another.
    pub fn acquaint(self, other: Self) -> Result<()> {
        let secret = louver_sys::random()?;
        for (one, other) in [(self, other), (other, self)] {
            let entry = offset_of!(Books, neighbours) + other.domain * size_of::<Neighbour>();
            let field = |offset: usize| one.at(keys::BOOKS + (entry + offset) as u64);
            one.write(field(offset_of!(Neighbour, secret)), &secret[..8])?;
            one.write_words(field(offset_of!(Neighbour, gate)), &[other.at(keys::GATE)])?;
        }
        Ok(())
    }

    /// Finds the slot of a thread in the domain, by the thread's TLS.
    pub fn slot_of(self, used: usize, rip: u64, tls: u64) -> Result<Seen> {
        let is_own = |slot: &Seen| slot.is_taken() && slot.word(offset_of!(Slot, tls)) == tls;
        (self.slots(used)?.into_iter().find(is_own))
            .filter(|_| !self.is_in_gate(rip))
            .ok_or_else(|| io::Error::other("it has come into a domain past its gate"))
    }

    pub fn has_call(self, used: usize) -> Result<bool> {
        Ok(self.slots(used)?.iter().any(Seen::is_taken))
    }

    pub fn has_thread(self, used: usize) -> Result<bool> {
        Ok((self.slots(used)?.iter()).any(|it| it.is_taken() && !it.is_away()))
    }

    /// Whether a call from that domain is half done, and waits for an answer from there.
    pub fn awaits(self, used: usize, domain: usize) -> Result<bool> {
        let is_from = |guest: u64| guest % size_of::<Slot>() as u64 == domain as u64 + 1;
        Ok((self.slots(used)?.iter())
            .any(|it| is_from(it.guest()) && it.word(offset_of!(Slot, talks)) != 0))
    }

    pub fn fill_slot(self, slot: usize, [stack, tls, tid_address]: [u64; 3]) -> Result<()> {
        let [guest] = self.words(self.slot_field(slot, offset_of!(Slot, guest)))?;
        // It becomes free last.
        let fields = [
            (offset_of!(Slot, stack), stack),
            (offset_of!(Slot, tls), tls),
            (offset_of!(Slot, tid_address), tid_address),
            (offset_of!(Slot, is_free), if guest == 0 { 1 } else { 2 }),
        ];
        (fields.into_iter())
            .try_for_each(|(at, value)| self.write_words(self.slot_field(slot, at), &[value]))
    }

    /// 0, or the outcome of every attempt to enter.
    pub fn set_bar(self, bar: u64) -> Result<()> {
        self.write(
            self.at(keys::DOOR + offset_of!(Door, bar) as u64),
            &[bar as u8],
        )
    }

    /// Resets the domain's count of calls, and returns what it was.
    pub fn take_calls(self) -> Result<u64> {
        let counter = self.at(keys::BOOKS + offset_of!(Books, calls) as u64);
        let [calls] = self.words(counter)?;
        self.write_words(counter, &[0]).map(|()| calls)
    }

    /// In the child of a fork, which lacks the threads that were in calls.
    pub fn after_fork(self, used: usize, has_broker: bool, counts_calls: bool) -> Result<()> {
        if !has_broker {
            self.set_bar(outcome::CRASHED)?;
        }
        self.seed_thread_ids()?;
        for slot in self.slots(used)? {
            if slot.is_taken() {
                slot.lose()?;
            } else if slot.word(offset_of!(Slot, tls)) != 0 {
                // The slot gets a new thread id, since the parent's keeps the old. Slot 0 has none until its loader has
                // run.
                let place = slot.word(offset_of!(Slot, tid_address));
                let _ = self.checked_write(place, &self.new_thread_id()?.to_le_bytes());
            }
        }
        if counts_calls {
            self.take_calls()?;
        }
        Ok(())
    }
}
