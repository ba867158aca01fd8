//! How every command ends: it prints its report, as text or as JSON, or else its error, and returns a [`Verdict`],
//! which is the process's exit status.

use std::fmt::Display;
use std::io::{self, Write};

use serde::Serialize;

use crate::render::Render;

/// The exit statuses. Clap exits with 2 for wrong usage.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Good = 0,
    ExposedOrFailed = 1,
    Unsupported = 3,
}

impl Verdict {
    /// Of two VMs, the one that calls for action most: an exposure, then a refusal.
    pub fn or_worse(self, other: Self) -> Self {
        match (self, other) {
            (Self::Good, _) | (_, Self::ExposedOrFailed) => other,
            _ => self,
        }
    }
}

pub fn good_if(good: bool) -> Verdict {
    if good {
        Verdict::Good
    } else {
        Verdict::ExposedOrFailed
    }
}

pub fn supported_if(supported: bool) -> Verdict {
    if supported {
        Verdict::Good
    } else {
        Verdict::Unsupported
    }
}

pub fn show(report: &(impl Render + Serialize), json: bool, verdict: Verdict) -> Verdict {
    let mut out = io::stdout().lock();
    let written = if json {
        serde_json::to_writer_pretty(&mut out, report)
            .map_err(io::Error::from)
            .and_then(|()| writeln!(out))
    } else {
        report.render(&mut out)
    };
    match written {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            eprintln!("louver: cannot write the report: {error}");
            Verdict::ExposedOrFailed
        }
        _ => verdict,
    }
}

pub fn fail(error: &impl Display, is_unsupported: bool) -> Verdict {
    eprintln!("louver: {error}");
    if is_unsupported {
        Verdict::Unsupported
    } else {
        Verdict::ExposedOrFailed
    }
}
