//! The launcher of `louver lib`. It plans a launch, starts a helper for each library, gives the program its own picture
//! of the files, and then becomes the program. docs/lib/README.md is the manual.

mod aliases;
mod backend;
mod briefing;
pub mod domain;
pub mod draft;
mod error;
mod launch;
mod locate;
mod mounts;
mod plan;
mod promise;
mod rights;
pub mod scan;
pub mod stub;
mod variables;

pub use backend::{Availability, availability};
pub use error::{Error, Result};
pub use launch::run;
pub use louver_monitor::Backend;
pub use plan::Options;

/// The whole life of the helper that is the monitor of `pku`.
pub fn be_monitor() -> Result<()> {
    louver_pku::attend().map_err(Error::Refused)
}
