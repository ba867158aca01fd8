//! A VM's audit log, in which the daemon and the operator's commands record each launch, refusal, enrolment, import and
//! export. Writers take turns under a file lock. The log holds only whole lines: what a kill or a full disk has left of
//! one is cut off.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use louver_service::journal::{self, Field, Priority};
use rustix::fs::FlockOperation;

use super::{Shelf, Store, now};
use crate::Result;
use crate::error::Doing;
use crate::files::{flock, private_file};

const MAX_LOG: u64 = 64 << 20;

fn cut_torn_line(log: &File) -> io::Result<()> {
    let size = log.metadata()?.len();
    let mut end = size;
    while end > 0 {
        let mut block = vec![0; end.min(4096) as usize];
        let start = end - block.len() as u64;
        log.read_exact_at(&mut block, start)?;
        end = block
            .iter()
            .rposition(|byte| *byte == b'\n')
            .map_or(start, |at| start + at as u64 + 1);
        if end > start {
            break;
        }
    }
    if end < size { log.set_len(end) } else { Ok(()) }
}

impl Shelf {
    fn append_to_log(&self, line: &str) -> io::Result<()> {
        let path = self.top.join("audit.log");
        let open = || {
            let log = private_file().read(true).append(true).open(&path)?;
            flock(&log, FlockOperation::LockExclusive);
            cut_torn_line(&log).map(|()| log)
        };
        let mut log = open()?;
        // By its path, since another writer may have moved this file away while we waited for it.
        if path.metadata().is_ok_and(|about| about.len() > MAX_LOG) {
            let _ = fs::rename(&path, path.with_extension("log.1"));
            drop(log);
            log = open()?;
        }
        log.write_all(line.as_bytes())
            .inspect_err(|_| _ = cut_torn_line(&log))
    }

    /// Records an event. The journal gets it too, since a guest can push old lines out of the file.
    pub fn audit(&self, event: &str, fields: &[Field]) -> Result<()> {
        let time = now();
        let fields = [&[("time", &time as _), ("vm", &self.vm as _)], fields].concat();
        journal::log(Priority::Info, event, &fields[1..]);
        self.append_to_log(&journal::line(event, &fields))
            .doing("write the audit log")
    }
}

impl Store {
    /// For a new daemon, whose forerunner may have been killed in the middle of a line.
    pub fn mend_audit_logs(&self) {
        self.shelves().for_each(|shelf| _ = shelf.append_to_log(""));
    }
}
