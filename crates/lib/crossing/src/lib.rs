//! Carries calls between a program and a library in another domain.
//!
//! Neither side trusts the other. Each reads the manifest for itself, and touches its own memory
//! only as that says. This crate is where a manifest's types meet raw pointers, so most of it is
//! `unsafe`: it relies on the manifest being true of the library, and on the checks of its parser.
#![allow(unsafe_code)]

mod channel;
pub mod control;
mod copy;
mod environ;
mod frame;
pub mod keys;
pub mod library;
mod mapping;
mod memory;
pub mod program;
mod stub;
mod switch;
mod wire;

use rustix::io::{retry_on_intr, write};

pub use control::Address;
pub use stub::{GATE_SIZE, LOAD_GATE, Place, StubHeader, StubSettings};

/// Room for a sentence with the longest path.
const MAX_NEWS: usize = 8192;

/// In one write where it fits, since other processes share the stream, and under no lock, which a
/// fork could leave held. Some of it may come from the other side.
pub fn say(news: std::fmt::Arguments) {
    let printable = |c: char| if c.is_control() { '?' } else { c };
    let news = String::from_iter(news.to_string().chars().take(MAX_NEWS).map(printable));
    let line = format!("louver: {news}\n");
    let mut rest = line.as_bytes();
    while !rest.is_empty()
        && let Ok(written @ 1..) = retry_on_intr(|| write(rustix::stdio::stderr(), rest))
    {
        rest = &rest[written..];
    }
}
