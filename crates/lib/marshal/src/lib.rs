//! The trust boundary of `louver lib`: it turns a C call into a message, and a message into a checked call.
//!
//! Neither the program nor the library trusts the other. Each reads the manifest for itself, and touches its own memory
//! only as that says. No pointer crosses: `copy` gives the callee its own copy of each buffer, of the length that the
//! callee's own arguments state, and `handles` stands a token in for each of the library's objects.
//!
//! This crate is where a manifest's types meet raw pointers, so much of it is `unsafe`. It relies on the manifest being
//! true of the library, and on the checks of the manifest's parser. It knows nothing of processes, threads or channels.
#![allow(unsafe_code)]

pub mod copy;
pub mod frame;
pub mod handles;
pub mod memory;
pub mod wire;
