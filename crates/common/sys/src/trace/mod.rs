//! Tracing, for the pku monitor and for a ghost's worker.

pub mod events;
pub mod stop;
pub mod tracee;
