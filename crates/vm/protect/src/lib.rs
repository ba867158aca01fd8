//! The user-space side of `louver vm`, which keeps a running KVM guest's kernel memory from its processes (Meltdown).
//!
//! Louver's KVM module enforces that, by giving the guest two EPTs: a *kernel view*, and a *user view* in which the
//! kernel's memory has no translation. Each *crossing* between user mode and the kernel must change the view. In *trap
//! mode* a VM exit does so, and a *gate* is a piece of code that does so by VMFUNC, with no exit. This crate finds VMs,
//! plans their gates, and reports. The `louver` command and the daemon call it, and docs/vm/architecture.md has the
//! design. Read the modules in this order:
//!
//! - `host`, `trial` and `check`: what this machine can do.
//! - `discover`, `vm` and `memory`: reaching a VM.
//! - `protect`, with `admit`, `survey`, `kpti`, `vetted`, `mitigate` and `planner`: turning protection on. `forecast` is
//!   its dry run, with `cost`, `outlook` and `sample`.
//! - `status` and `summary`: a VM's state.
//! - `audit`, with `shared_code` and `family`: what user mode can really reach. `evidence` and `flaws` add the
//!   verdicts.
//! - `report`, `release` and `kernels`: facts about the guest and the host, for bug reports and checks.

mod admit;
pub mod audit;
pub mod check;
pub mod cost;
pub mod discover;
mod error;
pub mod evidence;
mod family;
pub mod flaws;
pub mod forecast;
pub mod host;
pub mod kernels;
mod kpti;
mod memory;
pub mod mitigate;
pub mod outlook;
mod planner;
pub mod protect;
mod release;
pub mod report;
mod sample;
mod shared_code;
pub mod status;
pub mod summary;
mod survey;
pub mod trial;
mod vetted;
mod vm;

/// For `louver-fuzz` alone. None of this is an interface.
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals {
    pub use crate::kpti::switches_root;
    pub use crate::memory::{Ram, UserView, address_space};
    pub use crate::planner::plan;
}

pub use error::{Error, Obstacle, Result};
pub use vm::Vm;
