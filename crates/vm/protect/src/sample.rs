//! Counts what a running VM does, for the dry run. It uses the host's performance counters and KVM's tracepoint, so the
//! guest is neither changed nor slowed, and stock KVM will do.

use std::time::Duration;
use std::{fs, io};

use louver_sys::perf::{Counter, Event};
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// One event, in each thread that a process has as the count starts.
pub struct Tally(Vec<(Counter, IsVcpu)>);

type IsVcpu = bool;

#[derive(Clone, Copy, Debug, Default)]
pub struct Total {
    pub count: u64,
    /// The processor time of the vCPUs' threads, and of any other that had such an event.
    pub busy: Duration,
}

fn has_run_a_guest(pid: i32, thread: i32) -> bool {
    /// The place of `guest_time` among the fields that follow the thread's name.
    const GUEST_TIME: usize = 40;
    let stat = fs::read(format!("/proc/{pid}/task/{thread}/stat")).unwrap_or_default();
    let fields = stat.rsplit(|byte| *byte == b')').next().unwrap_or_default();
    (fields
        .trim_ascii()
        .split(|byte| *byte == b' ')
        .nth(GUEST_TIME))
    .is_some_and(|it| it != b"0")
}

impl Tally {
    pub fn start(pid: i32, event: Event) -> io::Result<Self> {
        // A large VM has more threads than the usual limit has descriptors.
        let maximum = getrlimit(Resource::Nofile).maximum;
        let current = maximum;
        setrlimit(Resource::Nofile, Rlimit { current, maximum })?;

        let mut counters = Vec::new();
        for thread in fs::read_dir(format!("/proc/{pid}/task"))? {
            let name = thread?.file_name();
            let id = name.to_string_lossy().parse().map_err(io::Error::other)?;
            match Counter::start(id, event) {
                Err(error) if Errno::from_io_error(&error) == Some(Errno::SRCH) => {}
                counter => counters.push((counter?, has_run_a_guest(pid, id))),
            }
        }
        Ok(Self(counters))
    }

    pub fn total(&self) -> io::Result<Total> {
        self.0
            .iter()
            .try_fold(Total::default(), |sum, (counter, is_vcpu)| {
                Ok(match counter.read()? {
                    (0, _) if !is_vcpu => sum,
                    (count, busy) => Total {
                        count: sum.count + count,
                        busy: sum.busy + busy,
                    },
                })
            })
    }
}

/// For how long KVM has polled in the halts of a process's vCPUs. That is processor time in which the guest was idle.
pub fn time_polled(pid: i32) -> Option<Duration> {
    let prefix = format!("{pid}-");
    let vm = (fs::read_dir("/sys/kernel/debug/kvm").ok()?.flatten())
        .find(|it| it.file_name().to_string_lossy().starts_with(&prefix))?;
    let read = |name: &str| -> Option<u64> {
        fs::read_to_string(vm.path().join(name))
            .ok()?
            .trim()
            .parse()
            .ok()
    };
    Some(Duration::from_nanos(
        read("halt_poll_success_ns")? + read("halt_poll_fail_ns")?,
    ))
}
