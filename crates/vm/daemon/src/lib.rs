//! `louver daemon`, which keeps each of a host's VMs protected as a policy file says, and libvirt's hook.
//!
//! Isolation itself lives in Louver's KVM module, so all of this may die at any moment, and leave each guest as it was.
//! The daemon runs as root. It has a thread for each VM, its *keeper*, and leaves the parsing of guest memory to a
//! sandboxed process for each VM, its *reader*. docs/vm/daemon.md is the manual. Read the modules in this order:
//!
//! - `policy` and `store`: what the operator asks for.
//! - `service`, `arrivals` and `fleet`: the main thread. `trials`: the one that runs the self-test.
//! - `keeper`, `course` and `ledger`: one VM's thread, its decisions and its record.
//! - `reader` and `sandbox`: the process that looks into a guest.
//! - `metrics` and `http`: what the daemon serves to Prometheus.
//! - `libvirt`, `wishes`, `stand_down`, `check`, `intent` and `locks`: how other processes work beside the daemon.

mod arrivals;
pub mod check;
mod course;
mod error;
mod fleet;
mod http;
pub mod intent;
mod keeper;
mod ledger;
pub mod libvirt;
mod locks;
mod matches;
mod metrics;
mod policy;
pub mod reader;
mod sandbox;
mod service;
pub mod stand_down;
mod store;
mod trials;
mod wishes;

pub use error::{Error, Result};
pub use service::run;
