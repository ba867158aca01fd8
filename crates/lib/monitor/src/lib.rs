//! What a *monitor*, which supervises a program, does for each *domain*: the part of the program's address space that
//! holds one protected library and a libc of its own. The monitors of `pku` and of a *cell* (a VM without a kernel)
//! share this code. `louver_crossing::keys` has a domain's layout.
//!
//! Read `life` first, then `gate`, `memory`, `slots`, `start` and `kernel`. A library's calls on files go through
//! `files` to `broker`, which uses `hatch`, `locks` and `opener`. `briefing` and `helper` connect the launcher to the
//! processes that it starts. `sites` and `ranges` stand alone.

mod briefing;
pub mod broker;
mod files;
pub mod gate;
mod hatch;
pub mod helper;
pub mod kernel;
pub mod life;
mod locks;
pub mod memory;
pub mod opener;
pub mod ranges;
pub mod sites;
mod slots;
pub mod start;

use std::io::{self, Result};
use std::ops::Range;

pub use louver_crossing::PATIENCE_TO_END;
use louver_sys::{PAGE, errno};

pub use briefing::{Backend, Briefing, Resident};

pub const READ: u64 = libc::PROT_READ as u64;
pub const WRITE: u64 = libc::PROT_WRITE as u64;
pub const EXECUTE: u64 = libc::PROT_EXEC as u64;
pub const ANONYMOUS: u64 = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE) as u64;

/// Turns an errno, which would only be returned to the program, into an error that ends the program.
pub fn vital<T>(outcome: Result<T>, what: &str) -> Result<T> {
    outcome.map_err(|error| match error.raw_os_error() {
        Some(number) if number != libc::ESRCH => {
            io::Error::other(format!("cannot {what}: {error}"))
        }
        _ => error,
    })
}

pub fn pages(start: u64, length: u64) -> Result<Range<u64>> {
    let end = start
        .checked_add(length)
        .and_then(|end| end.checked_next_multiple_of(PAGE));
    end.filter(|_| start.is_multiple_of(PAGE))
        .map(|end| start..end)
        .ok_or(errno(libc::EINVAL))
}
