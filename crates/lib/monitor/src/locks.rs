//! Releases a protected library's robust mutexes when their owner dies. The kernel cannot, since it is given no robust
//! list, and the library's thread ids are made up.
//!
//! This runs in the library's *broker*, the process that makes its calls on files and outlives the program. The broker
//! maps the files that hold the mutexes too, and marks each with FUTEX_OWNER_DIED as the kernel would.
#![allow(unsafe_code)]

use std::collections::HashSet;
use std::io::Result;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU32, Ordering};

use louver_sys::errno;
use louver_sys::mapping::Mapping;
use louver_sys::memory::exposed;
use rustix::fs::{FileType, fstat};
use rustix::mm::ProtFlags;
use rustix::thread::futex;

use crate::pages;

struct SharedFile {
    /// Where the library has the file mapped. `own` is the broker's mapping of the same bytes.
    range: Range<u64>,
    own: Mapping,
    /// The offsets of the mutexes that the library has tried to lock.
    mutexes: HashSet<usize>,
    /// The library has unmapped none of it.
    is_whole: bool,
}

#[derive(Default)]
pub struct Locks {
    mappings: Vec<SharedFile>,
    owners: HashSet<u32>,
}

impl Locks {
    pub fn share(&mut self, [start, length, file, offset, ..]: [u64; 6]) -> Result<()> {
        // SAFETY: the number must not be -1, which the mask rules out, and should stay open while it is borrowed. This
        // thread closes nothing meanwhile, and a number that was never open only makes `fstat` fail.
        let file = unsafe { BorrowedFd::borrow_raw(file as i32 & i32::MAX) };
        let range = pages(start, length)?;
        if FileType::from_raw_mode(fstat(file)?.st_mode).is_file() {
            let size = (range.end - range.start) as usize;
            self.mappings.push(SharedFile {
                range,
                own: Mapping::of_file(file, offset, size, ProtFlags::READ | ProtFlags::WRITE)?,
                mutexes: HashSet::new(),
                is_whole: true,
            });
        }
        Ok(())
    }

    pub fn unshare(&mut self, start: u64, length: u64) -> Result<()> {
        let gone = pages(start, length)?;
        (self.mappings).retain(|each| each.range.start < gone.start || gone.end < each.range.end);
        for each in &mut self.mappings {
            each.is_whole &= each.range.end <= gone.start || gone.end <= each.range.start;
        }
        Ok(())
    }

    /// Where the broker has those bytes of the library's, if they lie in one shared file.
    pub fn own_address(&self, start: u64, size: u64) -> Option<u64> {
        let holder = self.mappings.iter().rfind(|it| it.range.contains(&start))?;
        (holder.is_whole && size <= holder.range.end - start)
            .then(|| exposed(holder.own.start()) + start - holder.range.start)
    }

    pub fn watch(&mut self, address: u64, owner: u32) -> Result<()> {
        let holder = self
            .mappings
            .iter_mut()
            .rfind(|each| each.range.contains(&address));
        let holder = holder
            .filter(|_| address.is_multiple_of(4))
            .ok_or(errno(libc::EINVAL))?;
        holder
            .mutexes
            .insert((address - holder.range.start) as usize);
        self.owners.insert(owner);
        Ok(())
    }

    fn release(&self, is_dead: impl Fn(u32) -> bool) {
        for mapping in &self.mappings {
            for offset in &mapping.mutexes {
                // SAFETY: the word must be aligned, mapped and used only atomically. `watch` admits only multiples of 4
                // within the mapping, which lives as long as `self`, and libc uses a mutex's futex word atomically.
                let word = unsafe { AtomicU32::from_ptr(mapping.own.start().add(*offset).cast()) };
                let _ = word.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |held| {
                    is_dead(held & libc::FUTEX_TID_MASK)
                        .then_some(held & libc::FUTEX_WAITERS | libc::FUTEX_OWNER_DIED)
                });
                // Wake in any case: a thread may have died between unlocking and waking, or just after it was woken.
                let _ = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
            }
        }
    }

    /// Releases the mutexes of a thread that has ended, since its id may soon be another thread's.
    pub fn end_thread(&mut self, owner: u32) {
        if self.owners.remove(&owner) {
            self.release(|each| each == owner);
        }
    }

    /// The parent's threads are not this one's.
    pub fn after_fork(&mut self) {
        self.owners.clear();
    }
}

impl Drop for Locks {
    fn drop(&mut self) {
        self.release(|each| self.owners.contains(&each));
    }
}
