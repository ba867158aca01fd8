//! ptrace, for Louver's two tracers: the monitor of `louver lib`'s pku back end, and a ghost's worker.
//!
//! `tracee` has the requests on one thread, `events` waits for threads to stop, and `stop` has a stopped thread make
//! system calls for its tracer. `resumer` finishes a call that one of those stops has cut short.

pub mod events;
pub mod resumer;
pub mod stop;
pub mod tracee;
