//! The guest's end of a ghost program: it carries out the host's requests on the guest's files, sockets and terminal.
//! The host trusts none of it.

mod files;
mod peeking;
mod requests;
mod session;
mod signals;
mod streams;

pub use session::run;
