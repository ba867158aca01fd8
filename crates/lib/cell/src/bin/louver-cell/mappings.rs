//! Serves `mmap`, `brk` and the other system calls that change what is mapped in a cell. The monitor picks or checks
//! each address, so that the program changes only its own range, and a protected library only its own heap. `space`
//! then makes the change.

use std::io::Result;
use std::ops::Range;

use libc::*;
use louver_monitor::memory::heap;
use louver_monitor::{READ, WRITE, pages};
use louver_sys::{PAGE, errno};

use crate::lock;
use crate::space::{PROGRAM, Space};
use crate::thread::Thread;

const LOW_ADDRESSES: Range<u64> = 1 << 30..1 << 31;

impl Thread {
    /// Pages that this thread's view may map or unmap.
    pub fn own_range(&self, start: u64, length: u64) -> Result<Range<u64>> {
        let (range, own) = (pages(start, length)?, self.domain().map_or(PROGRAM, heap));
        match length {
            0 => Err(errno(EINVAL)),
            _ if range.start < own.start || range.end > own.end => Err(errno(ENOMEM)),
            _ => Ok(range),
        }
    }

    fn place(&self, space: &Space, start: u64, length: u64, flags: u64) -> Result<Range<u64>> {
        let has = |flag: i32| flags & flag as u64 != 0;
        match self.own_range(start, length) {
            Ok(range) if space.is_free(&range) => Ok(range),
            Ok(_) if has(MAP_FIXED_NOREPLACE) => Err(errno(EEXIST)),
            asked if has(MAP_FIXED | MAP_FIXED_NOREPLACE) || length == 0 => asked,
            _ => {
                let size = pages(0, length).map_err(|_| errno(ENOMEM))?.end;
                match self.domain() {
                    None if has(MAP_32BIT) => space.find_within(&LOW_ADDRESSES, size),
                    _ => space.find(self.task.frame.view as usize, size),
                }
            }
        }
    }

    /// Serves `mmap`. The caller has checked that the thread may use the descriptor.
    pub fn map(&self, [start, length, access, flags, file, offset]: [u64; 6]) -> Result<u64> {
        let mut space = lock(&self.cell.space);
        let range = self.place(&space, start, length, flags)?;
        space
            .map(&range, access, flags, file, offset)
            .map(|()| range.start)
    }

    pub fn unmap(&self, start: u64, length: u64) -> Result<u64> {
        let range = self.own_range(start, length).map_err(|_| errno(EINVAL))?;
        lock(&self.cell.space).unmap(&range).map(|()| 0)
    }

    pub fn protect(&self, start: u64, length: u64, access: u64) -> Result<u64> {
        if length > 0 {
            lock(&self.cell.space).protect(&self.own_range(start, length)?, access)?;
        }
        Ok(0)
    }

    pub fn remap(&self, [start, old_length, length, flags, target, _]: [u64; 6]) -> Result<u64> {
        const MOVE_TO: u64 = (MREMAP_MAYMOVE | MREMAP_FIXED) as u64;
        let (old, size) = (self.own_range(start, old_length)?, pages(0, length)?.end);
        let mut space = lock(&self.cell.space);
        let new = match (flags, self.own_range(start, length)) {
            _ if size == 0 => return Err(errno(EINVAL)),
            (MOVE_TO, _) => self
                .own_range(target, length)
                .ok()
                .filter(|_| target != start)
                .ok_or(errno(EINVAL))?,
            (2.., _) => return Err(errno(EINVAL)),
            (_, Ok(new)) if new.end == old.end => return Ok(start),
            (_, Ok(new)) if new.end < old.end => {
                return space.unmap(&(new.end..old.end)).map(|()| start);
            }
            (_, Ok(new)) if space.is_free(&(old.end..new.end)) => new,
            (0, _) => return Err(errno(ENOMEM)),
            _ => space.find(0, size)?,
        };
        space.remap(&old, &new).map(|()| new.start)
    }

    /// Serves `brk`, which fails by returning the old break.
    pub fn move_break(&self, wanted: u64) -> u64 {
        let mut space = lock(&self.cell.space);
        let Range { start, end } = space.program_break;
        if !(start..PROGRAM.end).contains(&wanted) {
            return end;
        }
        let [old, new] = [end, wanted].map(|it| it.next_multiple_of(PAGE));
        let is_moved = match new.cmp(&old) {
            std::cmp::Ordering::Less => space.unmap(&(new..old)).is_ok(),
            std::cmp::Ordering::Equal => true,
            _ => space.is_free(&(old..new)) && space.map_zeroes(&(old..new), READ | WRITE).is_ok(),
        };
        space.program_break.end = if is_moved { wanted } else { end };
        space.program_break.end
    }

    /// madvise and its like, which leave each page's access as it is.
    #[allow(unsafe_code)]
    pub fn advise(&self, number: i64, arguments: [u64; 6]) -> Result<u64> {
        const GUARD_REGIONS: [i32; 2] = [102, 103];
        let [start, length, advice, ..] = arguments;
        // The cell's tables would not know of them. glibc then uses mprotect.
        if number == SYS_madvise && GUARD_REGIONS.contains(&(advice as i32)) {
            return Err(errno(EINVAL));
        }
        if let length @ 1.. = length.saturating_add(start % PAGE) {
            self.own_range(start / PAGE * PAGE, length)?;
        }
        // SAFETY: `pass` needs pointers that are the calling code's own. The range is empty, or `own_range` has found
        // it to be so. The only other pointer is mincore's result, which `on_programs_call` has checked.
        unsafe { self.pass(number, arguments) }
    }
}
