//! A domain's robust mutexes, which the kernel does not know of. Its broker maps the files that hold them too,
//! and does the kernel's part when the domain has gone.
#![allow(unsafe_code)]

use std::collections::HashSet;
use std::io::Result;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering};

use louver_sys::errno;
use rustix::fs::{FileType, fstat};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::thread::futex;

use crate::pages;

struct Mapping {
    /// In the domain.
    range: Range<u64>,
    own: *mut u8,
    /// The offsets of the mutexes that it has tried to lock.
    mutexes: HashSet<usize>,
}

#[derive(Default)]
pub struct Locks {
    mappings: Vec<Mapping>,
    owners: HashSet<u32>,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: nothing refers to it any more.
        let _ = unsafe {
            mm::munmap(
                self.own.cast(),
                (self.range.end - self.range.start) as usize,
            )
        };
    }
}

impl Locks {
    pub fn share(&mut self, [start, length, file, offset, ..]: [u64; 6]) -> Result<()> {
        // SAFETY: a number that is not open only makes this fail.
        let file = unsafe { BorrowedFd::borrow_raw(file as i32 & i32::MAX) };
        let range = pages(start, length)?;
        if FileType::from_raw_mode(fstat(file)?.st_mode).is_file() {
            let (size, access) = (
                (range.end - range.start) as usize,
                ProtFlags::READ | ProtFlags::WRITE,
            );
            // SAFETY: a new mapping.
            let own = unsafe {
                mm::mmap(
                    ptr::null_mut(),
                    size,
                    access,
                    MapFlags::SHARED,
                    file,
                    offset,
                )
            }?;
            self.mappings.push(Mapping {
                range,
                own: own.cast(),
                mutexes: HashSet::new(),
            });
        }
        Ok(())
    }

    pub fn unshare(&mut self, start: u64, length: u64) -> Result<()> {
        let gone = pages(start, length)?;
        (self.mappings).retain(|each| each.range.start < gone.start || gone.end < each.range.end);
        Ok(())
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
                // SAFETY: it is an aligned word of the mapping, which all use atomically.
                let word = unsafe { AtomicU32::from_ptr(mapping.own.add(*offset).cast()) };
                let _ = word.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |held| {
                    is_dead(held & libc::FUTEX_TID_MASK)
                        .then_some(held & libc::FUTEX_WAITERS | libc::FUTEX_OWNER_DIED)
                });
                // It may also have died between unlocking and waking, or just after it was woken.
                let _ = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
            }
        }
    }

    /// Its id may soon be another thread's.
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
