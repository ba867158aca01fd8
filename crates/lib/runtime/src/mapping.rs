//! A memory mapping that is unmapped when it is dropped. `loans` keeps its copies in such mappings, and `imports` reads
//! ELF files through them. `start` does not borrow the mapping, so its users must stop before the drop.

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
        // SAFETY: the address must be valid for each access through it. Both callers have just mapped `size` bytes
        // there, which stay until this is dropped. Users of `start` keep to that size, and to the access asked for.
        let start = unsafe { At::new(start.expose_provenance() as u64) };
        Self { start, size }
    }

    /// The file must keep that size.
    pub fn of_file(file: impl AsFd, size: usize, access: ProtFlags) -> Result<Self> {
        // SAFETY: the kernel chooses the address, so the mapping replaces nothing.
        let start = unsafe { mm::mmap(ptr::null_mut(), size, access, MapFlags::SHARED, file, 0) }?;
        Ok(Self::adopt(start, size))
    }

    pub fn of_memory(size: usize) -> Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so the mapping replaces nothing.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), size, access, MapFlags::PRIVATE) }?;
        Ok(Self::adopt(start, size))
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this value's own mapping, and nothing may use it afterwards. `imports` is done with its
        // bytes by now. `loans` drops one only when it is an old index, or when the loans in it have ended.
        let _ = unsafe {
            mm::munmap(
                ptr::with_exposed_provenance_mut(self.start.address() as usize),
                self.size,
            )
        };
    }
}
