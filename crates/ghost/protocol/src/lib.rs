//! The protocol of `louver ghost`, which runs a guest's program (a *ghost*) on the host. It is spoken between the
//! *proxy*, which takes the program's place in the guest, and the daemon and the worker on the host. Read `wire` for
//! the messages, and then `line` for their framing.
//!
//! The host trusts this decoder with a hostile guest's bytes: `line` bounds each frame before it allocates for it. That
//! a well-formed message is also a possible one, such as a read of no more than was asked for, is for the host's
//! `conversation` to check.

pub mod line;
pub mod wire;
