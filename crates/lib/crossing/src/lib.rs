//! What a program and a protected library must agree on to reach each other: the channels that carry messages, the
//! addresses of a domain's parts, and what a stub holds. `louver_marshal` makes and checks the messages themselves.
#![allow(unsafe_code)]

pub mod channel;
pub mod control;
pub mod direct;
pub mod environ;
pub mod keys;
pub mod stub;
pub mod switch;

use std::time::Duration;

use rustix::io::{retry_on_intr, write};
use serde::{Deserialize, Serialize};

pub use control::Address;

/// How long the calls that are under way get to return, when their program ends.
pub const PATIENCE_TO_END: Duration = Duration::from_secs(10);

/// A function by which a domain's host gives a runtime in that domain the answer of another library: whether the call
/// was made, and the bytes of its reply or of the problem.
pub type Answer = unsafe extern "C" fn(&mut Result<Vec<u8>, String>, bool, *const u8, usize);

/// What the launcher has decided for a domain, from its library's file and the level that it has stated.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Permits {
    /// Its calls to other libraries may pass through the program, which can read and change them.
    pub relays: bool,
    /// A gate may call its functions of numbers without a message, and so without the caller's zone and locale.
    pub direct_calls: bool,
}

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
