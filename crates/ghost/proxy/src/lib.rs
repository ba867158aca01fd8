//! The *proxy*: what runs in the guest in place of a ghost, a program that really runs on the host.
//!
//! It sends the user's command to the host, carries out the host's requests on the guest's files, sockets and terminal,
//! and exits as the program does. It has only the user's own rights, and the host trusts none of it.
//!
//! Read `session` first, then `requests` and `streams`. `files`, `inherited`, `peeking` and `signals` serve those
//! three. `listening` is for a ghost that is an agent, and `units` has systemd start one.

mod files;
mod inherited;
mod listening;
mod peeking;
mod requests;
mod session;
mod signals;
mod streams;
mod units;

pub use listening::serve;
pub use session::{run, run_on};
pub use units::{Installation, install};
