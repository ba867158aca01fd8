//! A mapping of this process's own, which goes when it is dropped.

use std::io::Result;
use std::os::fd::AsFd;
use std::ptr;

use rustix::mm::{self, MapFlags, ProtFlags};

use louver_marshal::memory::At;

pub struct Mapping {
    pub start: At,
    pub size: usize,
}

impl Mapping {
    fn adopt(start: *mut std::ffi::c_void, size: usize) -> Self {
        // SAFETY: the mapping is new, and lasts until this is dropped.
        let start = unsafe { At::new(start.expose_provenance() as u64) };
        Self { start, size }
    }

    /// The file must keep that size.
    pub fn of_file(file: impl AsFd, size: usize, access: ProtFlags) -> Result<Self> {
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { mm::mmap(ptr::null_mut(), size, access, MapFlags::SHARED, file, 0) }?;
        Ok(Self::adopt(start, size))
    }

    pub fn of_memory(size: usize) -> Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), size, access, MapFlags::PRIVATE) }?;
        Ok(Self::adopt(start, size))
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: whoever has an address in it keeps this alive.
        let _ = unsafe {
            mm::munmap(
                ptr::with_exposed_provenance_mut(self.start.address() as usize),
                self.size,
            )
        };
    }
}
