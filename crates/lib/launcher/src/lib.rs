//! The launcher of `louver lib`. It plans a launch, starts a helper process for each protected library, gives the
//! program its own picture of the files, and then becomes the program. It is trusted, and the program is not.
//! docs/lib/README.md is the manual.
//!
//! Read `launch` first, which has the whole sequence. It begins with a `plan`, made with the help of `locate`,
//! `backend`, `aliases`, `variables` and `promise`. `domain` is a library's helper. `mounts` hides each library behind
//! a `stub`, a shared object that forwards its calls and has its `exports`. `rights` gives up privileges, but for the
//! program's `capabilities`. `briefing` is for the back ends
//! that have a monitor. `draft` and `scan` are the commands `louver lib manifest` and `louver lib scan`.

mod aliases;
mod backend;
mod briefing;
mod capabilities;
pub mod domain;
pub mod draft;
mod error;
mod exports;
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

/// A name or a path, as a TOML string.
fn quoted(text: &str) -> String {
    serde_json::Value::from(text)
        .to_string()
        .replace('\x7f', "\\u007f")
}
