//! Kernel isolation for running KVM guests. The module enforces it; this crate
//! finds VMs, plans their gates, and reports.

mod admit;
pub mod audit;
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
mod planner;
pub mod protect;
mod release;
pub mod report;
mod shared_code;
pub mod status;
pub mod summary;
mod survey;
mod vm;

/// For `louver-fuzz` alone. None of this is an interface.
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals {
    pub use crate::kpti::switches_root;
    pub use crate::memory::{Ram, UserView, address_space};
    pub use crate::planner::plan;

    pub fn control(vm: &crate::Vm) -> &louver_ioctl::Control {
        &vm.control
    }
}

pub use error::{Error, Obstacle, Result};
pub use vm::Vm;
