//! Turns each command's report into text for a terminal. With `--json` the same value is serialised instead, and
//! nothing here runs.
//!
//! Names and paths may come from a VM's owner or from a scanned file, so they go through `printable`.

mod check;
mod daemon;
mod evidence;
mod ghosts;
mod libraries;
mod trial;
mod vm;

use std::io::{Result, Write};

use serde::Serialize;

pub use check::WholeCheck;
pub use vm::title;

pub trait Render {
    fn render(&self, out: &mut impl Write) -> Result<()>;
}

/// A VM's owner chooses its name, so that must not reach a terminal as a control sequence.
fn printable(text: Option<&str>) -> String {
    let escape = |c: char| match c {
        '\'' | '"' => c.to_string(),
        _ => c.escape_debug().to_string(),
    };
    text.unwrap_or("-").chars().map(escape).collect()
}

/// A draft of a library's manifest, or of a ghost's.
#[derive(Serialize)]
pub struct Draft {
    pub manifest: String,
}

impl Render for Draft {
    fn render(&self, out: &mut impl Write) -> Result<()> {
        out.write_all(self.manifest.as_bytes())
    }
}
