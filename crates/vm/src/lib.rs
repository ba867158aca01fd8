//! Kernel isolation for running KVM guests. The module enforces it; this crate
//! finds VMs, plans their gates, and reports.

mod admit;
pub mod audit;
pub mod discover;
mod error;
pub mod forecast;
pub mod host;
mod kpti;
mod memory;
mod planner;
pub mod protect;
pub mod status;
mod survey;
mod vm;

pub use error::{Error, Obstacle, Result};
pub use vm::Vm;
