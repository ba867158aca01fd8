//! The guest's end of a ghost program, and the protocol that it speaks. Nothing here is trusted.

mod files;
pub mod line;
mod peeking;
mod requests;
mod session;
mod signals;
mod streams;
pub mod wire;

pub use session::run;
