//! Makes a launch wait until its VM's quota has room for a new worker.
//!
//! Room comes when another worker ends. That may never happen if the others are waiting too, as the first program of a
//! pipeline does for the second. So the daemon watches their processor time. If they stay idle, the new worker may take
//! room that is kept for their launches, and failing that its launch is refused.

use std::fs;
use std::time::{Duration, Instant};

use louver_protocol::line::Line;
use louver_protocol::wire::FromHost;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::quota::Account;
use super::tenant::Group;
use crate::error::refuse;
use crate::orders::Grant;
use crate::{PAGE, PAGES_IN_MIB, Result};

const MOMENT: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 10_000_000,
};
const BETWEEN_LOOKS: Duration = Duration::from_secs(1);
/// Workers that use less processor time than this between two looks count as idle.
const LEAST_WORK: Duration = Duration::from_millis(20);
/// When the others have been idle for so long, a worker may take room that is kept for their launches.
const STALL: Duration = Duration::from_secs(3);
/// And after so long, its launch is refused.
const DEADLOCK: Duration = Duration::from_secs(20);
/// After so long, a launch that is queued says so.
const SILENT_WAIT: Duration = Duration::from_secs(30);

/// Nanoseconds that the living threads of a process and its descendants have run, or have waited for a processor.
fn work_of(process: &str) -> u64 {
    let threads = fs::read_dir(format!("/proc/{process}/task"))
        .into_iter()
        .flatten()
        .flatten();
    let of_thread = |thread: fs::DirEntry| {
        let read = |name| fs::read_to_string(thread.path().join(name)).unwrap_or_default();
        let own: u64 = read("schedstat")
            .split(' ')
            .take(2)
            .flat_map(str::parse::<u64>)
            .sum();
        own + read("children")
            .split_whitespace()
            .map(work_of)
            .sum::<u64>()
    };
    threads.map(of_thread).sum()
}

struct Activity {
    work: u64,
    last_look: Instant,
    last_work: Instant,
}

impl Activity {
    /// For how long these workers have done next to nothing. The end of a process lowers the sum, and so counts as
    /// work.
    fn idleness(&mut self, workers: impl FnOnce() -> Vec<i32>) -> Duration {
        if self.last_look.elapsed() > BETWEEN_LOOKS {
            let work: u64 = workers().iter().map(|it| work_of(&it.to_string())).sum();
            self.last_look = Instant::now();
            if Duration::from_nanos(work.wrapping_sub(self.work)) > LEAST_WORK {
                self.last_work = self.last_look;
            }
            self.work = work;
        }
        self.last_look - self.last_work
    }
}

pub fn await_room(account: &Account, group: &Group, proxy: &Line) -> Result<()> {
    let pages = group.enrolment.bytes() / PAGE + group.manifest.room_mib.0 * PAGES_IN_MIB;
    let now = Instant::now();
    let (mut silent_since, mut others) = (
        Some(now),
        Activity {
            work: 0,
            last_look: now,
            last_work: now,
        },
    );
    loop {
        let idleness = others.idleness(|| account.workers());
        match account.charge_worker(pages, idleness >= STALL) {
            Grant::Granted => return Ok(()),
            Grant::Wait if idleness < DEADLOCK => {}
            _ => refuse!(
                "this VM's quota of ghost memory is exhausted: {} needs {} MiB to start; the host's operator can raise it with `louver ghost enroll --quota`",
                group.manifest.name(),
                pages.div_ceil(PAGES_IN_MIB)
            ),
        }
        // A proxy says nothing until it has started, so this is its end.
        if poll(&mut [PollFd::new(proxy, PollFlags::IN)], Some(&MOMENT)) == Ok(1) {
            refuse!("the proxy has gone while it waited for room");
        }
        if silent_since
            .take_if(|it| it.elapsed() > SILENT_WAIT)
            .is_some()
        {
            let notice =
                "waiting for this VM's other ghosts to end, since they hold its quota of memory";
            let _ = proxy.send(&FromHost::Warning(notice.into()));
        }
    }
}
