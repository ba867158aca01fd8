//! What a ghost's proxy, in the guest, and its daemon and worker, on the host, say to each other.
//!
//! The host trusts this decoder with a hostile guest's bytes: `line` bounds each frame before it allocates for it. That a
//! well-formed message is also a possible one, such as a read of no more than was asked for, is for the host's
//! `conversation` to check.

pub mod line;
pub mod wire;
