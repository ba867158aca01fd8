//! The worker's end of a launch's *line*: the socket on which it asks the daemon for memory and cache classes, and
//! sends it sealed files and notes for the audit log. `daemon::reports` is the other end.

use std::os::fd::OwnedFd;
use std::sync::Mutex;

use louver_protocol::line::{Line, lock};
use serde::de::DeserializeOwned;

use crate::Result;
use crate::error::Doing;
use crate::orders::{Note, Report, TO_WORKER};

pub struct Daemon {
    line: Line,
    asking: Mutex<()>,
}

impl Daemon {
    pub fn new(socket: OwnedFd) -> Self {
        Self {
            line: Line::new(socket, TO_WORKER),
            asking: Mutex::default(),
        }
    }

    /// If the daemon has gone, the worker is about to end.
    pub fn tell(&self, report: Report) {
        let _ = self.line.send(&report);
    }

    pub fn note(&self, note: Note, text: &str) {
        self.tell(Report::Note(note, text.chars().take(1024).collect()));
    }

    pub fn ask<T: DeserializeOwned>(&self, report: Report, payload: &[u8]) -> Result<(T, Vec<u8>)> {
        let _turn = lock(&self.asking);
        self.line
            .send_with(&report, payload)
            .and_then(|()| self.line.receive())
            .doing("reach the daemon")
    }
}
