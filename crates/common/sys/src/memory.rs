//! A thread's memory, read and written through the kernel, so that a bad address is only an error.

use std::io::{self, Result};

use crate::errno;

pub fn vector(base: u64, length: usize) -> libc::iovec {
    libc::iovec {
        iov_base: base as *mut _,
        iov_len: length,
    }
}

pub fn exposed<T: ?Sized>(pointer: *const T) -> u64 {
    pointer.expose_provenance() as u64
}

/// These ignore protection keys and views.
#[allow(unsafe_code)]
pub trait Memory: Copy {
    fn thread_id(self) -> i32;

    /// As many as can be read.
    fn read_some(self, address: u64, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        let (ours, theirs) = (
            vector(exposed(bytes.as_mut_ptr()), count),
            vector(address, count),
        );
        // SAFETY: it fills our own vector.
        let read = unsafe { libc::process_vm_readv(self.thread_id(), &ours, 1, &theirs, 1, 0) };
        bytes.truncate(read.max(0) as usize);
        bytes
    }

    fn read(self, address: u64, count: usize) -> Result<Vec<u8>> {
        Some(self.read_some(address, count))
            .filter(|bytes| bytes.len() == count)
            .ok_or(errno(libc::EFAULT))
    }

    fn words<const N: usize>(self, address: u64) -> Result<[u64; N]> {
        let bytes = self.read(address, 8 * N)?;
        Ok(std::array::from_fn(|index| {
            u64::from_le_bytes(bytes.as_chunks().0[index])
        }))
    }

    fn write(self, address: u64, bytes: &[u8]) -> Result<()> {
        let (ours, theirs) = (
            vector(exposed(bytes), bytes.len()),
            vector(address, bytes.len()),
        );
        // SAFETY: it reads our bytes. A cell's monitor passes no address of its own memory.
        match unsafe { libc::process_vm_writev(self.thread_id(), &ours, 1, &theirs, 1, 0) } {
            -1 => Err(io::Error::last_os_error()),
            written if written as usize == bytes.len() => Ok(()),
            _ => Err(errno(libc::EFAULT)),
        }
    }

    fn write_words(self, address: u64, words: &[u64]) -> Result<()> {
        self.write(
            address,
            &Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes())),
        )
    }
}
