//! `louver vm self-test`: tries Louver's modules on this very processor, with a throw-away guest, before any real guest
//! depends on them. The daemon and libvirt's hook run it too. `louver_vm::trial` keeps the verdict, and the rest of
//! `louver vm` goes by that. docs/vm/self-test.md is the manual.
//!
//! This file starts a process for the guests, and makes a report of what that says. Read the modules in this order:
//!
//! - `worker`: that process.
//! - `checks`, with `probe`, `crossings`, `breakpoints` and `forcing`, and then `timing`: what it does.
//! - `machine`, `layout`, `mailbox` and `guest`: the VM and its code.

mod breakpoints;
mod checks;
mod crossings;
mod forcing;
#[allow(unsafe_code)]
mod guest;
mod layout;
mod machine;
mod mailbox;
mod probe;
mod stop;
mod timing;
mod worker;

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use louver_ioctl::Device;
use louver_service::helper::Helper;
use louver_vm::host;
use louver_vm::trial::{self, Trial};
use rustix::fs::{FlockOperation, flock};
use rustix::process::Signal;

pub use worker::serve;
use worker::{Message, SECONDS_FOR_A_CHECK};

const LOCK: &str = "/run/louver/self-test.lock";
/// The real time that a check may take before the test is given up, with no verdict.
const PATIENCE: Duration = Duration::from_secs(120);
/// After the host has gone down in so many runs, only an operator starts another. One may have been a plain reboot.
const MAX_CRASHES: usize = 2;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Vm(#[from] louver_vm::Error),
    #[error("the self-test could not run: {0}; mend that, and try again")]
    Unable(String),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Unable(error.to_string())
    }
}

/// Fills in the report from a worker's messages, until it has ended.
fn listen(worker: &mut Helper, report: &mut Trial) -> Result<(), Error> {
    let mut is_timing = false;
    let mut lines = BufReader::new(worker.socket.try_clone()?).lines();
    loop {
        let Some(line) = lines.next() else {
            let ending = worker.wait()?;
            if ending.signal() != Some(Signal::XCPU.as_raw()) {
                return Err(Error::Unable(format!("its process has ended, by {ending}")));
            }
            let problem =
                format!("the guest has hung, for {SECONDS_FOR_A_CHECK} s of processor time");
            report.fail(problem, is_timing);
            return Ok(());
        };
        let line =
            line.map_err(|_| Error::Unable("its guest has not run for two minutes".into()))?;
        match serde_json::from_str(&line).map_err(io::Error::from)? {
            Message::Begun(check) => report.checks.push(check),
            Message::Failed(problem) => report.fail(problem, is_timing),
            Message::Unable(cause) => return Err(Error::Unable(cause)),
            Message::Timing => is_timing = true,
            Message::Timed(timings) => report.timings = Some(timings),
            // Its VMs hold the modules until it has gone.
            Message::Done => return Ok(worker.wait().map(drop)?),
        }
    }
}

fn run_worker() -> Result<Trial, Error> {
    let command = louver_discover::SELF_TEST;
    let mut worker = Helper::start(command, Stdio::null(), Stdio::inherit(), PATIENCE)?;
    let mut report = Trial::begin();
    if let Err(error) = listen(&mut worker, &mut report) {
        // A failure stands, whatever has followed it.
        if report.problem.is_none() {
            return Err(error);
        }
        report
            .checks
            .pop_if(|unfinished| unfinished.problem.is_none());
    }
    Ok(report.finish())
}

/// Waits for any other run. Until the two are dropped, no other begins, and the modules cannot be replaced.
fn take_turn() -> Result<(File, Device), Error> {
    host::has_all_it_needs()?;
    let file = louver_service::open_lock(Path::new(LOCK))?;
    flock(&file, FlockOperation::LockExclusive).map_err(io::Error::from)?;
    Ok((file, Device::open()?))
}

/// Runs the test. Meanwhile a file on disk has a line with this boot's id, which stays if the host goes down.
fn run_and_keep(max_crashes: usize) -> Result<Trial, Error> {
    let (path, boot) = (
        trial::unfinished_runs(),
        fs::read_to_string("/proc/sys/kernel/random/boot_id")?,
    );
    let unfinished = fs::read_to_string(&path).unwrap_or_default();
    let mut other_boots = Vec::from_iter(unfinished.lines().filter(|it| *it != boot.trim()));
    other_boots.dedup();

    let report = if other_boots.len() >= max_crashes {
        Ok(Trial::of_crashed_host())
    } else {
        // A full disk is no reason to leave guests unprotected.
        let _ = note_run(&path, &boot);
        run_worker()
    };
    let _ = fs::remove_file(path);
    let cause = report.as_ref().err().map(Error::to_string);
    let _ = trial::set_hindrance(cause.as_deref().unwrap_or_default());
    let report = report?;
    report.keep()?;
    Ok(report)
}

fn note_run(path: &Path, boot: &str) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let mut file = File::options().create(true).append(true).open(path)?;
    file.write_all(boot.as_bytes())?;
    file.sync_all()?;
    louver_service::sync_parent(path)
}

/// Runs the test, and replaces any earlier verdict.
pub fn run() -> Result<Trial, Error> {
    let _turn = take_turn()?;
    run_and_keep(usize::MAX)
}

/// The verdict for this processor, microcode and build of the modules. Only if there is none does the test run.
pub fn run_once() -> Result<Trial, Error> {
    let _turn = take_turn()?;
    Trial::kept().map_or_else(|| run_and_keep(MAX_CRASHES), Ok)
}
