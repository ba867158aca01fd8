//! What a program and a protected library must agree on to reach each other. `louver_runtime` uses it in the program,
//! `louver_domain` beside the library, and the launcher and the monitors as they set both up. `louver_marshal` makes
//! and checks the messages themselves.
//!
//! Read `stub` first: it describes the shared object that the program loads in place of the library. `channel` carries
//! the messages. For a library in another process, `control` hands the channels out. For one whose *domain*, the memory
//! that the program cannot reach, is in the caller's own address space, `keys` has the layout, and `switch` enters and
//! leaves it. `passage` leads from one such domain to another. `files` has its way to the files. `pace` says how long
//! to spin for another process. `environ` and `watching` stand by themselves.
#![allow(unsafe_code)]

pub mod channel;
pub mod control;
pub mod environ;
pub mod files;
pub mod keys;
mod pace;
pub mod passage;
pub mod stub;
pub mod switch;
pub mod watching;

use std::time::Duration;

use rustix::io::{retry_on_intr, write};
use serde::{Deserialize, Serialize};

pub use control::Address;

/// How long the calls that are under way get to return, when their program ends.
pub const PATIENCE_TO_END: Duration = Duration::from_secs(10);

/// The function by which `louver-host` gives the program's answer to the runtime in its domain. It takes the place
/// to store the answer, whether there is one, and the address and size of the reply or of the problem's text.
pub type Answer = unsafe extern "C" fn(&mut Result<Vec<u8>, String>, bool, *const u8, usize);

/// What the launcher has decided for a domain, from its library's file and the level that it has stated.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Permits {
    /// A bit for each domain whose library resists a hostile caller. One that does may call only such libraries, and
    /// the handles that it gets from them are its own.
    pub resistant: u64,
    /// A function of plain numbers may be called in registers, and so without a look at the caller's zone and locale.
    pub calls_in_registers: bool,
    /// It reads no variable and no zone, and uses no stream, so a compiled call need not look at any of them.
    pub is_self_contained: bool,
    /// The library is not to resist a hostile caller, so the manifest allows what is `trusting` or `guessed`.
    pub trusts_caller: bool,
    /// There are other protected libraries, which it might call.
    pub has_neighbours: bool,
    pub counts_calls: bool,
}

/// Room for a sentence with the longest path.
const MAX_NEWS: usize = 8192;

/// Writes a line to standard error: in one write where it fits, since other processes share the stream, and under no
/// lock, which a fork could leave held. Control characters are replaced, since the text may come from the other side.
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
