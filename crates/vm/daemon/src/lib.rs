//! Keeps a host's VMs as a policy says. Isolation lives in the module, so all
//! of this may die at any moment, and leave each guest as it was.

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
mod wishes;

pub use error::{Error, Result};
pub use service::run;
