//! Runs a program with its libraries protected. docs/lib.md is the manual.

mod aliases;
mod backend;
pub mod cell;
pub mod domain;
pub mod draft;
mod error;
mod helper;
mod launch;
mod locate;
mod machine;
pub mod monitor;
mod mounts;
pub mod pku;
mod plan;
mod promise;
mod rights;
pub mod scan;
pub mod stub;
mod variables;

pub use backend::{Availability, Backend, availability};
pub use error::{Error, Result};
pub use launch::run;
pub use plan::{Options, Plan};
