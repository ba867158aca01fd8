//! The trust boundary of `louver lib`: it turns a C call into a message, and a message into a checked call. Both sides
//! of a call use it: `louver_runtime` in the program, and `louver_domain` beside the protected library.
//!
//! Neither the program nor the library trusts the other. Each reads the manifest (the description of the library's
//! functions) for itself, and touches its own memory only as that says. No pointer crosses: `copy` gives the callee its
//! own copy of each buffer, of the length that the callee's own arguments state, and `handles` gives the program a
//! *token*, a number that can be checked, in place of each pointer to an object of the library's.
//!
//! This crate is where a manifest's types meet raw pointers, so much of it is `unsafe`. It relies on the manifest being
//! true of the library, and on the checks of the manifest's parser. It knows nothing of processes, threads or channels.
//!
//! Read `wire` (the bytes of a message), `memory` (raw addresses) and `frame` (registers) first, and then `copy`, which
//! is built on those three. `handles` and its `board` stand by themselves.
#![allow(unsafe_code)]

pub mod board;
pub mod copy;
mod differences;
pub mod floats;
pub mod frame;
pub mod handles;
pub mod memory;
pub mod wire;
