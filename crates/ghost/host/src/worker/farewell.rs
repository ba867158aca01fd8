//! Ends a launch, once its first process has ended: the worker saves the sealed files, waits until the guest has
//! written the output, and only then tells the proxy the exit status. So a status of 0 means that nothing was lost.
//!
//! This runs on a thread of its own, while the launch's thread goes on tracing what outlives the first process.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use louver_protocol::wire::{Ending, FromHost};

use super::Worker;
use super::daemon::Daemon;
use super::guest::Guest;
use crate::Result;
use crate::error::{Doing, refuse};
use crate::orders::{Note, Report};

pub struct Farewell<'a> {
    pub worker: &'a Worker,
    pub daemon: &'a Daemon,
    pub guest: Arc<Guest>,

    pub input: Option<UnixStream>,
    /// The first process's status, as `wait` gives it.
    pub status: i32,
    /// The proxy is on the host, and gets no copy of the sealed file.
    pub is_upkeep: bool,
}

impl Farewell<'_> {
    fn finish(&mut self) -> Result<Ending> {
        let Self {
            worker,
            daemon,
            guest,
            is_upkeep,
            ..
        } = self;
        let saved = worker
            .vault
            .iter()
            .try_for_each(|vault| vault.save(worker, daemon));
        let _ = guest.drain_all(|_| true);
        if super::spawn::is_ending() {
            refuse!(
                "the host's daemon has gone, or has ended this ghost; sealed files are as they were last saved"
            );
        }
        saved.doing("save the sealed files")?;
        if let Some(reason) = guest.failure() {
            refuse!("{reason}");
        }
        if let Err(error) = worker
            .vault
            .iter()
            .filter(|_| !*is_upkeep)
            .try_for_each(|vault| vault.deliver(worker, daemon, guest, false))
        {
            guest.tell(FromHost::Warning(format!("{error}; the host has kept it")));
        }
        let lost = guest.write_error().map(io::Error::from_raw_os_error);
        match (
            libc::WIFEXITED(self.status),
            libc::WEXITSTATUS(self.status),
            lost,
        ) {
            (true, 0, Some(error)) => refuse!("cannot write one of the program's files: {error}"),
            (true, status, _) => Ok(Ending::Exited(status as u8)),
            _ => Ok(Ending::Killed(libc::WTERMSIG(self.status))),
        }
    }

    pub fn say(mut self) {
        let ending = self.finish();
        let last = match &ending {
            Ok(ending) => FromHost::Ended(
                *ending,
                self.input
                    .take()
                    .map_or(0, |input| self.guest.consumed(input)),
            ),
            Err(error) => {
                self.daemon.note(Note::Failed, &error.to_string());
                FromHost::Refused(error.to_string())
            }
        };
        // So the audit log is complete when the proxy returns.
        let _ = self.daemon.ask::<()>(Report::Ended(ending.ok()), &[]);
        self.guest.part(last);
    }
}
