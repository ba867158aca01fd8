//! Runs a guest's programs on the host, out of its kernel's reach. docs/ghost/README.md is the manual.

pub mod cache;
mod check;
mod contents;
pub mod conversation;
pub mod daemon;
mod error;
mod files;
pub mod layout;
pub mod learn;
pub mod manifest;
mod orders;
pub mod sealed;
pub mod store;
pub mod worker;

pub use check::{Check, check};
pub use error::{Error, Result};

const PAGE: u64 = louver_sys::PAGE;
const PAGES_IN_MIB: u64 = (1 << 20) / PAGE;
