//! Wrappers for the parts of Linux that need `unsafe`, or that several products use. The modules are nearly
//! independent, and can be read in this order:
//!
//! - `memory` and `maps` read a process's memory and its mappings, and `mapping` owns one of this process's.
//! - `trace` wraps ptrace, and `bpf` builds the seccomp filters that stop a traced thread.
//! - `blocking` finishes a system call that a monitor has cut short.
//! - `process` forks, and `passing` sends descriptors over a socket.
//! - `locale` checks the variables that choose a time zone or a locale.
//! - `perf` counts a thread's events.

pub mod blocking;
pub mod bpf;
pub mod locale;
pub mod mapping;
pub mod maps;
pub mod memory;
pub mod passing;
pub mod perf;
pub mod process;
pub mod trace;

use std::arch::x86_64::{__cpuid_count, CpuidResult};
use std::io::{self, Result};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub const PAGE: u64 = 4096;

pub fn errno(number: i32) -> io::Error {
    io::Error::from_raw_os_error(number)
}

/// Locks a mutex, even if a thread has panicked while it held that.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The result of a system call, from the value that it has left in RAX.
pub fn outcome(rax: u64) -> Result<u64> {
    match rax.cast_signed() {
        error @ -4095..0 => Err(errno(-error as i32)),
        _ => Ok(rax),
    }
}

#[allow(unsafe_code, unused_unsafe)]
pub fn cpuid(leaf: u32, subleaf: u32) -> CpuidResult {
    // SAFETY: the only requirement is that the processor has CPUID, as every x86-64 one does. Later compilers declare
    // the function safe, hence `unused_unsafe`.
    unsafe { __cpuid_count(leaf, subleaf) }
}

/// Random bytes from the kernel's generator.
pub fn random() -> Result<[u8; 16]> {
    let mut bytes = [0; 16];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(bytes)
}

/// The number in a file under /proc/sys, or 0 if this kernel has no such setting.
pub fn setting(path: &str) -> u32 {
    std::fs::read_to_string(path).map_or(0, |text| text.trim().parse().unwrap_or(0))
}
