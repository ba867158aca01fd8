//! Wrappers for the parts of Linux that several products use: ptrace, seccomp, another process's memory, zones and locales.

pub mod bpf;
pub mod locale;
pub mod maps;
pub mod memory;
pub mod passing;
pub mod process;
pub mod trace;

use std::arch::x86_64::{__cpuid_count, CpuidResult};
use std::io::{self, Result};

pub const PAGE: u64 = 4096;

pub fn errno(number: i32) -> io::Error {
    io::Error::from_raw_os_error(number)
}

/// Of a system call, from its RAX.
pub fn outcome(rax: u64) -> Result<u64> {
    match rax.cast_signed() {
        error @ -4095..0 => Err(errno(-error as i32)),
        _ => Ok(rax),
    }
}

#[allow(unsafe_code, unused_unsafe)]
pub fn cpuid(leaf: u32, subleaf: u32) -> CpuidResult {
    // SAFETY: every x86-64 processor has it. Later compilers call it safe.
    unsafe { __cpuid_count(leaf, subleaf) }
}

/// From the kernel's generator.
pub fn random() -> Result<[u8; 16]> {
    let mut bytes = [0; 16];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(bytes)
}

/// The number in a file under /proc/sys, or 0 if this kernel has no such setting.
pub fn setting(path: &str) -> u32 {
    std::fs::read_to_string(path).map_or(0, |text| text.trim().parse().unwrap_or(0))
}
