//! The properties that Louver's fuzzers check: what must hold whatever the input. Each check panics if it does not.
//!
//! `planner`, `libraries` and `ghosts` each check a string of bytes. The programs in `bin/` feed them from libFuzzer,
//! and this crate's tests from fixed seeds. `ioctls` instead drives the kernel module, with a running guest in the lab.
//! `guest` makes inputs for `planner`, and `mutate` for `ioctls`.

pub mod ghosts;
mod guest;
pub mod ioctls;
pub mod libraries;
mod mutate;
pub mod planner;
