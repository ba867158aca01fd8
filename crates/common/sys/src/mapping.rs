//! A memory mapping that is unmapped when it is dropped. It gives only its address, since another process may write the
//! same pages. That address does not borrow the mapping, so its users must stop before the drop.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::io::Result;
use std::os::fd::AsFd;
use std::ptr;

use rustix::mm::{self, MapFlags, ProtFlags};

pub struct Mapping {
    start: *mut c_void,
    size: usize,
}

// SAFETY: the pointer is to a mapping of the whole process, which any thread may use or unmap.
unsafe impl Send for Mapping {}

impl Mapping {
    /// A shared mapping. The file must keep those bytes.
    pub fn of_file(file: impl AsFd, offset: u64, size: usize, access: ProtFlags) -> Result<Self> {
        let flags = MapFlags::SHARED;
        // SAFETY: the kernel chooses the address, so the mapping replaces nothing.
        let start = unsafe { mm::mmap(ptr::null_mut(), size, access, flags, file, offset) }?;
        Ok(Self { start, size })
    }

    pub fn of_memory(size: usize) -> Result<Self> {
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE);
        // SAFETY: the kernel chooses the address, so the mapping replaces nothing.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), size, access, flags) }?;
        Ok(Self { start, size })
    }

    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.start.cast()
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this value's own mapping. Only the raw pointer from `start` leads into it, and whoever
        // follows that vouches that the mapping is still there.
        let _ = unsafe { mm::munmap(self.start, self.size) };
    }
}
