//! Reads and writes a process's memory by `process_vm_readv` and `process_vm_writev`.
//!
//! The monitors of `louver lib` and a ghost's worker follow pointers that untrusted code has given them. Through the
//! kernel, a bad address is an error and not a fault. Whether that code may use the address is for the caller to check.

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

/// The memory of the process that a thread belongs to. The kernel makes these accesses, so neither protection keys nor
/// the EPT views of `louver lib` restrict them.
#[allow(unsafe_code)]
pub trait Memory: Copy {
    fn thread_id(self) -> i32;

    /// Up to `count` bytes from `address`: as many as can be read.
    fn read_some(self, address: u64, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        let (ours, theirs) = (
            vector(exposed(bytes.as_mut_ptr()), count),
            vector(address, count),
        );
        // SAFETY: the kernel writes only through `ours`, which describes the `count` bytes of `bytes`. It only reads
        // through `theirs`, and checks that address itself.
        let read = unsafe { libc::process_vm_readv(self.thread_id(), &ours, 1, &theirs, 1, 0) };
        bytes.truncate(read.max(0) as usize);
        bytes
    }

    /// The same, with zeros for what cannot be read.
    fn read_padded(self, address: u64, count: usize) -> Vec<u8> {
        let mut bytes = self.read_some(address, count);
        bytes.resize(count, 0);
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
        // SAFETY: the kernel only reads through `ours`, which describes `bytes`. The write through `theirs` could harm
        // Rust's objects only if the thread is in our own process, as it is for the monitor of a `louver lib` cell.
        // That monitor passes only addresses of its program or of a library, and none of its own memory. Nothing here
        // checks that.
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
