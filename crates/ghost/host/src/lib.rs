//! The host's side of `louver ghost`: it runs a guest's programs on the host, out of reach of the guest's kernel.
//!
//! A program that runs so is a *ghost*, and one run of a command is a *launch*. In the guest, a *proxy* takes the
//! program's place, and does its input and output. On the host, the *daemon* runs as root and admits launches, and an
//! unprivileged *worker* traces the ghosts. The host trusts nothing that a proxy says. docs/ghost/README.md is the
//! manual, and docs/ghost/design.md has the design.
//!
//! Read the modules in this order:
//!
//! - `manifest` and `layout`: which commands a guest may run, and whose each path is.
//! - `store`: what the host keeps on disk. `sealed` and `contents` are the format of a user's encrypted files.
//! - `conversation` checks the proxy's messages, and `orders` has those between the daemon and a worker.
//! - `agents` decides what the clients of a ghost that listens may ask of it.
//! - `daemon`, and then `worker`: the two processes.
//! - `cache` divides the last-level cache, and `learn` drafts a manifest.

pub mod agents;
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
